"""Forward and backward passes of models written for stock torch, before and after `fastmc.patch`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import fastmc
from bench.conftest import Compare
from fastmc.benchmarks import measure
from fastmc.benchmarks.workloads import RESPONSES, Setting

CPU = Setting()
Forward = Callable[[Any], Tensor]


class Case(NamedTuple):
    stock: torch.nn.Module
    forward: Forward
    patched_forward: Forward | None = None  # if the patched model is called differently
    skip_padding: bool = False


def stepwise_decoder(batch: int) -> Case:
    inputs = torch.randn(20, 1, batch, 512)

    def forward(layer: torch.nn.GRU) -> Tensor:
        state = None
        for step in inputs:
            _, state = layer(step, state)
        return state

    return Case(torch.nn.GRU(512, 512), forward)


def skewed_packed_input() -> Case:
    packed = pack_padded_sequence(torch.randn(1000, 501, 128), [1000] + [5] * 500)
    return Case(torch.nn.LSTM(128, 128), lambda layer: layer(packed)[0].data)


def rollouts() -> Case:
    """Stock torch needs a loop of single steps to clear the state where an episode starts."""
    observations, starts = torch.randn(128, 16, 64), torch.rand(16, 128) < 0.02

    def by_steps(layer: torch.nn.LSTM) -> Tensor:
        h, c, outputs = torch.zeros(1, 16, 256), torch.zeros(1, 16, 256), []
        for observation, continues in zip(observations.unsqueeze(1), ~starts.T.unsqueeze(2), strict=True):
            output, (h, c) = layer(observation, (h * continues, c * continues))
            outputs.append(output)
        return torch.cat(outputs)

    return Case(torch.nn.LSTM(64, 256), by_steps, lambda layer: layer(observations, reset=starts)[0])


def transformer(skip_padding: bool) -> Case:
    source_kept, target_kept = (CPU.mask(CPU.lengths(32, RESPONSES)) for _ in range(2))
    source, target = torch.randn(*source_kept.shape, 256), torch.randn(*target_kept.shape, 256)
    masks = {
        "tgt_mask": torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1),
        "src_key_padding_mask": ~source_kept,
        "memory_key_padding_mask": ~source_kept,
        "tgt_key_padding_mask": ~target_kept,
    }
    stock = torch.nn.Transformer(256, 8, 2, 2, 1024, batch_first=True)
    return Case(stock, lambda model: model(source, target, **masks)[target_kept], skip_padding=skip_padding)


def bert() -> Case:
    """A Hugging Face encoder of MiniLM's sizes, with random weights."""
    transformers = pytest.importorskip("transformers")
    kept = CPU.mask(CPU.lengths(32, RESPONSES))
    ids = torch.randint(1, 1000, kept.shape) * kept
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    stock = transformers.BertModel(config, add_pooling_layer=False)
    return Case(stock, lambda model: model(ids, attention_mask=kept.long()).last_hidden_state[kept], skip_padding=True)


CASES: dict[str, Callable[[], Case]] = {
    "GRU 512 called a step at a time, one sample": partial(stepwise_decoder, 1),
    "GRU 512 called a step at a time, 32 samples": partial(stepwise_decoder, 32),
    "LSTM 128 on packed input: one sequence of 1,000 steps and 500 of 5": skewed_packed_input,
    "LSTM 256 on 16 rollouts of 128 steps: `reset` against a loop of steps": rollouts,
    "`nn.Transformer`, 32 padded pairs": partial(transformer, skip_padding=False),
    "`nn.Transformer`, 32 padded pairs, with `skip_padding`": partial(transformer, skip_padding=True),
    "Hugging Face BERT, 32 padded texts, with `skip_padding`": bert,
}


@pytest.mark.usefixtures("cpu_float32")
@pytest.mark.parametrize("name", CASES)
def test_training(compare: Compare, name: str) -> None:
    case = CASES[name]()
    patched, patched_forward = copy.deepcopy(case.stock), case.patched_forward or case.forward
    fastmc.patch(patched, skip_padding=case.skip_padding)
    torch.testing.assert_close(patched_forward(patched.eval()), case.forward(case.stock.eval()), rtol=1e-3, atol=1e-3)

    def step(model: torch.nn.Module, forward: Forward) -> None:
        model.zero_grad()
        forward(model).square().sum().backward()

    calls = {
        measure.OURS: partial(step, patched.train(), patched_forward),
        "torch": partial(step, case.stock.train(), case.forward),
    }
    compare("models", name, calls)
