"""The op inside `nn.EpisodicMemory`: all the passes over the facts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastmc.backends.calls import EpisodicMemory, MemoryVariant
from fastmc.ops.arguments import Arguments
from fastmc.ops.fused import FusedOp
from fastmc.ops.recurrent import Weights


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor


def _shapes(call: EpisodicMemory) -> list[tuple[int, ...]]:
    batch, length, size = call.facts.shape
    return [(batch, call.passes, size), (batch, call.passes, length)]


def _flops(call: EpisodicMemory) -> int:
    """As the layers are written: each fact meets the gate and the episode's GRU in every pass."""
    batch, length, size = call.facts.shape
    on_facts = call.gate_weight, call.out_weight, call.bilinear, call.weight_ih, call.weight_hh
    update = (6 if call.variant == "dmn" else 3) * size * size
    return 2 * batch * call.passes * (length * sum(x.numel() for x in on_facts if x is not None) + update)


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
    (batch, length, _), size, original = facts.shape, weight_hh.shape[-1], variant == "dmn"
    check.shaped("facts", facts, (batch, length, size), "the module's hidden_size")
    rows, update = (3 * size, (3 * size, size)) if original else (2 * size, (passes * size, 3 * size))

    def weight(name: str, x: Tensor | None, *shape: int) -> Tensor:
        return check.required(name, x, shape, "the shape that the module was built with")  # type: ignore[arg-type]

    call = EpisodicMemory(
        facts=facts,
        question=check.required("question", question, (batch, size), "one question for each story"),
        mask=check.padding("mask", mask, batch, length),
        gate_weight=weight("gate_weight", gate_weight, size, 7 * size + 2 if original else 4 * size),
        gate_bias=weight("gate_bias", gate_bias, size),
        out_weight=weight("out_weight", out_weight, 1, size),
        out_bias=weight("out_bias", out_bias, 1),
        bilinear=weight("bilinear", bilinear, size, size) if original else None,
        weight_ih=weight("weight_ih", weight_ih, rows, size),
        weight_hh=weight("weight_hh", weight_hh, rows, size),
        bias_ih=weight("bias_ih", bias_ih, rows),
        bias_hh=weight("bias_hh", bias_hh, rows),
        update_weight_ih=weight("update_weight_ih", update_weight_ih, *update),
        update_weight_hh=weight("update_weight_hh", update_weight_hh, *update) if original else None,
        update_bias_ih=weight("update_bias_ih", update_bias_ih, update[0]),
        update_bias_hh=weight("update_bias_hh", update_bias_hh, update[0]) if original else None,
        passes=passes,
        variant=variant,
    )
    return call, check


_OP = FusedOp("episodic_memory", EpisodicMemory, _build, shapes=_shapes, flops=_flops)


def episodic_memory(
    facts: Tensor,
    question: Tensor,
    mask: Tensor | None,
    *,
    variant: str,
    passes: int,
    gate_hidden: Linear,
    gate_out: Linear,
    episode: Weights,
    update: Weights | Linear,
    bilinear: Tensor | None = None,
) -> Sequence[Tensor]:
    """The memory after each pass [B,P,H], and the gates' logits [B,P,T].

    `update` is a GRU cell for "dmn", and for "dmn+" the ReLU layers of all the passes, concatenated.
    """
    cell = update if isinstance(update, Weights) else (update.weight, None, update.bias, None)
    return _OP(facts, question, mask, *gate_hidden, *gate_out, bilinear, *episode, *cell, passes, variant)
