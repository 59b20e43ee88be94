"""Inference beside stock torch, ONNX Runtime and OpenVINO, which all get the same threads, weights and inputs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastmc
from bench import engines
from bench.conftest import Compare
from bench.engines import Function
from fastmc.benchmarks import measure, peers
from fastmc.benchmarks.workloads import PASSAGES, QUESTIONS, RESPONSES, Lengths, Setting, exactly

CPU = Setting()


class Case(NamedTuple):
    stock: Function  # run by torch, and exported for the engines
    ours: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    kept: Tensor | None = None  # the positions of the result that are not padding
    run: Callable[..., Any] | None = None  # calls another form of the stock module, given first, on the inputs


def patched_copy(stock: torch.nn.Module, **options: Any) -> torch.nn.Module:
    patched = copy.deepcopy(stock.eval())
    fastmc.patch(patched, **options)
    return patched


def stream(kind: str, batch: int, steps: int, width: int, size: int, **options: Any) -> Case:
    """A layer that takes a state and returns one, as when a stream arrives in pieces."""
    stock = getattr(torch.nn, kind)(width, size, batch_first=True, **options)
    states = torch.randn(2 if kind == "LSTM" else 1, stock.num_layers * (1 + stock.bidirectional), batch, size)

    def run(layer: torch.nn.Module, input: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        output, last = layer(input, state if kind == "LSTM" else state[0])
        return (output, *last) if kind == "LSTM" else (output, last)

    inputs = torch.randn(batch, steps, width), *states
    return Case(Function(partial(run, stock), stock), partial(run, patched_copy(stock)), inputs, run=run)


def padded_bilstm() -> Case:
    stock = torch.nn.LSTM(200, 100, batch_first=True, bidirectional=True)
    patched, lengths = patched_copy(stock), CPU.lengths(60, PASSAGES).sort(descending=True).values

    def packed(input: Tensor, lengths: Tensor) -> Tensor:
        return pad_packed_sequence(stock(pack_padded_sequence(input, lengths, True))[0], True)[0]

    inputs = torch.randn(60, int(lengths[0]), 200), lengths
    return Case(Function(packed, stock), lambda input, lengths: patched(input, mask=lengths), inputs)


def bi_attention(batch: int) -> Case:
    masks = [CPU.mask(CPU.lengths(batch, lengths)) for lengths in (PASSAGES, QUESTIONS)]
    weight = torch.randn(3 * 200) * 200**-0.5
    return Case(
        Function(lambda context, query, *masks: peers.bi_attention(context, query, weight, *masks, "max")),
        lambda context, query, *masks: fastmc.bi_attention(context, query, weight, *masks),
        (*(torch.randn(*mask.shape, 200) for mask in masks), *masks),
        masks[0],
    )


def causal_attention() -> Case:
    kept = CPU.mask(CPU.lengths(32, RESPONSES))
    causal = torch.ones(kept.shape[1], kept.shape[1], dtype=torch.bool).tril()
    return Case(
        Function(lambda q, k, v, kept: F.scaled_dot_product_attention(q, k, v, kept[:, None, None] & causal)),
        lambda q, k, v, kept: fastmc.masked_attention(q, k, v, is_causal=True, key_mask=kept),
        (*torch.randn(3, 32, 8, kept.shape[1], 64), kept),
    )


def transformer_encoder(batch: int, lengths: Lengths) -> Case:
    stock = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True), 2)
    kept = CPU.mask(CPU.lengths(batch, lengths))

    def run(encoder: torch.nn.Module, input: Tensor, padding: Tensor) -> Tensor:
        return encoder(input, src_key_padding_mask=padding)

    ours = partial(run, patched_copy(stock, skip_padding=True))
    return Case(Function(partial(run, stock), stock), ours, (torch.randn(*kept.shape, 256), ~kept), kept, run)


CASES: dict[str, Callable[[], Case]] = {
    "BiLSTM 2 x 100, 60 padded passages": padded_bilstm,
    "BiLSTM 2 x 100, one stream of 140 steps": partial(stream, "LSTM", 1, 140, 200, 100, bidirectional=True),
    "GRU 256 in three layers, one stream of 160 steps": partial(stream, "GRU", 1, 160, 40, 256, num_layers=3),
    "LSTM 512, one stream of 100 steps": partial(stream, "LSTM", 1, 100, 512, 512),
    "LSTM 512, 32 streams of 50 steps": partial(stream, "LSTM", 32, 50, 512, 512),
    "LSTM 128, one step of one stream": partial(stream, "LSTM", 1, 1, 128, 128),
    "GRU 256 in two layers, one step of one stream": partial(stream, "GRU", 1, 1, 256, 256, num_layers=2),
    "LSTM 512, one step of 32 streams": partial(stream, "LSTM", 32, 1, 512, 512),
    "Bi-attention, 60 passages": partial(bi_attention, 60),
    "Bi-attention, one passage": partial(bi_attention, 1),
    "Causal attention, 32 padded responses": causal_attention,
    "`nn.TransformerEncoder`, 32 padded texts": partial(transformer_encoder, 32, RESPONSES),
    "`nn.TransformerEncoder`, one text of 24 tokens": partial(transformer_encoder, 1, exactly(24)),
}


@pytest.mark.usefixtures("cpu_float32")
@pytest.mark.parametrize("name", CASES)
def test_inference(compare: Compare, name: str) -> None:
    case = CASES[name]()
    arrays = [input.numpy() for input in case.inputs]
    calls = {measure.OURS: partial(case.ours, *case.inputs), "torch": partial(case.stock.function, *case.inputs)}
    calls |= {key: partial(engine, arrays) for key, engine in engines.engines(case.stock, case.inputs).items()}
    with torch.inference_mode():
        engines.assert_same_results(calls, case.kept)
        compare("serving", name, calls, pause=engines.PAUSE)
