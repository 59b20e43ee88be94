"""The internal op behind `nn.EpisodicMemory`, which runs all the passes over the facts in one call."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import reference
from fastmc.backends import stock
from fastmc.backends.calls import EpisodicMemory, MemoryVariant
from fastmc.cells import CellWeights
from fastmc.exporting.gated_gru import gated_gru as exported_episode
from fastmc.ops import cases
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord


class Linear(NamedTuple):
    """The parameters of a linear layer."""

    weight: Tensor
    bias: Tensor


def _shapes(call: EpisodicMemory) -> list[tuple[int, ...]]:
    batch, length, size = call.facts.shape
    return [(batch, call.passes, size), (batch, call.passes, length)]


def _flops(call: EpisodicMemory) -> int:
    """Count the products of the unfused layers: in each pass, every fact goes through the gate and the GRU."""
    batch, length, size = call.facts.shape
    per_fact_weights = call.gate_weight, call.out_weight, call.bilinear, call.weight_ih, call.weight_hh
    update = (6 if call.variant == "dmn" else 3) * size * size
    return 2 * batch * call.passes * (length * sum(x.numel() for x in per_fact_weights if x is not None) + update)


def _build(
    facts: Tensor,
    question: Tensor,
    mask: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    bilinear: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    update_weight_ih: Tensor,
    update_weight_hh: Tensor | None,
    update_bias_ih: Tensor,
    update_bias_hh: Tensor | None,
    passes: int,
    variant: MemoryVariant,
) -> tuple[EpisodicMemory, Arguments]:
    check = Arguments("EpisodicMemory", "facts", facts)
    facts = check.sequence("facts", facts, "[B,T,H]")
    batch, length, _ = facts.shape
    size, is_dmn = weight_hh.shape[-1], variant == "dmn"
    check.shaped("facts", facts, (batch, length, size), "the module's hidden_size")
    rows = 3 * size if is_dmn else 2 * size  # the episode's GRU has no update gate in DMN+
    update_rows, update_columns = (3 * size, size) if is_dmn else (passes * size, 3 * size)

    def weight(name: str, x: Tensor | None, *shape: int) -> Tensor:
        return check.required(name, x, shape, "the shape that the module was built with")  # type: ignore[arg-type]

    call = EpisodicMemory(
        facts=facts,
        question=check.required("question", question, (batch, size), "one question for each story"),
        mask=check.padding("mask", mask, batch, length),
        gate_weight=weight("gate_weight", gate_weight, size, 7 * size + 2 if is_dmn else 4 * size),
        gate_bias=weight("gate_bias", gate_bias, size),
        out_weight=weight("out_weight", out_weight, 1, size),
        out_bias=weight("out_bias", out_bias, 1),
        bilinear=weight("bilinear", bilinear, size, size) if is_dmn else None,
        weight_ih=weight("weight_ih", weight_ih, rows, size),
        weight_hh=weight("weight_hh", weight_hh, rows, size),
        bias_ih=weight("bias_ih", bias_ih, rows),
        bias_hh=weight("bias_hh", bias_hh, rows),
        update_weight_ih=weight("update_weight_ih", update_weight_ih, update_rows, update_columns),
        update_weight_hh=weight("update_weight_hh", update_weight_hh, update_rows, update_columns) if is_dmn else None,
        update_bias_ih=weight("update_bias_ih", update_bias_ih, update_rows),
        update_bias_hh=weight("update_bias_hh", update_bias_hh, update_rows) if is_dmn else None,
        passes=passes,
        variant=variant,
    )
    return call, check


def _cases() -> Iterator[Case]:
    def memories(*arguments: Any) -> Tensor:
        return _OP(*arguments)[0]  # The logits are left out, since the -1e4 in their padding would widen the bound.

    inputs, out = (torch.randn(4, 9, 36), torch.randn(4, 36), cases.mask(9)), cases.linear(1, 36)
    layers = *cases.linear(36, 7 * 36 + 2), *out, torch.randn(36, 36) / 36, *cases.cell(3, 36, 36)
    yield Case("dmn", memories, (*inputs, *layers, *cases.cell(3, 36, 36), 2, "dmn"))
    layers, (weight, bias) = (*cases.linear(36, 4 * 36), *out), cases.linear(2 * 36, 3 * 36)
    yield Case("dmn+", memories, (*inputs, *layers, None, *cases.cell(2, 36, 36), weight, None, bias, None, 2, "dmn+"))


_OP = Op(
    OpRecord(
        "episodic_memory",
        EpisodicMemory,
        _build,
        reference=reference.episodic_memory,
        stock=stock.episodic_memory,
        exported=partial(stock.episodic_memory, run_episode=exported_episode),
        cases=_cases,
        shapes=_shapes,
        flops=_flops,
    )
)


def episodic_memory(
    facts: Tensor,
    question: Tensor,
    mask: Tensor | None,
    *,
    variant: str,
    passes: int,
    gate_hidden: Linear,
    gate_out: Linear,
    episode: CellWeights,
    update: CellWeights | Linear,
    bilinear: Tensor | None = None,
) -> Sequence[Tensor]:
    """Return the memory after each pass [B,passes,H], and the gates' logits [B,passes,T].

    For "dmn", `update` holds the weights of a GRU cell. For "dmn+", it holds the linear layers of all the passes,
    concatenated along their rows. `nn.EpisodicMemory` gives the formulas.
    """
    # The call has four fields for the update's parameters, of which a linear layer fills two.
    update_fields = update if isinstance(update, CellWeights) else (update.weight, None, update.bias, None)
    return _OP(facts, question, mask, *gate_hidden, *gate_out, bilinear, *episode, *update_fields, passes, variant)
