"""Where each kind of attention goes on each architecture, when fastmc is left to choose."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fastmc
from fastmc import backends
from fastmc.backends.cuda import routing, runtime
from fastmc.runtime import choosing
from tests.cuda_backend.conftest import cuda_chosen_for_cpu_tensors
from tests.emulator import device
from tests.ops.checking import evaluate


@pytest.fixture(autouse=True)
def cpu_tensors_count_as_cuda():
    with cuda_chosen_for_cpu_tensors():
        yield
    choosing.forget_choices()


class Chosen(Exception):
    pass


def route(architecture, dtype, rows, columns=None, *, padded=False, biased=False, packed=False, width=64, **options):
    """Return the backend's choice for a call, without running the call."""
    query, key = (torch.empty(width, dtype=dtype).expand(2, 8, length, -1) for length in (rows, columns or rows))
    options["key_mask"] = torch.tensor([1, 1]) if padded else None
    options["attn_mask"] = torch.zeros(key.shape[2]) if biased else None
    attend = partial(fastmc.masked_attention, query, key, key, **options)
    if packed:
        x, offsets = query[0].transpose(0, 1), torch.tensor([0, rows])
        attend = partial(fastmc.varlen_attn, x, x, x, offsets, offsets, rows, rows)

    def choose(*args, real=choosing.choose, **_):
        raise Chosen(real(*args))

    choosing.forget_choices()
    card = {"probe": lambda _: SimpleNamespace(architecture=architecture), "index_of": lambda _: 0}
    with (
        mock.patch.multiple(runtime, **card),
        mock.patch.object(backends.cuda, "why_unusable", return_value=None),
        mock.patch.object(choosing, "choose", choose),
        pytest.raises(Chosen) as chosen,
    ):
        attend()
    return chosen.value.args[0]


@pytest.mark.parametrize("architecture", [80, 86, 90, 100, 120])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_our_kernels_take_what_stock_torch_does_badly(architecture, dtype):
    choices = {
        "a short ragged batch": route(architecture, dtype, 50, padded=True),
        "several masks at once": route(architecture, dtype, 100, padded=True, biased=True, is_causal=True),
        "returned weights": route(architecture, dtype, 8192, need_weights=True),
        "decoding over a ragged cache": route(architecture, dtype, 1, 8192, padded=True),
        "dropout": route(architecture, dtype, 8192, dropout_p=0.1),
        "a window": route(architecture, dtype, 8192, window_size=(128, 0)),
        "a window to the right": route(architecture, dtype, 8192, window_size=(-1, 1)),
        "variable lengths": route(architecture, dtype, 8192, packed=True),
    }
    assert {name: choice.backend for name, choice in choices.items()} == dict.fromkeys(choices, "cuda")


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 100, 120])
@pytest.mark.parametrize("is_causal", [False, True])
def test_long_plain_attention_goes_to_torch_and_says_on_what_grounds(architecture, is_causal):
    choice = route(architecture, torch.float16, 4096, is_causal=is_causal)
    assert choice.backend == "torch"
    assert "estimate" in choice.reason or "measured" in choice.reason


def test_a_window_that_is_only_causal_goes_where_the_flag_does():
    assert route(90, torch.float16, 4096, window_size=(-1, 0)).backend == "torch"


@pytest.mark.parametrize("op", ["masked_attention", "varlen_attn"])
def test_wide_heads_go_to_torch(op):
    assert route(90, torch.float16, 8, packed=op == "varlen_attn", width=256).backend == "cuda"
    with pytest.warns(RuntimeWarning, match=f"kernels of {op} take widths up to 256"):
        assert route(90, torch.float16, 8, packed=op == "varlen_attn", width=257).backend == "torch"


def test_half_precision_on_sm_75_goes_to_torch_unless_it_has_dropout():
    assert route(75, torch.float16, 50, padded=True).backend == "torch"
    assert route(75, torch.float16, 50, padded=True, dropout_p=0.1).backend == "cuda"
    assert route(75, torch.float32, 50, padded=True).backend == "cuda"


def test_deterministic_algorithms_keep_a_call_with_us():
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        assert route(90, torch.bfloat16, 4096).backend == "cuda"


def test_the_choice_changes_exactly_at_the_crossover():
    min_length = routing.CROSSOVERS[90, "half", "plain"].forward
    assert [route(90, torch.bfloat16, length).backend for length in (min_length - 1, min_length)] == ["cuda", "torch"]


@pytest.mark.usefixtures("toolkit")
def test_a_call_gives_the_same_numbers_on_either_side_and_an_export_keeps_our_op(monkeypatch):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return fastmc.masked_attention(x, x, x, is_causal=True)

    monkeypatch.setattr(routing, "CROSSOVERS", dict.fromkeys(routing.CROSSOVERS, routing.Crossover(8, 8, "estimate")))
    x = torch.randn(2, 2, 9, 16)
    with device.emulated() as emulator:
        handed_over = evaluate(Attend(), [x], {})
        assert not emulator.launches()
        with fastmc.use_backend("cuda"):
            torch.testing.assert_close(evaluate(Attend(), [x], {}), handed_over)
        assert emulator.launches()
        compiled = torch.compile(Attend(), fullgraph=True, dynamic=True, backend="aot_eager")
        for length, launches in ((9, 0), (5, 1)):
            emulator.reset()
            torch.testing.assert_close(compiled(x[:, :, :length].clone()), handed_over[0][0][:, :, :length])
            assert len(emulator.launches()) == launches
        program = torch.export.export(Attend(), (x,), dynamic_shapes=({2: torch.export.Dim("length", min=2)},))
    assert "fastmc.masked_attention" in str(program.graph)
