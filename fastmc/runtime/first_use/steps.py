"""The steps of a trial: do the kernels run, are they right, and are they faster than stock torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmc import backends, private
from fastmc.backends.calls import dtype_of
from fastmc.backends.interface import Launcher, Sizes
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.reference.episodic_memory import PADDING_SCORE
from fastmc.runtime import forms, timing
from fastmc.runtime.comparing import GRADIENT_FACTOR, OUTPUT_FACTOR, share_of_bound
from fastmc.runtime.first_use import inputs
from fastmc.runtime.first_use.describing import Kind, has_dropout, named_tensors
from fastmc.runtime.first_use.store import Outcome
from fastmc.runtime.record import OpRecord, Runner
from fastmc.runtime.routes import runner
from fastmc.runtime.stock_launcher import StockLauncher, autocast_for

_ROUNDS, _ROUND_SECONDS = 5, 0.002
Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # outputs and gradients


class Candidate(NamedTuple):
    """The kernels on trial: those of `backend` for calls of this kind. `call` is the user's."""

    op: OpRecord
    backend: str
    call: Any
    kind: Kind


class _KernelError(Exception):
    """Our kernels failed to compile, load or launch. The message gives the cause."""


class _Watched:
    """A launcher whose results start as NaN, so that unwritten ones show, and whose failures are told from others."""

    def __init__(self, launcher: Launcher, fills: bool) -> None:
        self._launcher, self._fills = launcher, fills
        self.NEEDS_OUTPUTS, self.allocate_saved = launcher.NEEDS_OUTPUTS, launcher.allocate_saved

    def forward(self, call: Any, outputs: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        self._launch(self._launcher.forward, [outputs, saved], call, outputs, saved)

    def backward(self, call: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None], grads: Any) -> None:
        self._launch(self._launcher.backward, grads, call, saved, output_grads, grads)

    def _launch(self, function: Callable[..., None], results: Any, call: Any, *rest: Any) -> None:
        for x in private.tree_leaves(results) if self._fills else ():
            if isinstance(x, Tensor) and x.is_floating_point():
                x.fill_(torch.nan)
        try:
            function(call, *rest)
            if self._fills:
                torch.cuda.synchronize(call[0].device)  # A fault inside a kernel is reported only now.
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _KernelError(cause(error)) from error


def cause(error: BaseException) -> str:
    """An error in one line. Triton's compiler quotes the source first, and gives the reason last."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if 'Compil' in type(error).__name__ else 0][:300]}"


def _on_kernels(candidate: Candidate, call: Any, fills: bool) -> Runner:
    try:
        launcher = backends.launcher(candidate.backend, candidate.op.name)
    except Exception as error:  # This imports the kernels, and with them Triton.
        raise _KernelError(cause(error)) from error
    return runner(candidate.op, call, candidate.backend, True, _Watched(launcher, fills))


def _leaves(op: OpRecord, call: Any) -> list[Tensor]:
    return [x for _, x in named_tensors(op, call) if x.requires_grad]


def _evaluate(op: OpRecord, run: Runner, call: Any) -> Results:
    outputs, leaves, generator = run(call), _leaves(op, call), torch.Generator("cpu").manual_seed(0)
    if not leaves:
        return outputs, []
    used = [y for y in outputs if y.requires_grad]
    # These gradients are exact in every dtype.
    grads = [(torch.randint(-32, 33, y.shape, generator=generator, device="cpu") / 32).to(y) for y in used]
    return outputs, torch.autograd.grad(used, leaves, grads, materialize_grads=True)


def arithmetic(candidate: Candidate) -> torch.dtype:
    """The dtype whose rounding the kernels' products have. TF32 has as many digits as float16."""
    dtype = dtype_of(candidate.call)
    may_use_tf32 = dtype == torch.float32 and candidate.backend == "triton" and private.allows_tf32()
    return torch.float16 if may_use_tf32 else dtype


