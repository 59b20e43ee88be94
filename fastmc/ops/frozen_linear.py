"""The internal op that runs `F.linear` for a frozen weight, whichever code calls that."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import private
from fastmc.backends.calls import FrozenLinear
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.ops import cases
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord
from fastmc.weights import FrozenWeight


def _build(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[FrozenLinear, Arguments]:
    check, (outputs, inputs) = Arguments("Linear", "input", input), weight.shape
    call = FrozenLinear(
        check.shaped("input", check.data("input", input), (*input.shape[:-1], inputs), "the layer's in_features"),
        check.mixed("weight", weight),
        check.optional("bias", bias, (outputs,), "the layer's out_features"),
    )
    return call, check


def _formula(call: FrozenLinear) -> list[Tensor]:
    return [F.linear(*in_one_dtype(call))]


def _cases() -> Iterator[Case]:
    yield Case("", frozen_linear, (torch.randn(4, 9, 36), *cases.linear(20, 36)))


frozen_linear = Op(
    OpRecord(
        "frozen_linear",
        FrozenLinear,
        _build,
        shapes=lambda call: [(*call.input.shape[:-1], call.weight.shape[0])],
        flops=lambda call: 2 * call.input.numel() * call.weight.shape[0],
        reference=_formula,
        stock=_formula,
        exported=_formula,
        cases=_cases,
        has_backward=False,
    )
)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if type(weight) is not FrozenWeight or type(input) is not Tensor or len(weight.parts) > 1:
        return None
    if private.is_intercepted() or input.is_nested or (rank := input.dim()) == 0:
        return None
    if rank > 4:
        return torch.unflatten(frozen_linear(input.flatten(0, -2), weight, bias)[0], 0, input.shape[:-1])
    return frozen_linear(input, weight, bias)[0]


FrozenWeight.HANDLERS[F.linear] = _linear
