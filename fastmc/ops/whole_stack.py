"""Runs all the layers of a GRU or LSTM in one native call, and connects that call to autograd.

This saves the Python cost of one op for each layer. It serves only plain calls: see `recurrent_stack.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends.calls import RecurrentStack
from fastmc.backends.signature import signature
from fastmc.runtime.launching import allocator, contiguous, transposed

LayerByLayer = Callable[[RecurrentStack], Sequence[Tensor]]


class WholeStack:
    """Runs the `RecurrentStack` calls of one signature on a backend that has a launcher for whole stacks.

    `layer_by_layer` computes the same results with the `recurrent` op, for the backward passes that the launcher cannot
    run.
    """

    def __init__(self, backend: str, call: RecurrentStack, layer_by_layer: LayerByLayer) -> None:
        self.launcher, self.layer_by_layer = backends.launcher(backend, "recurrent_stack"), layer_by_layer
        directions, self._dtype = 2 if call.bidirectional else 1, call.input.dtype
        shape = (*call.input.shape[:-1], directions * call.hidden_size)
        is_transposed = call.batch_first and call.time_major and not call.packed
        self._output_layout = transposed(shape) if is_transposed else contiguous(shape)
        self._state_layout = contiguous((call.layers * directions, call.batch, call.hidden_size))
        self._is_lstm, self._empty = call.cell == "lstm", allocator(call.input.device)

    def infer(self, call: RecurrentStack, saved: Sequence[Tensor] = ()) -> list[Tensor]:
        """Run forward and return the outputs. In training, the launcher also fills `saved`."""
        sizes, strides = self._output_layout
        state_sizes, state_strides = self._state_layout
        empty, dtype = self._empty, self._dtype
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


def _with_tensors(call: RecurrentStack, tensors: Sequence[Any]) -> RecurrentStack:
    """Return `call` with its differentiable tensors replaced by `tensors`, in the order of `_differentiable`."""
    return call._replace(input=tensors[0], h0=tensors[1], c0=tensors[2], weights=tuple(tensors[3:]))


class _Stack(torch.autograd.Function):
    """The autograd function. Its inputs are the stack, the call, and then the call's differentiable tensors."""

    @staticmethod
    def forward(ctx: Any, stack: WholeStack, call: RecurrentStack, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        saved = stack.launcher.allocate_saved(call)
        outputs = stack.infer(call, saved)
        # Backward gets copies of these, because the caller may change them or may have made them in inference mode.
        mask, reset, batch_sizes = [None if x is None else x.clone() for x in (call.mask, call.reset, call.batch_sizes)]
        ctx.set_materialize_grads(False)
        ctx.stack, ctx.count = stack, len(tensors)
        ctx.options = _with_tensors(call, (None, None, None))._replace(mask=mask, reset=reset, batch_sizes=batch_sizes)
        ctx.save_for_backward(*tensors, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> Any:
        all_saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tensors, saved = all_saved[: ctx.count], all_saved[ctx.count :]
        if torch.is_grad_enabled() or private.is_intercepted() or signature(all_saved, output_grads) is None:
            grads = _differentiate_layer_by_layer(ctx.stack.layer_by_layer, ctx.options, tensors, wanted, output_grads)
            return None, None, *grads
        grads = [x.new_empty(*x.shape) if want else None for x, want in zip(tensors, wanted, strict=True)]
        with private.profiled("fastmc::recurrent_backward"):
            ctx.stack.launcher.backward(
                _with_tensors(ctx.options, tensors), saved, output_grads, _with_tensors(ctx.options, grads)
            )
        return None, None, *grads


def _differentiate_layer_by_layer(
    layer_by_layer: LayerByLayer,
    options: RecurrentStack,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    output_grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Compute the gradients by running the stack again, one layer at a time.

    The `recurrent` op handles what the whole-stack launcher does not: second derivatives, dispatch modes, and gradients
    that are batched or have no memory of their own.
    """
    with torch.enable_grad(), private.autocast_off(tensors[0].device):
        aliases = [x.view_as(x) if want else x for x, want in zip(tensors, wanted, strict=True)]
        outputs = layer_by_layer(_with_tensors(options, aliases))
    grads = [torch.zeros_like(y) if grad is None else grad for y, grad in zip(outputs, output_grads, strict=True)]
    inputs = [x for x, want in zip(aliases, wanted, strict=True) if want]
    input_grads = iter(
        torch.autograd.grad(outputs, inputs, grads, create_graph=torch.is_grad_enabled(), materialize_grads=True)
    )
    return [next(input_grads) if want else None for want in wanted]


_apply = private.direct_apply(_Stack)
