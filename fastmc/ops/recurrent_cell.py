"""The internal op behind `nn.GRUCell`, `nn.LSTMCell` and `nn.RNNCell`, which takes one step."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastmc import cells
from fastmc.backends.calls import RecurrentCell
from fastmc.backends.stock.dtypes import in_one_dtype
from fastmc.ops import cases
from fastmc.runtime.arguments import Arguments
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord


def _build(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    cell: str,
    module: str,
) -> tuple[RecurrentCell, Arguments]:
    check, record = Arguments(module, "input", input), cells.named(cell)
    check.tensor("input", input)
    size, inputs, why = weight_hh.shape[-1], weight_ih.shape[-1], "the module's own sizes"
    if input.dim() != 2 or input.shape[1] != inputs:
        raise ValueError(
            f"{module}: input has shape {tuple(input.shape)}, but must have 1 or 2 dimensions, the last of "
            f"input_size {inputs}"
        )
    if check.autocast and input.is_cpu and record.gates > 1:  # Torch casts the products, and adds them to the state.
        state = h0 if c0 is None else c0
        check.dtype = state.dtype if isinstance(state, Tensor) and state.is_floating_point() else input.dtype
    rows, shape, is_pair = record.gates * size, (input.shape[0], size), len(record.state) == 2
    call = RecurrentCell(
        check.data("input", input),
        check.optional("hx[0]" if is_pair else "hx", h0, shape, "a state for each sample"),
        check.optional("hx[1]", c0, shape, "a state for each sample"),
        check.required("weight_ih", weight_ih, (rows, inputs), why),
        check.required("weight_hh", weight_hh, (rows, size), why),
        check.optional("bias_ih", bias_ih, (rows,), why),
        check.optional("bias_hh", bias_hh, (rows,), why),
        cell,
    )
    return call, check


def _shapes(call: RecurrentCell) -> list[tuple[int, ...]]:
    return [(call.input.shape[0], call.weight_hh.shape[1])] * len(cells.named(call.cell).state)


def _state(call: RecurrentCell) -> list[Tensor]:
    return [
        call.input.new_zeros(shape) if x is None else x
        for x, shape in zip((call.h0, call.c0), _shapes(call), strict=False)
    ]


def _formula(call: RecurrentCell) -> list[Tensor]:
    call = in_one_dtype(call)
    return cells.named(call.cell).apply(call.weights, call.input, _state(call))


def _stock(call: RecurrentCell) -> list[Tensor]:
    if not torch.is_autocast_enabled(call.input.device.type):
        call = in_one_dtype(call)
    step: Any = cells.named(call.cell).torch_step
    state = _state(call)
    return list(step(call.input, state, *call.weights)) if len(state) > 1 else [step(call.input, *state, *call.weights)]


def _cases() -> Iterator[Case]:
    for cell in cells.CELLS.values():
        if not cell.is_gated:
            state = torch.randn(4, 20), torch.randn(4, 20) if len(cell.state) == 2 else None
            yield Case(
                cell.name,
                recurrent_cell,
                (torch.randn(4, 36), *state, *cases.cell(cell.gates, 36, 20), cell.name, "cell"),
            )


# Call this with the arguments of `_build`. `module` is the name that errors give.
recurrent_cell = Op(
    OpRecord(
        "recurrent_cell",
        RecurrentCell,
        _build,
        shapes=_shapes,
        flops=lambda call: 2 * call.input.shape[0] * (call.weight_ih.numel() + call.weight_hh.numel()),
        reference=_formula,
        stock=_stock,
        exported=_formula,
        cases=_cases,
        stock_obeys_autocast=True,
        is_slow_only_on_cpu=True,
    )
)
