"""Splits a call into its *kind*, which selects the kernels, and the sizes that change from batch to batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc.backends.calls import VarlenAttn
from fastmc.backends.interface import Sizes
from fastmc.runtime.record import OpRecord

# The leading dimensions of each tensor that is not a weight: b is the batch, t the length, s the other length, and a
# dot any fixed size. r and k are the packed rows of the two lengths, and n is b + 1.
_FLOW = {"context": "bt", "score_context": "bt", "context_mask": "bt"}
_FLOW |= {"query": "bs", "score_query": "bs", "query_mask": "bs"}
_DIMENSIONS = {
    "trilinear_similarity": _FLOW,
    "bi_attention": _FLOW,
    "gated_gru": {"input": "bt", "gate": "bt", "mask": "bt", "h0": "b"},
    "recurrent": {"input": "bt", "mask": "bt", "reset": "bt", "h0": ".b", "c0": ".b"},
    "episodic_memory": {"facts": "bt", "question": "b", "mask": "bt"},
    "masked_attention": {"query": "b.t", "key": "b.s", "value": "b.s", "attn_mask": "b.ts"}
    | {"key_mask": "bs", "query_mask": "bt"},
    "varlen_attn": {"query": "r", "key": "k", "value": "k", "cu_seq_q": "n", "cu_seq_k": "n"},
}
_PACKED = {"input": "r", "gate": "r", "batch_sizes": "t"}
_IGNORED_OPTIONS = ("scale", "max_q", "max_k")  # The last two count as sizes.
_SWITCHES = ("dropout_p", "dropout", "packed_batch")  # Only whether they are 0 matters.
_WINDOW_SIDES = ("window_left", "window_right")


class Operand(NamedTuple):
    """What a kind says about one tensor."""

    field: str
    dtype: torch.dtype
    on_host: bool
    shape: tuple[int | str, ...]  # with a letter for each size that changes
    has_gradient: bool


class Kind(NamedTuple):
    op: str
    operands: tuple[Operand, ...]
    options: tuple[tuple[str, Any], ...]
    broadcast: tuple[int, ...]  # the dimensions along which `attn_mask` is expanded

    @property
    def is_training(self) -> bool:
        return any(x.has_gradient for x in self.operands)

    def __str__(self) -> str:
        """A short form for people. Unlike `repr`, it does not tell all kinds apart."""
        first = self.operands[0]
        words = [self.op, f"[{','.join(str(x).upper() for x in first.shape)}]", str(first.dtype).removeprefix("torch.")]
        words += [value for name, value in self.options if name in ("cell", "mode", "variant")]
        words += [x.field for x in self.operands if x.field.endswith(("mask", "reset", "batch_sizes"))]
        words += ["dropout"] * any(x.field == "seed" for x in self.operands)
        return " ".join([*words, "training" if self.is_training else "inference"])


def has_dropout(call: Any) -> bool:
    return bool(getattr(call, "dropout_p", 0) or getattr(call, "dropout", 0))


def bucket(size: int) -> int:
    """Round up to a power of two. Sizes below 1 stay as they are."""
    return 1 << (size - 1).bit_length() if size > 0 else size


def dimensions(op: OpRecord, call: Any) -> dict[str, str]:
    if getattr(call, "packed_batch", 0):
        return _DIMENSIONS[op.name] | _PACKED
    return _DIMENSIONS[op.name] if getattr(call, "batch_first", True) else _DIMENSIONS[op.name] | {"input": "tb"}


def named_tensors(op: OpRecord, call: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors that are present, with their fields' names. Those in a tuple all have the tuple's."""
    for position, x in enumerate(op.tensors(call)):
        if x is not None:
            yield op.fields[min(position, op.single_count)], x


def sizes_of(op: OpRecord, call: Any) -> Sizes:
    if isinstance(call, VarlenAttn):
        return Sizes(len(call.cu_seq_q) - 1, call.max_q, call.max_k)
    if getattr(call, "packed_batch", 0):
        return Sizes(call.packed_batch, len(call.batch_sizes), 0)
    letters = dimensions(op, call)
    found = dict(zip(letters[op.fields[0]], call[0].shape, strict=False))
    found.update(zip(letters.get(op.fields[1], ""), () if call[1] is None else call[1].shape, strict=False))
    return Sizes(found["b"], found["t"], found.get("s", 0))


def kind_of(op: OpRecord, call: Any, all_gradients: bool | None, with_layout: bool) -> Kind:
    """`all_gradients` says whether all the inputs and weights get a gradient, or none. If None, each says so itself."""
    letters, operands = dimensions(op, call), []
    for field, x in named_tensors(op, call):
        shape: list[int | str] = list(x.shape)
        for dim, letter in enumerate(letters.get(field, "")[: len(shape)]):
            if letter != ".":
                shape[dim] = letter
        has_gradient = x.requires_grad
        if all_gradients is not None:
            has_gradient = all_gradients and x.is_floating_point() and field != "attn_mask"
        operands.append(Operand(field, x.dtype, x.is_cpu, tuple(shape), has_gradient))
    values = op.options(call)
    options = [
        (name, bool(value) if name in _SWITCHES else bucket(value) if name in _WINDOW_SIDES else value)
        for name, value in zip(op.fields[-len(values) :], values, strict=True)
        if name not in _IGNORED_OPTIONS
    ]
    mask = getattr(call, "attn_mask", None) if with_layout else None
    broadcast = () if mask is None else tuple(dim for dim, stride in enumerate(mask.stride()) if stride == 0)
    return Kind(op.name, tuple(operands), tuple(options), broadcast)
