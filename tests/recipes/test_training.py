import dataclasses
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastmc import use_backend
from fastmc.recipes import batches
from fastmc.recipes.catalog import RECIPES
from fastmc.recipes.checkpoint import Checkpoint
from fastmc.recipes.processes import Processes
from fastmc.recipes.training import Learner
from tests.recipes.gradients import gradients
from tests.recipes.samples import TINY
from tests.targets import Target

CPU = Processes(torch.device("cpu"))
DMN_OPS = {"recurrent", "episodic_memory"}


def loss_curve(kind, settings, examples, steps):
    torch.manual_seed(0)
    recipe = kind.create(settings, examples, None)
    learner, encoded = Learner(recipe, CPU), recipe.for_training(examples)
    order = batches.shuffled(encoded, settings.batch_size, random.Random(0))
    return torch.tensor([learner.step([encoded[i] for i in order[step]], step, steps) for step in range(steps)])


def check_curves_match(kind, settings, examples, steps, ops):
    with Target("cpu", "cpu").active() as target:
        fused = loss_curve(kind, settings, examples, steps)
        launches = target.launches.copy()
        with use_backend("reference"):
            plain = loss_curve(kind, settings, examples, steps)
        assert target.launches == launches
    assert set(launches) == {(op, direction) for op in ops for direction in ("forward", "backward")}
    assert fused[-5:].mean() < fused[:5].mean()
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("name", "changes", "ops"),
    [
        ("dmn", {}, DMN_OPS),
        ("dmn", {"variant": "dmn", "supervised": True}, DMN_OPS),
        ("bidaf", {}, {"recurrent", "bi_attention"}),
        ("recosa", {}, {"recurrent", "varlen_attn", "dropout"}),
    ],
    ids=["dmn+", "dmn", "bidaf", "recosa"],
)
def test_the_loss_curve_matches_the_reference(name, changes, ops):
    kind = RECIPES[name]
    settings = dataclasses.replace(kind.presets["small"], hidden_size=16, batch_size=16, dropout=0.1, **changes)
    check_curves_match(kind, settings, kind.generate(settings)[:500], 20, ops)


@pytest.mark.parametrize("task", ["qa1_single-supporting-fact", "qa6_yes-no-questions"])
def test_the_default_dmn_matches_the_reference_for_50_steps_of_babi(data, task):
    kind = RECIPES["dmn"]
    settings = kind.presets["published"]
    check_curves_match(kind, settings, kind.read(data / f"babi/en-10k/{task}_train.txt.gz", settings), 50, DMN_OPS)


def in_two_processes(*arguments):
    """Run a module with the variables that `torchrun` sets."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    command, root = [sys.executable, "-m", *map(str, arguments)], Path(__file__).parents[2]
    environments = ({**os.environ, **shared, "OMP_NUM_THREADS": "1", "RANK": rank} for rank in "01")
    workers = [subprocess.Popen(command, cwd=root, env=environment) for environment in environments]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_two_processes_give_one_process_s_gradients(tmp_path):
    in_two_processes("tests.recipes.gradients", tmp_path)
    expected = gradients(CPU)
    for rank in (0, 1):
        torch.testing.assert_close(load_file(tmp_path / f"{rank}-of-2.safetensors"), expected)


def test_two_processes_resume_validate_and_save_as_one_does(fastmc, files, tmp_path):
    command = "train", "recosa", "--data", files["recosa"], *TINY, "--dropout", 0, "--schedule", "constant"
    fastmc(*command, "--out", tmp_path / "one", "--epochs", 3)
    fastmc(*command, "--out", tmp_path / "two", "--epochs", 1)
    in_two_processes("fastmc", *command, "--out", tmp_path / "two", "--epochs", 3, "--resume")
    one, two = (Checkpoint(tmp_path / name).progress.history for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-4, atol=0)


def test_batches_hold_each_example_once_and_group_by_length():
    examples = [batches.Encoded((), length % 7) for length in range(200)]
    order = batches.shuffled(examples, 8, random.Random(0))
    assert sorted(index for batch in order for index in batch) == list(range(200))
    assert all(len({examples[index].length for index in batch}) <= 2 for batch in order)
