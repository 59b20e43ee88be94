"""`fastmc check`."""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastmc
from fastmc import backends
from fastmc.ops.dropout import dropout

# The first argument says where and in what dtype to run. The result lists the outputs and the inputs.
Case = Callable[[Callable[[Any], Any]], tuple[Any, list[Tensor]]]
_ULPS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _keeps(length: int) -> Tensor:
    """Four samples: whole, with gaps, padded at the end, and empty."""
    return (
        torch.stack([torch.ones(length), torch.rand(length), torch.arange(length) < length // 2, torch.zeros(length)])
        > 0.3
    )


def _call(function: Callable[..., Any], *args: Any, **options: Any) -> Case:
    def case(place: Callable[[Any], Any]) -> tuple[Any, list[Tensor]]:
        own = place(function)
        placed = [place(x) for x in args]
        inputs = [x for x in placed if isinstance(x, Tensor) and x.requires_grad]
        parameters = own.parameters() if isinstance(own, torch.nn.Module) else []
        return own(*placed, **{name: place(x) for name, x in options.items()}), [*inputs, *parameters]

    return case


def _cases() -> Iterator[tuple[str, str, Case]]:
    """The op, a label and the call."""
    flow = torch.randn(4, 45, 40), torch.randn(4, 11, 40), torch.randn(120) / 8
    yield "trilinear_similarity", "", _call(fastmc.trilinear_similarity, *flow, torch.randn(1))
    for mode in ("max", "coattention"):
        yield (
            "bi_attention",
            mode,
            _call(fastmc.bi_attention, *flow, _keeps(45), _keeps(11), mode=mode, need_weights=True),
        )
    steps = torch.randn(4, 9, 36)
    for mode in ("dmn", "agru", "augru"):
        layer = fastmc.nn.GatedGRU(36, 36, mode=mode)
        yield "gated_gru", mode, _call(layer, steps, torch.rand(4, 9), mask=_keeps(9), return_states=True)
    for variant in ("dmn", "dmn+"):
        memory = fastmc.nn.EpisodicMemory(36, 2, variant)
        memory.register_forward_hook(lambda module, args, outputs: outputs[0])  # the padding's -1e4 would hide errors
        yield "episodic_memory", variant, _call(memory, steps, torch.randn(4, 36), _keeps(9))
    for kind in (fastmc.nn.GRU, fastmc.nn.LSTM):
        yield (
            "recurrent",
            kind.__name__,
            _call(kind(36, 20, batch_first=True, bidirectional=True), steps, mask=_keeps(9)),
        )
    key, value = torch.randn(2, 4, 2, 70, 32)
    attend = partial(_call, fastmc.masked_attention, key_mask=_keeps(70), is_causal=True)
    yield "masked_attention", "dropout", attend(torch.randn(4, 2, 70, 32), key, value, torch.randn(70, 70), 0.1)
    yield "masked_attention", "decode", attend(torch.randn(4, 2, 1, 32), key, value, align="bottom_right")
    yield "masked_attention", "window", attend(torch.randn(4, 2, 70, 32), key, value, window_size=(20, 0))
    rows, offsets = torch.randn(3, 90, 2, 32), torch.tensor([0, 70, 70, 71, 90], dtype=torch.int32)
    yield "varlen_attn", "", _call(fastmc.varlen_attn, *rows, offsets, offsets, 70, 70, window_size=(-1, 0))
    yield "dropout", "", _call(lambda x, y: dropout(x, 0.1, residual=y, relu=True), *torch.randn(2, 45, 40))


def _flatten(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for part in result for x in _flatten(part)]


def _evaluate(case: Case, backend: str, device: str, rounded_to: torch.dtype, dtype: torch.dtype) -> list[list[Tensor]]:
    """The outputs and the gradients."""

    def place(x: Any) -> Any:
        if isinstance(x, torch.nn.Module):
            return copy.deepcopy(x).to(rounded_to).to(device, dtype)
        if isinstance(x, Tensor):
            return (
                x.to(rounded_to).to(device, dtype, copy=True).requires_grad_()
                if x.is_floating_point()
                else x.to(device)
            )
        return x

    torch.manual_seed(0)
    with fastmc.use_backend(backend):
        result, inputs = case(place)
    outputs = _flatten(result)
    upstream = [(torch.randint(-32, 33, y.shape) / 32).to(y) for y in outputs]
    return [[y.detach() for y in outputs], list(torch.autograd.grad(outputs, inputs, upstream))]


def _share_of_bound(case: Case, backend: str, device: str, dtype: torch.dtype) -> float:
    """The worst error against float64, as a share of the bound that docs/ops.md states. NaN stays NaN."""
    got, plain = (_evaluate(case, name, device, dtype, dtype) for name in (backend, "reference"))
    exact = _evaluate(case, "reference", device, dtype, torch.float64)
    shares = []
    for factor, *results in zip((2, 3), got, plain, exact, strict=True):
        for ours, theirs, truth in zip(*results, strict=True):
            rounding = _ULPS * torch.finfo(dtype).eps * truth.abs().max().clamp(min=1)
            shares.append((ours - truth).abs().max() / (factor * (theirs - truth).abs().max() + rounding))
    return float(torch.stack(shares).max())


def run(args: argparse.Namespace) -> int:
    torch.manual_seed(0)
    cases, passed, failed = list(_cases()), 0, 0
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    print("Worst error in values and gradients, as a share of the allowed error")
    for name, ops in backends.OPS.items():
        backend = backends.backend(name)
        device = next(
            (device for device in devices if backend.refusal(torch.empty(0, device=device).device) is None), None
        )
        if device is None:
            print(f"\n{name}: skipped; {backend.describe()}")
            failed += name == "cpu"  # every installation has this one
            continue
        print(f"\n{f'{name} on {device}':30}" + "".join(f"{str(dtype)[6:]:>10}" for dtype in backends.FUSED_DTYPES))
        for op, label, case in cases:
            if op in ops:
                shares = [_share_of_bound(case, name, device, dtype) for dtype in backends.FUSED_DTYPES]
                good = all(share <= 1 for share in shares)
                passed, failed = passed + good, failed + (not good)
                figures = "".join(f"{share:10.2f}" for share in shares)
                print(f"  {f'{op} {label}':28}{figures}  {'ok' if good else 'MISMATCH'}", flush=True)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)
