"""Whole models from PyPI with random weights, before and after `fastmc.patch`. See requirements.txt."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

import fastmc
from bench.conftest import Compare
from fastmc.benchmarks.measure import OURS
from fastmc.benchmarks.workloads import RESPONSES, Setting

pytestmark = pytest.mark.usefixtures("cpu_float32")
CPU = Setting()


class Case(NamedTuple):
    stock: torch.nn.Module
    loss: Callable[[Any], Tensor]


def speech_enhancer() -> Case:
    """One source from a second of noisy speech at 8 kHz."""
    model = pytest.importorskip("asteroid.models").DPRNNTasNet(n_src=1)
    clean = torch.randn(1, 1, 8000)
    noisy = clean + torch.randn_like(clean)
    return Case(model, lambda model: (model(noisy) - clean).square().mean())


def forecaster() -> Case:
    """The next day of 32 hourly series, from the week before."""
    model = pytest.importorskip("gluonts.torch.model.deepar").DeepARModel("h", context_length=168, prediction_length=24)
    batch = model.describe_inputs(32).zeros()
    batch["past_target"].uniform_(1, 2), batch["past_observed_values"].fill_(1)
    batch |= {"future_target": 1 + torch.rand(32, 24), "future_observed_values": torch.ones(32, 24)}
    return Case(model, lambda model: model.loss(**batch).mean())


def tagger() -> Case:
    """Nine tags on 32 padded sentences, with the widths that the package's own command defaults to."""
    model = pytest.importorskip("bi_lstm_crf").BiRnnCrf(5000, 9, embedding_dim=100, hidden_dim=128)
    kept = CPU.mask(CPU.lengths(32, RESPONSES))
    words, tags = torch.randint(1, 5000, kept.shape) * kept, torch.randint(9, kept.shape)
    return Case(model, lambda model: model.loss(words, tags))


CASES: dict[str, Callable[[], Case]] = {
    "Speech enhancement: Asteroid's DPRNN": speech_enhancer,
    "Forecasting: GluonTS's DeepAR": forecaster,
    "Tagging: bi-lstm-crf": tagger,
}


@pytest.mark.parametrize("name", CASES)
def test_training_step(compare: Compare, name: str) -> None:
    case = CASES[name]()
    patched = copy.deepcopy(case.stock)
    assert fastmc.patch(patched).swapped
    torch.testing.assert_close(case.loss(patched.eval()), case.loss(case.stock.eval()), rtol=1e-3, atol=1e-3)

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        case.loss(model).backward()
        optimizer.step()

    models = {OURS: patched.train(), "torch": case.stock.train()}
    compare("outside", name, {key: partial(step, x, torch.optim.Adam(x.parameters())) for key, x in models.items()})


def test_recurrent_ppo(compare: Compare) -> None:
    """A rollout on CartPole and its updates, with the default settings."""
    sb3 = pytest.importorskip("sb3_contrib")
    agents: dict[str, Any] = {
        key: sb3.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu") for key in (OURS, "torch")
    }
    fastmc.patch(agents[OURS].policy)
    calls = {key: partial(agent.learn, agent.n_steps, reset_num_timesteps=False) for key, agent in agents.items()}
    compare("outside", "A recurrent policy: sb3-contrib's `RecurrentPPO`", calls, rounds=3)
