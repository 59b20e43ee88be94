"""The launcher of `scan`: the generated time loop, with the linear layers around it that the built-in cells use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc._kernels.scan_steps import ScanArgs
from fastmc._kernels.scan_traced import Meta, Tensors
from fastmc.backends.calls import Scan
from fastmc.backends.triton import linear
from fastmc.backends.triton.generated.kernels import Loop, Source, Target, loop_for
from fastmc.backends.triton.generated.loading import kernel_of
from fastmc.backends.triton.launch import ALL_REGISTERS, Config, arithmetic, dense, empty_float32, launch
from fastmc.backends.triton.sequences import addressable, optional_sequences, sequences
from fastmc.backends.triton.sums import Reduction, add_up, transposed

NEEDS_OUTPUTS = False


def _loop(call: Scan) -> Loop:
    return loop_for(call.program, len(call.operands))


def _rows(call: Scan, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return call.state.new_empty((call.state.shape[0], call.steps, width), dtype=dtype)


def _product_dtype(left: Tensor, weight: Tensor) -> torch.dtype:
    """A product outside the loop is in half precision only if both of its operands are."""
    return weight.dtype if left.dtype == weight.dtype else torch.float32


def allocate_saved(call: Scan) -> list[Tensor]:
    """Allocate the records, and then the result of each projection."""
    loop = _loop(call)
    return [_rows(call, loop.record_width), *(_rows(call, x.width) for x in loop.projections)]


def _operands(call: Scan) -> list[Any]:
    """The call's operands, in layouts that the kernels take."""
    arithmetic(call.state.dtype)  # This refuses a dtype that would come out wrong.
    for x in call.operands:
        arithmetic(x.dtype)
        if x.dim() == 2:
            linear.check_addressable(*x.shape)
    return [addressable(x) if x.dim() == 3 else dense(x) for x in call.operands]


def _launch(
    call: Scan,
    source: Source,
    operands: Sequence[Tensor],
    records: Tensor | None,
    ends: tuple[Tensor | None, Tensor | None],
    outputs: Tensor | None,
    targets: Sequence[Tensor] = (),
) -> None:
    loop, batch = _loop(call), len(call.state)
    reset = None if call.reset is None else sequences(addressable(call.reset.unsqueeze(2)))
    scan = ScanArgs(None, None, dense(call.mask), optional_sequences(records), None, reset)  # type: ignore[arg-type]
    used = {*loop.weights, *loop.vectors, *loop.inputs}
    pointers = [None if i not in used else sequences(x) if x.dim() == 3 else x for i, x in enumerate(operands)]
    first, last = (None if x is None else sequences(x.unsqueeze(1)) for x in ends)
    io = Tensors(
        operands=tuple(pointers) or None,
        first=first,
        last=last,
        outputs=optional_sequences(outputs),
        targets=tuple(map(sequences, targets)) or None,
        scratch=sequences(empty_float32(call.state, batch, 1, source.scratch_width)) if source.scratch_width else None,
    )
    config = Config(Meta(rows=1, columns=32), loop.warps, stages=1, registers=ALL_REGISTERS)
    launch(kernel_of(source), batch, call.state.device, config, scan, io, int(call.reverse), call.steps)


def forward(call: Scan, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    loop, operands = _loop(call), _operands(call)
    projected = saved[1:] or [_rows(call, x.width) for x in loop.projections]
    dtypes = [_product_dtype(operands[x.input], operands[x.weight]) for x in loop.projections]

    # The loop, and products without tensor cores, read a weight with its outputs adjacent. One launch copies them all.
    turned = {*loop.weights}
    turned |= {x.weight for x, dtype in zip(loop.projections, dtypes, strict=True) if arithmetic(dtype) == "ieee"}
    for dtype in dict.fromkeys(operands[index].dtype for index in sorted(turned)):
        indices = [index for index in sorted(turned) if operands[index].dtype == dtype]
        for index, copy in zip(indices, transposed([operands[index] for index in indices], dtype), strict=True):
            operands[index] = copy.T

    for x, dtype, result in zip(loop.projections, dtypes, projected, strict=True):
        linear.project(operands[x.input].to(dtype), [operands[x.weight]], [None], dense(call.mask), result.unsqueeze(0))
    ends = addressable(call.state), outputs[1]
    _launch(call, loop.forward, [*operands, *projected], saved[0] if saved else None, ends, outputs[0])


def _allocate_target(call: Scan, target: Target, grads: Scan) -> Tensor:
    projections, width = _loop(call).projections, target.value.width
    if target.kind == "vector":  # Each sample has its own sum.
        return empty_float32(call.state, len(call.state), 1, width)
    if target.kind != "input":
        return _rows(call, width, _product_dtype(call.state, call.operands[target.operand]))
    if target.operand >= len(call.operands):
        x = projections[target.operand - len(call.operands)]
        return _rows(call, width, _product_dtype(call.operands[x.input], call.operands[x.weight]))
    is_partial = any(x.input == target.operand for x in projections)
    return _rows(call, width) if is_partial else grads.operands[target.operand]


def backward(call: Scan, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Scan) -> None:
    loop, operands, mask = _loop(call), _operands(call), dense(call.mask)
    wanted = [x is not None for x in grads.operands]
    targets = loop.targets(wanted + [wanted[x.input] or wanted[x.weight] for x in loop.projections])
    tensors = [_allocate_target(call, x, grads) for x in targets]
    outputs_grad, last_grad = (None if x is None else addressable(x) for x in output_grads)
    ends = last_grad, grads.state
    _launch(call, loop.backward(targets), [*operands, *saved[1:]], saved[0], ends, outputs_grad, tensors)

    parts: dict[int, list[Tensor]] = {}  # the partial sums of each vector's gradient and each weight's
    input_grads: dict[int, Tensor] = {}

    def add_weight_gradient(index: int, result_grad: Tensor, left: Tensor) -> None:
        partial = linear.weight_gradient(result_grad.unsqueeze(0), left, mask, bias=False)
        parts.setdefault(index, []).append(partial[:, 0])

    for position, (target, tensor) in enumerate(zip(targets, tensors, strict=True)):
        if target.kind == "vector":
            parts[target.operand] = [tensor[:, 0]]
        elif target.kind == "input":
            input_grads[target.operand] = tensor
        elif target.kind == "result_grad":
            add_weight_gradient(target.operand, tensor, tensors[position - 1])
    for position, x in enumerate(loop.projections):
        if wanted[x.weight]:
            result_grad = input_grads[len(operands) + position]
            add_weight_gradient(x.weight, result_grad, operands[x.input].to(result_grad.dtype))
        if wanted[x.input]:  # Each projection of an input adds to the gradient so far.
            grad, is_last = grads.operands[x.input], all(y.input != x.input for y in loop.projections[position + 1 :])
            total, result_grad = grad if is_last else torch.empty_like(grad), input_grads[len(operands) + position]
            linear.input_gradient(result_grad.unsqueeze(0), [operands[x.weight]], mask, total, input_grads.get(x.input))
            input_grads[x.input] = total
    add_up([Reduction(grads.operands[i], x[0] if len(x) == 1 else torch.cat(x)) for i, x in parts.items()])
