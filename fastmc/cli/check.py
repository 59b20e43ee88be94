"""`fastmc check` tests an installation, by comparing each available backend with the reference on small inputs."""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastmc
from fastmc import backends
from fastmc.ops.dropout import dropout

# The allowed error is a multiple of the reference's own error in the same dtype, plus a few units in the last place.
_OUTPUT_FACTOR, _GRADIENT_FACTOR, _ULPS = 2, 3, 4


class _Case:
    """One call to check, with float32 arguments on the CPU. `function` may be a module."""

    def __init__(self, op: str, label: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> None:
        self.op, self.label, self.function, self.args, self.options = op, label, function, args, options


class _Result(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def _mask(length: int) -> Tensor:
    """Make a padding mask for four samples: one full, one with gaps, one padded at the end, and one empty."""
    full, empty = torch.ones(length, dtype=torch.bool), torch.zeros(length, dtype=torch.bool)
    return torch.stack([full, torch.rand(length) > 0.3, torch.arange(length) < length // 2, empty])


def _cases() -> Iterator[_Case]:
    flow = torch.randn(4, 45, 40), torch.randn(4, 11, 40), torch.randn(120) / 8  # context, query and weight
    yield _Case("trilinear_similarity", "", fastmc.trilinear_similarity, *flow, torch.randn(1))
    for mode in ("max", "coattention"):
        masks = _mask(45), _mask(11)
        yield _Case("bi_attention", mode, fastmc.bi_attention, *flow, *masks, mode=mode, need_weights=True)
    steps = torch.randn(4, 9, 36)
    for mode in ("dmn", "agru", "augru"):
        layer = fastmc.nn.GatedGRU(36, 36, mode=mode)
        yield _Case("gated_gru", mode, layer, steps, torch.rand(4, 9), mask=_mask(9), return_states=True)
    for variant in ("dmn", "dmn+"):
        memory = fastmc.nn.EpisodicMemory(36, 2, variant)
        # The gate logits are left out, since the -1e4 in their padding would inflate the allowed error.
        memory.register_forward_hook(lambda module, args, outputs: outputs[0])
        yield _Case("episodic_memory", variant, memory, steps, torch.randn(4, 36), _mask(9))
    for kind in (fastmc.nn.GRU, fastmc.nn.LSTM):
        rnn = kind(36, 20, batch_first=True, bidirectional=True)
        yield _Case("recurrent", kind.__name__, rnn, steps, mask=_mask(9))
    key, value = torch.randn(2, 4, 2, 70, 32)
    attend = fastmc.masked_attention
    causal_case = partial(_Case, "masked_attention", key_mask=_mask(70), is_causal=True)
    yield causal_case("dropout", attend, torch.randn(4, 2, 70, 32), key, value, torch.randn(70, 70), 0.1)
    yield causal_case("decode", attend, torch.randn(4, 2, 1, 32), key, value, align="bottom_right")
    yield causal_case("window", attend, torch.randn(4, 2, 70, 32), key, value, window_size=(20, 0))
    rows, offsets = torch.randn(3, 90, 2, 32), torch.tensor([0, 70, 70, 71, 90], dtype=torch.int32)
    yield _Case("varlen_attn", "", fastmc.varlen_attn, *rows, offsets, offsets, 70, 70, window_size=(-1, 0))
    yield _Case("dropout", "", lambda x, y: dropout(x, 0.1, residual=y, relu=True), *torch.randn(2, 45, 40))


def _flatten(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for part in result for x in _flatten(part)]


def _evaluate(case: _Case, backend: str, device: str, rounded_to: torch.dtype, dtype: torch.dtype) -> _Result:
    """Run a case forward and backward in `dtype`, after rounding its inputs and weights to `rounded_to`."""

    def convert(x: Any) -> Any:
        if isinstance(x, torch.nn.Module):
            return copy.deepcopy(x).to(rounded_to).to(device, dtype)
        if isinstance(x, Tensor) and x.is_floating_point():
            return x.to(rounded_to).to(device, dtype, copy=True).requires_grad_()
        return x.to(device) if isinstance(x, Tensor) else x

    function, args = convert(case.function), [convert(x) for x in case.args]
    inputs = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    if isinstance(function, torch.nn.Module):
        inputs += function.parameters()
    torch.manual_seed(0)  # Every backend gets the same dropout mask and the same output gradients.
    with fastmc.use_backend(backend):
        outputs = _flatten(function(*args, **{name: convert(x) for name, x in case.options.items()}))
    grad_outputs = [(torch.randint(-32, 33, y.shape) / 32).to(y) for y in outputs]  # These are exact in every dtype.
    return _Result([y.detach() for y in outputs], list(torch.autograd.grad(outputs, inputs, grad_outputs)))


def _share_of_bound(case: _Case, backend: str, device: str, dtype: torch.dtype) -> float:
    """Return the worst error against float64, as a fraction of the bound in docs/ops.md. A NaN result gives NaN."""
    tested, reference = (_evaluate(case, name, device, dtype, dtype) for name in (backend, "reference"))
    exact = _evaluate(case, "reference", device, dtype, torch.float64)
    shares = []
    for factor, *results in zip((_OUTPUT_FACTOR, _GRADIENT_FACTOR), tested, reference, exact, strict=True):
        for ours, plain, truth in zip(*results, strict=True):
            rounding = _ULPS * torch.finfo(dtype).eps * truth.abs().max().clamp(min=1)
            shares.append((ours - truth).abs().max() / (factor * (plain - truth).abs().max() + rounding))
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
            failed += name == "cpu"  # Every installation should have this backend.
            continue
        print(f"\n{f'{name} on {device}':30}" + "".join(f"{str(dtype)[6:]:>10}" for dtype in backends.FUSED_DTYPES))
        for case in cases:
            if case.op in ops:
                shares = [_share_of_bound(case, name, device, dtype) for dtype in backends.FUSED_DTYPES]
                good = all(share <= 1 for share in shares)
                passed, failed = passed + good, failed + (not good)
                figures = "".join(f"{share:10.2f}" for share in shares)
                print(f"  {f'{case.op} {case.label}':28}{figures}  {'ok' if good else 'MISMATCH'}", flush=True)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)
