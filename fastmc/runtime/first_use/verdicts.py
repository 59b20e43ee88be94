"""Decides whether our GPU kernels serve a call: from memory, from the store, or by a trial."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch

from fastmc import backends, private
from fastmc.backends.interface import Sizes
from fastmc.runtime.first_use import steps
from fastmc.runtime.first_use.describing import bucket, has_dropout, kind_of, sizes_of
from fastmc.runtime.first_use.steps import Candidate
from fastmc.runtime.first_use.store import Outcome, Store
from fastmc.runtime.record import OpRecord

_MOST_DEATHS = 2


class Verdict(NamedTuple):
    is_ours: bool  # If not, the call goes to "torch".
    reason: str
    is_fault: bool = False  # If so, the user is warned.


# These are never trimmed: a checkpointed forward pass must find the same verdict when it runs again.
_verdicts: dict[tuple[Any, ...], Verdict] = {}
_checked: dict[tuple[Any, ...], Outcome] = {}  # the outcomes of steps 1 and 2, which many buckets share
_one_at_a_time = threading.Lock()


def verdict(op: OpRecord, backend: str, call: Any, graph_trains: bool | None = None) -> Verdict:
    """The verdict on the kernels of `backend` for calls like `call`. If there is none yet, this runs their trial.

    `graph_trains` is given only inside a registered op, where it says whether a backward pass will follow. That pass
    asks again and must get the same answer, so there the verdict depends on no stride and no setting.
    """
    sizes = sizes_of(op, call)
    if not sizes.batch or not sizes.length:
        return Verdict(False, "the call is empty")
    trial_sizes = backends.ON_GPU[backend].trial_sizes(call, sizes)
    # The last tells packed batches of one shape apart by their rows.
    buckets = bucket(sizes.batch), sizes.length, sizes.other_length, bucket(call[0].shape[0])
    settings = torch.are_deterministic_algorithms_enabled(), private.allows_tf32()
    place = call[0].get_device(), trial_sizes, buckets, settings if graph_trains is None else "graph"
    in_graph = graph_trains is not None
    # With dropout, one backend serves both gradient modes, since checkpointing may run forward once in each.
    all_gradients = has_dropout(call) or (graph_trains if in_graph else None if torch.is_grad_enabled() else False)
    kind = kind_of(op, call, all_gradients, with_layout=not in_graph)
    with _one_at_a_time, torch.cuda.device(call[0].device):
        if (kind, place) not in _verdicts:
            trial = _Trial(Candidate(op, backend, call, kind), torch.cuda.is_current_stream_capturing())
            is_timed = not torch.are_deterministic_algorithms_enabled()
            _verdicts[kind, place] = trial.decide(trial_sizes, buckets if is_timed else None, in_graph)
        return _verdicts[kind, place]


def forget() -> None:
    """Forget this process's verdicts, but not the stored ones. This is for tests."""
    _verdicts.clear()
    _checked.clear()


class _Undecided(Exception):
    """A step reached no outcome, through no fault of the kernels. Nothing is stored, so a later process tries again."""


class _Trial:
    def __init__(self, candidate: Candidate, is_capturing: bool) -> None:
        self._candidate, self._is_capturing, self._device = candidate, is_capturing, candidate.call[0].device
        self._store = Store(candidate.backend, self._device)
        self._kernels = repr((candidate.kind, steps.arithmetic(candidate)))

    def decide(self, trial_sizes: tuple[Sizes, ...], buckets: tuple[int, ...] | None, in_graph: bool) -> Verdict:
        """Without `buckets` nothing is timed, and kernels that are right serve the call."""
        try:
            for sizes in trial_sizes:
                if (outcome := self._check(sizes)).result != "right":
                    return self._fault(outcome)
        except _Undecided as obstacle:
            return Verdict(False, f"its kernels could not be tried: {obstacle}")
        if buckets is None:
            return Verdict(True, "deterministic algorithms are on, and its kernels passed their trial")
        subject = f"up to {Sizes(*buckets[:3])}{', in a graph' * in_graph}"
        key = f"{self._kernels} {trial_sizes} {buckets} {in_graph}"
        try:
            outcome = self._store.read(key) or self._try(key, subject, partial(steps.is_faster, in_graph=in_graph))
        except _Undecided as obstacle:
            if self._is_capturing:
                return Verdict(False, f"its kernels could not be timed: {obstacle}")
            # They are right, and stock torch may be what could not run: it needs more memory.
            return Verdict(True, f"its kernels passed their trial, but could not be timed: {obstacle}")
        if outcome.result not in ("faster", "slower"):
            return self._fault(outcome)
        return Verdict(
            outcome.result == "faster", f"its kernels were {outcome.result} in their trial: {outcome.detail}"
        )

    def _fault(self, outcome: Outcome) -> Verdict:
        what = f"gave wrong results {outcome.detail}" if outcome.result == "wrong" else f"failed ({outcome.detail})"
        reason = f"the {self._candidate.backend!r} kernels {what} in their trial on this GPU"
        return Verdict(False, f"{reason}. To try them again, delete {self._store.folder}", is_fault=True)

    def _check(self, sizes: Sizes) -> Outcome:
        key = f"{self._kernels} {sizes}"
        if (self._device, key) not in _checked:
            outcome = self._store.read(key)
            if outcome is None:
                outcome = self._try(key, f"at {sizes}", partial(steps.is_right, sizes=sizes))
            elif outcome.result == "right" and not self._is_capturing:
                outcome = self._run(partial(steps.runs, sizes=sizes))
            _checked[self._device, key] = outcome
        return _checked[self._device, key]

    def _try(self, key: str, subject: str, step: Callable[[Candidate], Outcome]) -> Outcome:
        """Run a step, and store its outcome."""
        if self._is_capturing:
            raise _Undecided("a CUDA graph is being captured")
        with self._store.attempt(key) as deaths:
            died = Outcome("failed", f"{deaths} processes died while trying them")
            outcome = died if deaths >= _MOST_DEATHS else self._run(step)
            self._store.write(key, f"{self._candidate.kind}, {subject}", outcome)
        return outcome

    def _run(self, step: Callable[[Candidate], Outcome]) -> Outcome:
        """Run a step in a thread of its own.

        Torch keeps its modes for each thread, so the step meets none of the user's: no gradient mode, autocast, default
        device, dispatch mode or saved-tensor hook. Nor do they see it.
        """
        stream, future = torch.cuda.current_stream(self._device), Future[Outcome]()
        torch.cuda.synchronize(self._device)  # A fault in the user's earlier work must not count against our kernels.

        def work() -> None:
            try:
                # The caller may be autograd's own thread for this device, which cannot serve a backward pass now.
                with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
                    future.set_result(step(self._candidate))
            except BaseException as error:
                future.set_exception(_Undecided(steps.cause(error)))

        (thread := threading.Thread(target=work, name="fastmc trial")).start()
        thread.join()
        return future.result()
