"""The calls that a trial runs: a small random one for the comparison, and an alias of the user's for the timing."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastmc.backends.calls import Scan, VarlenAttn
from fastmc.backends.interface import Sizes
from fastmc.runtime.first_use.describing import Kind, Operand, dimensions, named_tensors
from fastmc.runtime.record import OpRecord

_DROPOUT = 0.1


def with_tensors(op: OpRecord, call: Any, kind: Kind, tensors: Iterable[Tensor]) -> Any:
    """Return `call` with `tensors` in place of its own, as new leaves that need the gradients that `kind` lists."""
    leaves = (x.detach().requires_grad_(like.has_gradient) for x, like in zip(tensors, kind.operands, strict=True))
    call = op.call_of([None if x is None else next(leaves) for x in op.tensors(call)], op.options(call))
    # cuDNN has a backward pass only in training mode.
    return call._replace(is_training=True) if kind.is_training and hasattr(call, "is_training") else call


def alias(op: OpRecord, call: Any, kind: Kind) -> Any:
    """The user's call, cut off from the user's autograd graph. Only tensors that autograd cannot save are copied."""
    tensors = [x.clone() if kind.is_training and x.is_inference() else x for _, x in named_tensors(op, call)]
    return _without_layer_dropout(with_tensors(op, call, kind, tensors))


def _without_layer_dropout(call: Any) -> Any:
    """Dropout between recurrent layers is torch's own on every backend, and cuDNN's has a state that must not move."""
    return call._replace(dropout=0.0) if hasattr(call, "dropout") else call


def _lengths(batch: int, longest: int, generator: torch.Generator) -> Tensor:
    """The first sample is full, and the last is empty."""
    lengths = torch.randint(1, longest + 1, (batch,), generator=generator, device="cpu")
    lengths[-1], lengths[0] = 0, longest
    return lengths


def random_call(op: OpRecord, call: Any, kind: Kind, sizes: Sizes, rounded_to: torch.dtype, seed: int) -> Any:
    """A call of the same kind as `call` at other sizes, whose values are random and exact in the dtype `rounded_to`."""
    generator = torch.Generator("cpu").manual_seed(seed)
    longest = {"t": sizes.length, "s": max(sizes.other_length, 1)}
    lengths = {letter: _lengths(sizes.batch, length, generator) for letter, length in longest.items()}
    if is_packed := bool(getattr(call, "packed_batch", 0)):
        lengths["t"] = lengths["t"].clamp(min=1)
    extents = {**longest, "b": sizes.batch, "n": sizes.batch + 1}
    extents |= {"r": int(lengths["t"].sum()), "k": int(lengths["s"].sum())}
    letters = dimensions(op, call)

    def shape_of(like: Operand) -> list[int]:
        return [extents[size] if isinstance(size, str) else size for size in like.shape]

    def draw(like: Operand) -> Tensor:
        shape, own_letters = shape_of(like), letters.get(like.field, "")
        own_lengths = lengths["s" if "s" in own_letters or like.field == "cu_seq_k" else "t"]
        if like.field == "seed":
            return torch.randint(2**31, shape, generator=generator, device="cpu")
        if like.field == "batch_sizes":
            return (torch.arange(sizes.length, device="cpu")[:, None] < own_lengths).sum(1)
        if like.field.startswith("cu_seq"):
            return torch.cat([own_lengths.new_zeros(1), own_lengths.cumsum(0)])
        if like.dtype == torch.int64:
            return own_lengths
        if like.field == "attn_mask":
            shape = [1 if dim in kind.broadcast else size for dim, size in enumerate(shape)]
        uniform = torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)
        if like.dtype == torch.bool:
            if like.field in ("reset", "attn_mask"):
                return uniform < (0.2 if like.field == "reset" else 0.8)
            return (uniform < 0.9) & (torch.arange(shape[1], device="cpu") < own_lengths[:, None])
        if like.field == "gate":
            return uniform.to(rounded_to)
        if isinstance(call, Scan) and (own_letters or len(shape) != 2):
            return (0.25 + 0.75 * uniform).to(rounded_to)  # A cell may divide by these, or take their roots.
        values = uniform.normal_(generator=generator)
        return (values if own_letters else values / (3 * shape[-1]) ** 0.5).to(rounded_to)  # Weights are small.

    def placed(like: Operand) -> Tensor:
        return draw(like).to("cpu" if like.on_host else call[0].device, like.dtype).expand(shape_of(like))

    drawn = _without_layer_dropout(with_tensors(op, call, kind, map(placed, kind.operands)))
    if is_packed:
        return drawn._replace(packed_batch=sizes.batch)
    if isinstance(drawn, Scan):
        return drawn._replace(steps=sizes.length)
    if isinstance(drawn, VarlenAttn):
        drawn = drawn._replace(max_q=sizes.length, max_k=sizes.other_length)
    if hasattr(drawn, "scale"):  # A kind leaves these two numbers out, so no verdict may depend on them.
        drawn = drawn._replace(scale=drawn.query.shape[-1] ** -0.5, dropout_p=_DROPOUT if drawn.dropout_p else 0.0)
    return drawn
