"""The dropout inside fastmc's own Transformer layers, fused with the ReLU before it and the residual sum after it.

On a CPU, most of the time of torch's dropout goes into drawing the mask. This op computes the mask from a seed with a
counter-based generator, which is cheaper, and computes it again in backward instead of saving it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import reference
from fastmc.backends import stock
from fastmc.backends.calls import Dropout
from fastmc.runtime.arguments import Arguments, check_probability
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord


def _build(input: Tensor, residual: Tensor | None, dropout_p: float, relu: bool) -> tuple[Dropout, Arguments]:
    check = Arguments("dropout", "input", input)
    check.tensor("input", input)
    if residual is not None:
        check.tensor("residual", residual)
    dropout_p = check_probability("dropout", "p", dropout_p)
    # The seed is always drawn on the CPU: only the CPU has a kernel, and a draw on a GPU would cost a launch.
    seed = check.convert("seed", None, lambda _: torch.randint(2**31, (2,), device="cpu"))
    return Dropout(input=input, residual=residual, seed=seed, dropout_p=dropout_p, relu=relu), check


def _cases() -> Iterator[Case]:
    x, residual = torch.randn(2, 45, 40)
    # No value is subnormal in float16. Unlike a real processor, qemu would read it as 0, and so tip the ReLU.
    yield Case("", _OP, (x + 1e-3 * x.sign(), residual, 0.1, True))


_OP = Op(
    OpRecord(
        "dropout",
        Dropout,
        _build,
        reference=reference.dropout,
        stock=stock.dropout,
        exported=stock.dropout,
        cases=_cases,
        shapes=lambda call: [tuple(call.input.shape)],
        flops=lambda call: 0,
        is_slow_only_on_cpu=True,
    )
)


def dropout(
    x: Tensor, p: float, training: bool = True, *, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Compute `residual + F.dropout(relu(x), p, training)` in one pass. The residual and the ReLU are optional.

    Autocast does not change the result's dtype.
    """
    if not training or p == 0 or x.dim() < 2 or x.numel() == 0:
        x = F.dropout(x.relu() if relu else x, p, training)
        return x if residual is None else residual + x
    if residual is not None and (residual.dtype != x.dtype or residual.shape != x.shape):
        return residual + dropout(x, p, relu=relu)
    if x.dim() == 2:
        return _OP(x, residual, p, relu)[0]
    return _OP(x.flatten(0, -2), None if residual is None else residual.flatten(0, -2), p, relu)[0].view(x.shape)
