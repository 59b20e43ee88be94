"""A `RecurrentStack` on a backend that takes all its layers in one call, with autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends.calls import RecurrentStack
from fastmc.backends.signature import signature
from fastmc.ops.launching import allocator, contiguous

InLayers = Callable[[RecurrentStack], Sequence[Tensor]]


class WholeStack:
    """How one backend runs the calls of one signature. `in_layers` gives the same results by the layer op."""

    def __init__(self, backend: str, call: RecurrentStack, in_layers: InLayers) -> None:
        self.launcher, self.in_layers = backends.launcher(backend, "recurrent_stack"), in_layers
        directions, self._dtype = 2 if call.bidirectional else 1, call.input.dtype
        self._output = contiguous((*call.input.shape[:-1], directions * call.hidden_size))
        self._state = contiguous((call.layers * directions, call.batch, call.hidden_size))
        self._is_lstm, self._empty = call.cell == "lstm", allocator(call.input.device)

    def infer(self, call: RecurrentStack, saved: Sequence[Tensor] = ()) -> list[Tensor]:
        (sizes, strides), (state_sizes, state_strides), empty, dtype = (
            self._output,
            self._state,
            self._empty,
            self._dtype,
        )
        outputs = [empty(sizes, strides, dtype), empty(state_sizes, state_strides, dtype)]
        if self._is_lstm:
            outputs.append(empty(state_sizes, state_strides, dtype))
        self.launcher.forward(call, outputs, saved)
        return outputs

    def train(self, call: RecurrentStack) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = _apply(self, call, *_differentiable(call))
        return outputs


def _differentiable(call: RecurrentStack) -> tuple[Tensor | None, ...]:
    return call.input, call.h0, call.c0, *call.weights


def _holding(call: RecurrentStack, tensors: Sequence[Any]) -> RecurrentStack:
    """`call` with other tensors in the places that `_differentiable` lists."""
    return call._replace(input=tensors[0], h0=tensors[1], c0=tensors[2], weights=tuple(tensors[3:]))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: WholeStack, call: RecurrentStack, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        saved = stack.launcher.allocate_saved(call)
        outputs = stack.infer(call, saved)
        # The caller may change these, or have made them in inference mode.
        layout = [None if x is None else x.clone() for x in (call.mask, call.reset, call.batch_sizes)]
        ctx.set_materialize_grads(False)
        ctx.stack, ctx.count = stack, len(tensors)
        ctx.options = _holding(call, (None, None, None))._replace(
            mask=layout[0], reset=layout[1], batch_sizes=layout[2]
        )
        ctx.save_for_backward(*tensors, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        everything, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tensors, saved = everything[: ctx.count], everything[ctx.count :]
        if torch.is_grad_enabled() or private.is_intercepted() or signature(everything, output_grads) is None:
            return (
                None,
                None,
                *_differentiate_in_layers(ctx.stack.in_layers, ctx.options, tensors, wanted, output_grads),
            )
        grads = [x.new_empty(*x.shape) if want else None for x, want in zip(tensors, wanted, strict=True)]
        with private.profiled("fastmc::recurrent_backward"):
            ctx.stack.launcher.backward(
                _holding(ctx.options, tensors), saved, output_grads, _holding(ctx.options, grads)
            )
        return None, None, *grads


def _differentiate_in_layers(
    in_layers: InLayers,
    options: RecurrentStack,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    output_grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """For second derivatives, dispatch modes and unusual gradients, all of which the layer op knows."""
    with torch.enable_grad(), private.autocast_off(tensors[0].device):
        aliases = [x.view_as(x) if want else x for x, want in zip(tensors, wanted, strict=True)]
        outputs = in_layers(_holding(options, aliases))
    grads = [torch.zeros_like(y) if grad is None else grad for y, grad in zip(outputs, output_grads, strict=True)]
    inputs = [x for x, want in zip(aliases, wanted, strict=True) if want]
    found = iter(
        torch.autograd.grad(outputs, inputs, grads, create_graph=torch.is_grad_enabled(), materialize_grads=True)
    )
    return [next(found) if want else None for want in wanted]


_apply = private.direct_apply(_Stack)
