"""What the compiler makes of the generated kernels. `slow/test_generated.py` has more cells and architectures."""

import pytest
import torch

import fastmc
from tests.scan.cells import CELLS, Scanned


def train(name, size, dtype, batch=2, steps=3, reverse=False):
    cell = CELLS[name](size, size).to(dtype)
    x, state = torch.zeros(batch, steps, size, dtype=dtype), torch.zeros(cell.parts, batch, size, dtype=dtype)
    outputs, _ = Scanned(cell)(x.requires_grad_(), *state, mask=torch.full([batch], steps), reverse=reverse)
    outputs.sum().backward()


def check_no_spills(fake_gpu, name, dtype, arch):
    with fake_gpu(arch) as launches:
        train(name, 128, dtype)
    assert {"traced_forward", "traced_backward"} <= {launch.name for launch in launches}
    assert {launch.name: launch.resources.stack for launch in launches if launch.resources.stack} == {}


def test_a_layer_norm_lstm_of_128_spills_no_register(fake_gpu):
    check_no_spills(fake_gpu, "normed", torch.float32, 90)


def test_no_length_batch_size_or_direction_compiles_a_cell_again(fake_gpu):
    with fake_gpu(90) as first:
        train("averages", 16, torch.bfloat16)
    with fake_gpu(90) as others:
        for batch, steps, reverse in (1, 1, True), (16, 16, False), (3, 301, True):
            train("averages", 16, torch.bfloat16, batch, steps, reverse)
    assert len(others) == 3 * len(first) > 0
    assert {launch.compiled.hash for launch in others} == {launch.compiled.hash for launch in first}


@pytest.mark.parametrize(
    ("cell", "width", "reason"),
    [
        (lambda x, h: x + h, 1025, "widths up to 1024"),
        (lambda x, h: (x + h.roll(1, 1)).tanh(), 400, "too many pieces"),
        (lambda x, h: x + h.unflatten(1, (-1, 2)).softmax(2).flatten(1), 1024, "regroups more features"),
    ],
)
def test_a_cell_is_declined_with_its_reason(fake_gpu, cell, width, reason):
    with fake_gpu(90), pytest.raises(ValueError, match=reason):
        fastmc.scan(cell, torch.zeros(2, 1, width), torch.zeros(2, width))


def test_a_new_source_is_printed_once(fake_gpu, monkeypatch, capsys):
    monkeypatch.setenv("FASTMC_PRINT_TRITON", "1")
    with fake_gpu(90):
        for steps in (2, 3):
            fastmc.scan(lambda x, h: (x + h).erf(), torch.zeros(2, steps, 11), torch.zeros(2, 11))
    printed = capsys.readouterr().err
    assert printed.count("def traced_forward") == 1
    assert "tl.erf(" in printed