def _shares(candidate: Candidate, sizes: Sizes, seed: int) -> dict[str, float]:
    """The worst error in each pass over one random call, as a fraction of the error bound."""
    op, kind, dtype = candidate.op, candidate.kind, arithmetic(candidate)
    call = inputs.random_call(op, candidate.call, kind, sizes, dtype, seed)
    tested = _evaluate(op, _on_kernels(candidate, call, fills=True), call)

    def on_reference(dtype: torch.dtype) -> Results:
        cast = in_one_dtype(call._replace(autocast="off") if hasattr(call, "autocast") else call, dtype)
        cast = inputs.with_tensors(op, cast, kind, [x for _, x in named_tensors(op, cast)])
        return _evaluate(op, partial(forms.run_reference, op), cast)

    def worst(factor: float, *results: Sequence[Tensor]) -> float:
        shares = [0.0]
        for got, plain, exact in zip(*results, strict=True):
            # The episodic memory's logits have this value in the padding, which would widen the bound.
            is_filler = (exact == PADDING_SCORE) & (got.to(plain.dtype) == plain)
            got, plain, exact = (x.detach().masked_fill(is_filler, 0) for x in (got, plain, exact))
            shares.append(share_of_bound(got.to(dtype), plain, exact, factor))
        return max(shares)

    plain, exact = on_reference(dtype), on_reference(torch.float64)
    shares = {"forward": worst(OUTPUT_FACTOR, tested[0], plain[0], exact[0])}
    if kind.is_training and has_dropout(
        candidate.call
    ):  # The verdict holds for inference too, which has other kernels.
        with torch.no_grad():
            inferred = _on_kernels(candidate, call, fills=True)(call)
        shares["forward"] = max(shares["forward"], worst(OUTPUT_FACTOR, inferred, plain[0], exact[0]))
    return shares | {"backward": worst(GRADIENT_FACTOR, tested[1], plain[1], exact[1])}


def runs(candidate: Candidate, sizes: Sizes) -> Outcome:
    """Step 1 alone, for kernels that passed in another process. This one may lack what that one had to build them."""
    call = inputs.random_call(candidate.op, candidate.call, candidate.kind, sizes, arithmetic(candidate), seed=0)
    try:
        _evaluate(candidate.op, _on_kernels(candidate, call, fills=True), call)
    except _KernelError as error:
        return Outcome("failed", str(error))
    return Outcome("right", "")


def is_right(candidate: Candidate, sizes: Sizes) -> Outcome:
    """Steps 1 and 2: run the kernels on random inputs, and compare them with the reference in float64."""
    try:
        shares = _shares(candidate, sizes, seed=0)
        if max(shares.values()) > 1:
            # Rounding can tip a maximum or a ReLU the other way, and so change a gradient by more than the bound. That
            # is rare, whereas a fault comes back. So one miss is excused if the next two draws both pass.
            again = [_shares(candidate, sizes, seed) for seed in (1, 2)]
            shares = {name: max(draw[name] for draw in again) for name in shares}
    except _KernelError as error:
        return Outcome("failed", str(error))
    if missed := [name for name, share in shares.items() if share > 1]:
        return Outcome("wrong", f"in {missed[0]}")
    return Outcome("right", f"{max(shares.values()):.2f} of the error bound")


def is_faster(candidate: Candidate, in_graph: bool) -> Outcome:
    """Step 3: time the user's own call, host and device together, on our kernels and on what would replace them."""
    op, call = candidate.op, inputs.alias(candidate.op, candidate.call, candidate.kind)
    leaves, device = _leaves(op, call), call[0].device
    rival = (candidate.backend, True, StockLauncher(op)) if in_graph else ("torch", True)

    def timed(run: Runner) -> None:
        with autocast_for(op, call):
            outputs = [y for y in run(call) if y.requires_grad]
        if leaves:  # Any values will do as the outputs' gradients, and these take no more memory.
            torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs], allow_unused=True)

    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    try:
        runners = {"ours": _on_kernels(candidate, call, fills=False), "stock": runner(op, call, *rival)}
        calls = {name: partial(timed, run) for name, run in runners.items()}
        ours, stock = timing.median_seconds(calls, [device], _ROUNDS, _ROUND_SECONDS).values()
    except _KernelError as error:
        return Outcome("failed", str(error))
    finally:
        if generator.get_offset() != offset:  # Stock torch's dropout has drawn from it.
            generator.set_offset(offset)
    return Outcome("faster" if ours < stock else "slower", f"{1e6 * ours:.0f} us against torch's {1e6 * stock:.0f} us")
