"""Finds the function that runs a call on its backend. A call takes one of three routes:

- The backends "torch" and "reference" are ordinary PyTorch code, unless the op hides its stock form from a graph.
- If anything is tracing or intercepting torch, the call goes through the registered op `torch.ops.fastmc.<name>`.
- Otherwise the call is *plain*, and goes directly to the backend's launcher. This skips torch's dispatcher, which costs
  as much time as a small kernel.

The last two save the same tensors for backward, because activation checkpointing may run forward once by each.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends import stock
from fastmc.backends.interface import Backend, Launcher
from fastmc.backends.packed import run_padded
from fastmc.runtime import autograd, forms
from fastmc.runtime.launching import Launch
from fastmc.runtime.record import OpRecord, Runner
from fastmc.runtime.registration import REGISTERED
from fastmc.weights import has_frozen, thawed


def runner(op: OpRecord, call: Any, backend: str, plain: bool, launcher: Launcher | None = None) -> Runner:
    """Return a function that runs calls with the same signature as `call` on `backend`.

    `plain` means that their tensors are known to be ordinary ones, and that nothing is intercepting torch. Such a
    call runs on `launcher`, if one is given, instead of the backend's own.
    """
    tensors = op.tensors(call)
    if has_frozen(tensors) and not private.is_intercepted():  # Under a mode, each operator thaws the weight itself.
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
            return partial(autograd.without_backward, partial(_run, op, backend, plain), op)
        if backend != "cpu":
            return lambda call: _run(op, backend, plain, thawed(call))
    if backend == "reference" or (not plain and private.is_transformed(tensors)):
        return partial(forms.run_reference, op)  # `torch.func` can transform only ordinary PyTorch code
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    plain = backend != backends.AUTOMATIC and (plain or autograd.is_plain(tensors))
    in_graph = not plain and (torch.compiler.is_compiling() or private.is_making_a_graph())
    is_stock = backend == "torch" and not (in_graph and op.hides_stock(call))
    if is_stock or not (op.has_backward or (plain and not training)):
        wraps = training and not in_graph and op.needs_second_order(call)
        return partial(autograd.train_stock if wraps else _run_stock, op)
    kernels, run_simpler = _kernels_of(op, backend), partial(_run, op, backend, plain, launcher=launcher)
    if getattr(call, "packed_batch", 0) and backend != "torch" and (in_graph or not kernels.READS_PACKED_ROWS):
        return partial(run_padded, run_simpler)
    if divided := op.divide(call, kernels):
        return partial(divided, run_simpler)
    if not plain:
        return partial(REGISTERED[op.name].run, backend=backend, training=training)
    launch = Launch(op, backend, call, launcher, plain=True)
    return partial(autograd.train_kernel, launch) if training else launch.infer


def _kernels_of(op: OpRecord, backend: str) -> Backend:
    if backend == "torch":
        return cast(Backend, stock)  # Only its `TAKES_STACKS` is read.
    return backends.KERNELS[backends.gpu_backend(op.name) if backend == backends.AUTOMATIC else backend]


def _run(op: OpRecord, backend: str, plain: bool, call: Any, launcher: Launcher | None = None) -> Sequence[Tensor]:
    return runner(op, call, backend, plain, launcher)(call)


def _run_stock(op: OpRecord, call: Any) -> Sequence[Tensor]:
    return forms.run_stock(op, forms.safe_to_save(op, call))
