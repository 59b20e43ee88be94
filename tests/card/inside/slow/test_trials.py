"""Right kernels pass their trial, and its small call runs every compiled kernel that the user's call then runs."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from triton.runtime.jit import JITFunction

import fastmc
from fastmc.runtime.first_use import steps
from tests.card import device
from tests.card.cases import CASES, PRECISIONS, error, padding, results
from tests.card.inside.conftest import our_warnings
from tests.emulator import device as emulated


def attention(rows, columns, width=16, batch=2, heads=2, key_heads=2, mask="flags", **options):
    inputs = torch.randn(batch, heads, rows, width), *torch.randn(2, batch, key_heads, columns, width)
    return fastmc.masked_attention, inputs, {"key_mask": padding(batch, columns, mask), "enable_gqa": True, **options}


def variable_lengths(**options):
    offsets = torch.tensor([0, 40, 40, 45]), torch.tensor([0, 20, 50, 90], dtype=torch.int32)
    sizes = dict(zip(("cu_seq_q", "cu_seq_k", "max_q", "max_k"), (*offsets, 40, 40), strict=True))
    return fastmc.varlen_attn, (torch.randn(45, 2, 16), *torch.randn(2, 90, 2, 16)), sizes | options


class Packing(fastmc.nn.GatedGRU):
    def forward(self, input, gate):
        pack = partial(pack_padded_sequence, lengths=torch.tensor([2, 5, 3]), batch_first=True, enforce_sorted=False)
        return super().forward(pack(input), pack(gate))


def stack():
    """Two time-major layers, with lengths."""
    return fastmc.nn.GRU(24, 16, num_layers=2), [torch.randn(5, 3, 24)], {"mask": torch.tensor([5, 0, 3])}


TRITON = {name: CASES[name] for name in ("memory-dmn-80", "memory-dmn+-50", "similarity-50-queries", "max-200")}
TRITON |= {name: CASES[name] for name in ("coattention-70-queries", "gated-large-batch-36", "lstm-odd-25")}
TRITON |= {name: CASES[name] for name in ("scan-normed-odd-25", "scan-chained-200", "rnn-100", "lstm-projected-64")}
TRITON |= {"stack": stack, "packed": lambda: (Packing(16, 16), (torch.randn(3, 5, 16), torch.rand(3, 5)), {})}
CUDA = {
    "short": partial(attention, 20, 20, is_causal=True),
    "grouped": partial(attention, 70, 140, key_heads=1, mask="lengths", need_weights=True),
    "per-key mask": lambda: attention(30, 100, attn_mask=torch.rand(2, 1, 1, 100) < 0.9),
    "decode": partial(attention, 1, 100),
    "split decode": partial(attention, 9, 700, is_causal=True, align="bottom_right"),
    "window": partial(attention, 100, 100, window_size=(20, 3)),
    "variable lengths": partial(variable_lengths, window_size=(-1, 0)),
}


@pytest.fixture
def compiled_kernels(monkeypatch):
    """A list that gets each compiled Triton kernel that is launched."""
    found, run = [], JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda *args, **kw: found.append(run(*args, **kw)) or found[-1])
    return found


@pytest.fixture(autouse=True)
def restored_precision():
    previous = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = previous


def check(case, precision, training, compiled_kernels):
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    tried, emulator, seen = set(), emulated.load(), [0]

    def take_kernels():
        """The kernels that have run since the last call of this."""
        launches = emulator.launches()
        kernels = {x.hash for x in compiled_kernels} | {x.function for x in launches[seen[0] :]}
        compiled_kernels.clear()
        seen[0] = len(launches)
        return kernels

    def is_faster(*_, **__):
        tried.update(take_kernels())
        return steps.Outcome("faster", "not timed")

    with mock.patch.object(steps, "is_faster", is_faster), our_warnings() as messages, device.watching() as log:
        got = results(case, 0, precision, training, None)
        used = take_kernels()
    assert (messages, log.faults) == ([], [])
    assert used
    assert used <= tried
    for name, expected in results(case, 0, precision, training, "reference").items():
        assert error(got[name], expected) <= PRECISIONS[precision][1], name


@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize("name", TRITON | CUDA)
def test_training(name, precision, compiled_kernels):
    check((TRITON | CUDA)[name], precision, True, compiled_kernels)


@pytest.mark.parametrize("precision", ["tf32", "float16"])
@pytest.mark.parametrize("name", ["memory-dmn+-50", "max-200", "stack"])
def test_other_precisions(name, precision, compiled_kernels):
    check(TRITON[name], precision, True, compiled_kernels)


@pytest.mark.parametrize("name", ["max-200", "stack", "split decode"])
def test_inference(name, compiled_kernels):
    check((TRITON | CUDA)[name], "bfloat16", False, compiled_kernels)


def test_tall_tiles(compiled_kernels, monkeypatch):
    emulator = emulated.load()
    monkeypatch.setattr(emulator, "reset", partial(emulator.reset, multiprocessors=4))
    emulated.forget_devices()
    try:
        check(partial(attention, 600, 520, 40, batch=1), "bfloat16", True, compiled_kernels)
    finally:
        emulated.forget_devices()
