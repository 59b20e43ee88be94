"""`fastmc check` tests an installation, by comparing each available backend with the reference on small inputs."""

import argparse
from typing import Any

import torch
from torch import Tensor

import fastmc
from fastmc import backends, private
from fastmc.runtime.comparing import GRADIENT_FACTOR, OUTPUT_FACTOR, share_of_bound
from fastmc.runtime.record import RECORDS, Case, OpRecord


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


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
        for op, case in [(x, y) for x in backend.OPS for y in cases[x]]:
            shares = [_worst_share(RECORDS[op], case, name, device, dtype) for dtype in backends.FUSED_DTYPES]
            good = all(share <= 1 for share in shares)
            passed, failed = passed + good, failed + (not good)
            figures = "".join(f"{share:10.2f}" for share in shares)
            print(f"  {f'{op} {case.label}':28}{figures}  {'ok' if good else 'MISMATCH'}", flush=True)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)
