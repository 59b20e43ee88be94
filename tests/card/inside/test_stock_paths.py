"""A call that goes to stock torch gets the kernels, and the cost, that it had before `patch`."""

import copy
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastmc
from fastmc import backends
from fastmc.backends.cuda import runtime
from fastmc.cli import main
from tests.card import device
from tests.card.inside.conftest import our_warnings
from tests.card.inside.test_trial import on_card
from tests.ops.checking import evaluate


def twins(stock):
    fastmc.patch(ours := copy.deepcopy(stock.cuda()))
    return stock, ours


def second_call(function, *args, **options):
    function(*args, **options)
    with device.watching() as log:
        function(*args, **options)
    return log


def test_a_causal_layer_with_dropout_keeps_flash_attention_where_that_is_faster(clock):
    clock.our_cost = 1000
    x = torch.randn(1, 32, 16, device="cuda").half()
    mask = nn.Transformer.generate_square_subsequent_mask(32, "cuda", torch.half)
    for layer in twins(nn.TransformerEncoderLayer(16, 1, 16, batch_first=True).half()):
        log = second_call(layer, x, mask, is_causal=True)
        assert ([name for name in log.torch if name.startswith("SDPA")], log.cuda) == (["SDPA flash causal"], [])


def test_padded_attention_launches_and_saves_about_what_torch_does():
    x, padding = torch.randn(4, 16, 64).cuda().half(), (torch.arange(16) >= torch.tensor([[16], [9], [12], [3]])).cuda()
    launches, held = [], []
    for layer in twins(nn.MultiheadAttention(64, 4, batch_first=True).half()):
        with fastmc.use_backend("torch"):
            launches.append(len(second_call(layer, x, x, x, padding, need_weights=False).torch))
            # The simulated SDPA saves what its formula does. This stand-in saves what the fused kernels do.
            with mock.patch("torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, *_, **__: q * k * v):
                before = device.library.allocated_bytes()
                output = layer(x, x, x, padding, need_weights=False)
                held.append(device.library.allocated_bytes() - before)
                del output
    assert launches[1] <= launches[0] + 2
    assert held[1] <= held[0] + 2 * padding.numel()


def test_varlen_attn_runs_on_torch_s_own_kernel_and_zeroes_what_that_leaves_unwritten():
    class Unwritten(torch.autograd.Function):
        """Puts NaN in the rows outside `first:last`, forward and backward, as memory that nobody wrote might hold."""

        @staticmethod
        def forward(ctx, x, first, last):
            ctx.outside = ((row := torch.arange(len(x), device=x.device)) < first) | (row >= last)
            return x.masked_fill(ctx.outside[:, None, None], torch.nan)

        @staticmethod
        def backward(ctx, grad):
            return grad.masked_fill(ctx.outside[:, None, None], torch.nan), None, None

    def flash(query, key, value, offsets, key_offsets, max_q, max_k, *, scale, window_size):
        assert offsets.dtype == key_offsets.dtype == torch.int32
        query = Unwritten.apply(query, offsets[0], offsets[-1])
        key, value = (Unwritten.apply(x, key_offsets[0], key_offsets[-1]) for x in (key, value))
        output = torch.full_like(query, torch.nan)
        for rows, keys in zip(*(pairwise(x.tolist()) for x in (offsets, key_offsets)), strict=True):
            sample = (x[slice(*span)].transpose(0, 1) for x, span in ((query, rows), (key, keys), (value, keys)))
            with fastmc.use_backend("reference"):
                attended = fastmc.masked_attention(*sample, scale=scale, align="bottom_right", window_size=window_size)
            output[slice(*rows)] = attended.transpose(0, 1)
        return output

    offsets = torch.tensor([1, 4, 4, 9, 11]), torch.tensor([2, 5, 7, 7, 99])
    args = on_card(torch.randn(13, 2, 8).half(), *torch.randn(2, 12, 1, 8).half(), *offsets, 5, 5)
    options = {"window_size": (2, 0), "enable_gqa": True}
    with fastmc.use_backend("reference"):
        expected = evaluate(fastmc.varlen_attn, args, options)
    with fastmc.use_backend("torch"), mock.patch("torch.nn.attention.varlen.varlen_attn", side_effect=flash) as spy:
        assert_close(evaluate(fastmc.varlen_attn, args, options), expected, rtol=4e-3, atol=4e-3)
    assert spy.called


def test_a_plain_lstm_stays_on_cudnn_in_deterministic_mode(clock):
    torch.use_deterministic_algorithms(True)
    try:
        log = second_call(twins(nn.LSTM(8, 8))[1], torch.randn(2, 4, 8, device="cuda"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert "cuDNN" in log.torch
    assert not clock.passes


def test_a_wide_projected_lstm_goes_to_cudnn_in_silence(clock):
    with our_warnings() as messages:
        log = second_call(
            fastmc.nn.LSTM(8, 1025, proj_size=4).cuda(), torch.randn(3, 2, 8).cuda(), mask=torch.tensor([3, 1])
        )
    assert "cuDNN" in log.torch
    assert not messages
    assert not clock.passes


def test_replaced_weights_are_flattened_for_cudnn():
    for layer in twins(nn.LSTM(8, 8)):
        layer.load_state_dict({name: x.clone() for name, x in layer.state_dict().items()}, assign=True)
        with device.watching() as log, fastmc.use_backend("torch"):
            for _ in range(2):
                layer(torch.randn(5, 2, 8, device="cuda"))
        assert log.torch.count("flatten weights") == 1


def test_under_autocast_a_patched_recurrence_has_cudnn_s_dtype_and_our_own_has_autocast_s():
    layers, x = [twins(nn.GRU(8, 8))[1], fastmc.nn.GRU(8, 8).cuda()], torch.randn(3, 2, 8, device="cuda")
    for backend in ("torch", "reference"):
        with torch.autocast("cuda", torch.bfloat16), fastmc.use_backend(backend):
            assert [layer(x)[0].dtype for layer in layers] == [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("mask", [None, torch.tensor([5, 2])], ids=["plain", "masked"])
def test_a_compiled_lstm_on_cudnn_is_one_node_of_one_graph(mask):
    lstm, x, graphs = fastmc.nn.LSTM(8, 8, num_layers=2), torch.randn(5, 2, 8), []

    def results(run, lstm, x, mask):
        output, (h_n, _) = run(x, mask=mask)
        return output, torch.autograd.grad(output.sin().sum() + h_n.sum(), list(lstm.parameters()))

    def recording(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    expected = results(lstm, lstm, x, mask)
    torch.compiler.reset()
    compiled = torch.compile(lstm.cuda(), fullgraph=True, backend=recording)
    with fastmc.use_backend("torch"), device.watching() as log:
        assert_close(results(compiled, lstm, *on_card(x, mask)), expected, check_device=False)
    assert [code.count("ops.fastmc.recurrent_stack") for code in graphs] == [1]
    assert "cuDNN" in log.torch


def test_a_captured_recurrence_never_reads_its_mask():
    gru, args = fastmc.nn.GRU(8, 8), (torch.randn(5, 2, 8), torch.tensor([5, 2]))
    expected, (x, mask) = gru(args[0], mask=args[1]), on_card(*args)
    gru.cuda()
    device.variable("capturing").value = 1
    try:
        with mock.patch.object(torch.Tensor, "cpu", side_effect=AssertionError):
            got = gru(x, mask=mask)
    finally:
        device.variable("capturing").value = 0
    assert_close(got, expected, check_device=False)


def test_an_amd_card_gets_no_advice_about_nvcc(monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(runtime, "module", mock.Mock(side_effect=ImportError("reinstall")))
    main(["info"])
    assert capsys.readouterr().out.count("written for NVIDIA cards") == len(backends.ON_GPU)
