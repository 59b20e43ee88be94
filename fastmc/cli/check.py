"""`fastmc check` tests an installation, by comparing each available backend with the reference on small inputs."""

import argparse
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import fastmc
from fastmc import backends, private
from fastmc.runtime.choosing import DeclinedError
from fastmc.runtime.comparing import GRADIENT_FACTOR, OUTPUT_FACTOR, share_of_bound
from fastmc.runtime.record import RECORDS, Case, OpRecord


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="run every case on Triton too, which compiles for minutes")


def _evaluate(
    op: OpRecord, case: Case, backend: str, device: str, rounded_to: torch.dtype, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Return a case's outputs and gradients in `dtype`, after rounding its inputs and weights to `rounded_to`."""

    def convert(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x.to(device)
        return x.to(rounded_to).to(device, dtype, copy=True).requires_grad_(op.has_backward)

    args: Any = private.tree_map_only(Tensor, convert, case.args)
    inputs = [x for x in private.tree_leaves(args) if isinstance(x, Tensor) and x.requires_grad]
    torch.manual_seed(0)  # Every backend gets the same dropout mask and the same output gradients.
    with fastmc.use_backend(backend):
        outputs = private.tree_leaves(case.function(*args))
    grad_outputs = [(torch.randint(-32, 33, y.shape) / 32).to(y) for y in outputs]  # These are exact in every dtype.
    return outputs, list(torch.autograd.grad(outputs, inputs, grad_outputs)) if inputs else []


def _worst_share(op: OpRecord, case: Case, backend: str, device: str, dtype: torch.dtype) -> float:
    """Return the worst error against float64, as a fraction of the bound in docs/ops.md."""
    tested, plain = (_evaluate(op, case, name, device, dtype, dtype) for name in (backend, "reference"))
    exact = _evaluate(op, case, "reference", device, dtype, torch.float64)
    kinds = zip((OUTPUT_FACTOR, GRADIENT_FACTOR), tested, plain, exact, strict=True)
    return max(share_of_bound(x, y, z, factor) for factor, *lists in kinds for x, y, z in zip(*lists, strict=True))


def _selection(
    name: str, cases: dict[str, list[Case]], everything: bool
) -> list[tuple[str, Case, Sequence[torch.dtype]]]:
    """The cases to run on a backend, each with its op and its dtypes.

    Triton compiles kernels for each case and dtype, at seconds apiece, so it gets one of each for an op. The kernels
    that a program really uses have their own trial.
    """
    ops, dtypes = backends.KERNELS[name].OPS, backends.FUSED_DTYPES
    if everything or name != "triton":
        return [(op, case, dtypes) for op in ops for case in cases[op]]
    return [(op, cases[op][0], [dtype]) for op, dtype in zip(ops, cycle(dtypes))]


def run(args: argparse.Namespace) -> int:
    torch.manual_seed(0)
    cases, passed, failed = {name: list(op.cases()) for name, op in RECORDS.items()}, 0, 0
    devices = [torch.empty(0, device=name).device for name in ("cuda", "cpu")[not torch.cuda.is_available() :]]
    print("Worst error in values and gradients, as a share of the allowed error")
    for name, backend in backends.KERNELS.items():
        device = next((device.type for device in devices if not backend.declines(device)), None)
        if device is None:
            print(f"\n{name}: skipped; {backend.describe()}")
            failed += name == "cpu"  # Every installation should have this backend.
            continue
        print(f"\n{f'{name} on {device}':30}" + "".join(f"{str(dtype)[6:]:>10}" for dtype in backends.FUSED_DTYPES))
        for op, case, dtypes in _selection(name, cases, args.all):
            try:
                shares = {dtype: _worst_share(RECORDS[op], case, name, device, dtype) for dtype in dtypes}
            except DeclinedError:  # This backend has no kernel for the case's cell.
                continue
            good = all(share <= 1 for share in shares.values())
            passed, failed = passed + good, failed + (not good)
            figures = "".join(f"{shares[x]:10.2f}" if x in shares else f"{'-':>10}" for x in backends.FUSED_DTYPES)
            print(f"  {f'{op} {case.label}':28}{figures}  {'ok' if good else 'MISMATCH'}", flush=True)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)
