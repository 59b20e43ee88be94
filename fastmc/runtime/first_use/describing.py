"""Splits a call into its *kind*, which selects the kernels, and the sizes that change from batch to batch."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import Scan, VarlenAttn
from fastmc.backends.interface import Sizes
from fastmc.backends.signature import coarse_signature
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
    "scan": {"state": "b", "mask": "bt", "reset": "bt"},  # Its operands with three dimensions are "bt" too.
    "masked_attention": {"query": "b.t", "key": "b.s", "value": "b.s", "attn_mask": "b.ts"}
    | {"key_mask": "bs", "query_mask": "bt"},
    "varlen_attn": {"query": "r", "key": "k", "value": "k", "cu_seq_q": "n", "cu_seq_k": "n"},
}
_PACKED = {"input": "r", "gate": "r", "batch_sizes": "t"}
_LENGTH_OPTIONS = ("max_q", "max_k", "steps")
_IGNORED_OPTIONS = ("scale", *_LENGTH_OPTIONS)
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
    return _form(op, call).letters


class _Form(NamedTuple):
    """Where an op's calls have their sizes."""

    letters: dict[str, str]  # by field
    lengths: bytes  # as `coarse_signature` takes them


def _form(op: OpRecord, call: Any) -> _Form:
    return _cached_form(op, bool(getattr(call, "packed_batch", 0)), getattr(call, "batch_first", True))


@functools.cache
def _cached_form(op: OpRecord, is_packed: bool, batch_first: bool) -> _Form:
    letters = _DIMENSIONS[op.name] | (_PACKED if is_packed else {} if batch_first else {"input": "tb"})
    each = ["t" if field in _LENGTH_OPTIONS else letters.get(field, "") for field in op.fields]
    return _Form(letters, bytes(sum(1 << dim for dim, letter in enumerate(x) if letter in "tsrk") for x in each))


def quick_key(op: OpRecord, call: Any, graph_trains: bool | None) -> bytes | None:
    """A key that only calls with the same verdict share. A decoder's every step is a new shape, so it must be quick."""
    settings = torch.is_grad_enabled(), private.is_deterministic(), private.allows_tf32()
    return coarse_signature(call, _form(op, call).lengths, op.name, graph_trains, settings)


def named_tensors(op: OpRecord, call: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors that are present, with their fields' names. Those in a tuple all have the tuple's."""
    for position, x in enumerate(op.tensors(call)):
        if x is not None:
            yield op.fields[min(position, op.single_count)], x


def _is_sequence(op: OpRecord, x: Tensor) -> bool:
    """Whether `x` is one of the inputs that `scan` has among its weights."""
    return op.call_type is Scan and x.dim() == 3


def sizes_of(op: OpRecord, call: Any) -> Sizes:
    """The call's batch size, and the buckets of its lengths."""
    if isinstance(call, Scan):
        return Sizes(call.state.shape[0], bucket(call.steps), 0)
    if isinstance(call, VarlenAttn):
        return Sizes(call.cu_seq_q.shape[0] - 1, bucket(call.max_q), bucket(call.max_k))
    if packed_batch := getattr(call, "packed_batch", 0):
        return Sizes(packed_batch, bucket(call.batch_sizes.shape[0]), 0)
    letters = dimensions(op, call)
    first, second = letters[op.fields[0]], letters.get(op.fields[1], "")
    other_length = call[1].shape[second.index("s")] if "s" in second else 0
    return Sizes(call[0].shape[first.index("b")], bucket(call[0].shape[first.index("t")]), bucket(other_length))


def _broadcast(call: Any) -> tuple[int, ...]:
    mask = getattr(call, "attn_mask", None)
    return () if mask is None else tuple(dim for dim, stride in enumerate(mask.stride()) if stride == 0)


def kind_of(op: OpRecord, call: Any, all_gradients: bool | None, with_layout: bool) -> Kind:
    """`all_gradients` says whether all the inputs and weights get a gradient, or none. If None, each says so itself."""
    letters, operands = dimensions(op, call), []
    for field, x in named_tensors(op, call):
        shape: list[int | str] = list(x.shape)
        for dim, letter in enumerate("bt" if _is_sequence(op, x) else letters.get(field, "")[: len(shape)]):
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
    return Kind(op.name, tuple(operands), tuple(options), _broadcast(call) if with_layout else ())
