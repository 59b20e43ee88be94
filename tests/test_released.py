"""Files that each release stored still open, and give the results that they gave then.

`tests/released/VERSION` holds a checkpoint of each model, pickled modules, a `state_dict` and exported programs. For
0.3.0, whose checkpoints are like those of 0.2.0, it holds only what was new: frozen models, and the other recurrences.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fastmc
from fastmc.cli import main
from fastmc.weights import FrozenWeight

FOLDER = Path(__file__).parent / "released"
RELEASES = [FOLDER / "0.1.0", FOLDER / "0.2.0"]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
STORY = "Mary went to the garden. John ran to the office."
TEXTS = {"dmn": STORY, "bidaf": STORY, "recosa": "Mary went to the garden."}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def unpickled(path):
    return torch.load(path, weights_only=False)


def run_every_layer(layers, x, keep):
    x = layers["gru"](layers["lstm"](x, mask=keep)[0], mask=keep)[0]
    x = layers["attention"](x, x, x, ~keep, need_weights=False, is_causal=True)[0]
    question = layers["gated"](x, layers["similarity"](x, x).mean(2).sigmoid(), mask=keep)
    return layers["flow"](x, x, keep, keep), *(layers[name](x, question, keep)[0] for name in ("memory", "plus"))


@each_release
@pytest.mark.parametrize("model", TEXTS)
def test_a_checkpoint_predicts_and_resumes(release, model, tmp_path):
    run = shutil.copytree(release / model, tmp_path / model)
    then = json.loads((release / "predictions.json").read_text())[model]
    now, key = fastmc.load(run).predict(TEXTS[model], "Where is Mary?"), "response" if model == "recosa" else "answer"
    assert now[key] == then[key]
    assert main(["train", model, "--out", str(run), "--resume", "--epochs", "2"]) == 0
    assert len(json.loads((run / "checkpoint.json").read_text())["progress"]["history"]) == 2


@each_release
def test_pickled_modules_a_state_dict_and_an_exported_program(release):
    stored, layers = torch.load(release / "tensors.pt"), torch.nn.ModuleDict(unpickled(release / "modules.pt"))
    assert_same(run_every_layer(layers, *stored["inputs"]), stored["outputs"])
    fresh = fastmc.nn.LSTM(6, 3, bidirectional=True), fastmc.nn.EpisodicMemory(6), fastmc.nn.MultiheadAttention(6, 2)
    layers.update(dict(zip(["lstm", "memory", "attention"], fresh, strict=True)))
    layers["lstm"].batch_first = layers["attention"].batch_first = True
    layers.load_state_dict(stored["weights"])
    assert_same(run_every_layer(layers, *stored["inputs"]), stored["outputs"])
    assert_same(tuple(torch.export.load(release / "exported.pt2").module()(*stored["inputs"])), stored["outputs"])


@each_release
def test_a_pickled_patched_model(release):
    stored, (lstm, gru, attention) = torch.load(release / "tensors.pt"), unpickled(release / "patched.pt")
    x = gru(lstm(stored["inputs"][0])[0])[0]
    assert_same(attention(x, x, x)[0], stored["patched"])


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_resets_windows_offsets_and_skipped_padding(release):
    stored = torch.load(release / "tensors.pt")
    (x, keep), names = stored["inputs"], [f"{part}_key_padding_mask" for part in ("src", "tgt", "memory")]
    assert_same(tuple(torch.export.load(release / "newer.pt2").module()(x, keep)), stored["newer"])
    assert_same(unpickled(release / "transformer.pt")(x, x, **dict.fromkeys(names, ~keep)), stored["transformer"])


def run_new_layers(layers, x):
    x = layers["rnn"](layers["lstm"](x)[0])[0]
    return layers["encoder"](layers["head"](layers["cell"](x[-1])).unsqueeze(0))


@pytest.mark.parametrize("form", ["patched", "float32", "float16", "int8"])
def test_pickled_cells_and_frozen_models(form):
    layers, x, then = unpickled(FOLDER / "0.3.0" / "layers.pt")[form]
    assert any(isinstance(weight, FrozenWeight) for weight in layers.parameters()) == (form != "patched")
    with torch.no_grad():
        for _ in range(3):
            # Another processor's rounding can move one of int8's inputs to the next level.
            torch.testing.assert_close(run_new_layers(layers, x), then, rtol=0, atol=2e-2 if form == "int8" else 1e-5)


def test_an_exported_stack_of_recurrences():
    _, x, _ = unpickled(FOLDER / "0.3.0" / "layers.pt")["patched"]
    program = torch.export.load(FOLDER / "0.3.0" / "stack.pt2")
    assert "recurrent_stack" in str(program.graph)
    assert_same(program.module()(x), torch.load(FOLDER / "0.3.0" / "stack.pt"))
