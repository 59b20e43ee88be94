"""The internal op behind `nn.GRU`, `nn.LSTM` and `nn.RNN`, which runs all the layers of a module.

The backend is chosen for the whole stack, because cuDNN takes every layer's weights in one call.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import cells, reference
from fastmc.backends import stock
from fastmc.backends.calls import Recurrent
from fastmc.backends.interface import Backend
from fastmc.cells import Cell
from fastmc.exporting.recurrent import recurrent as exported
from fastmc.ops import cases
from fastmc.runtime.arguments import Arguments, copy_lengths_to
from fastmc.runtime.layouts import Layout, contiguous, transposed
from fastmc.runtime.planning import Op
from fastmc.runtime.record import Case, OpRecord, Runner


def check_input(check: Arguments, input: Tensor, input_size: int, *, packed: bool, rank: int = 3) -> None:
    check.tensor("input", input)
    if input.dim() != (2 if packed else rank) or input.shape[-1] != input_size:
        raise ValueError(
            f"{check.op}: input has shape {tuple(input.shape)}, but must have {'2' if packed else '2 or 3'} "
            f"dimensions, the last of input_size {input_size}"
        )


def check_state(
    check: Arguments, cell: Cell, h0: Any, c0: Any, leading: tuple[int, ...], hidden_size: int, proj_size: int
) -> tuple[Any, Any]:
    """Check an initial state, if one is given. `leading` is its expected shape without the width."""
    why, is_pair = "one state for each layer, direction and sample", len(cell.state) == 2
    if h0 is None and c0 is None:
        return None, None
    h0 = check.required("hx[0]" if is_pair else "hx", h0, (*leading, proj_size or hidden_size), why)
    return h0, check.required("hx[1]", c0, (*leading, hidden_size), why) if is_pair else None


def _checked_weights(check: Arguments, call: Recurrent, hidden_size: int) -> tuple[Tensor, ...]:
    rows, state = cells.named(call.cell).gates * hidden_size, call.proj_size or hidden_size
    given, weights = iter(call.weights), []
    for layer in range(call.layers):
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, call.directions * state if layer else call.input.shape[-1]),
            "weight_hh": (rows, state),
            **({"bias_ih": (rows,), "bias_hh": (rows,)} if call.bias else {}),
            **({"weight_hr": (state, hidden_size)} if call.proj_size else {}),
        }
        for suffix in ("", "_reverse")[: call.directions]:
            for kind, shape in shapes.items():
                weights.append(check.required(f"{kind}_l{layer}{suffix}", next(given), shape, "the module's own sizes"))
    # A plan needs the very tuple that it was given.
    return tuple(weights) if any(x is not y for x, y in zip(weights, call.weights, strict=True)) else call.weights


def _autocast_result(autocast: torch.dtype, cell: Cell, input: Tensor, state: Any, suits_onednn: bool) -> torch.dtype:
    """Return the dtype that torch's own module gives under autocast.

    On a GPU, autocast casts the results of every call. On a CPU, it casts those of an LSTM that runs on oneDNN. Torch's
    other code casts only the products, so its results have the dtype of the state that it adds them to. An RNN adds
    them to none.
    """
    if not input.is_cpu or cell.gates == 1 or (cell.name == "lstm" and suits_onednn and input.dtype != torch.float16):
        return autocast
    return state.dtype if isinstance(state, Tensor) and state.is_floating_point() else input.dtype


def _build(
    input: Tensor,
    mask: Tensor | None,
    reset: Tensor | None,
    batch_sizes: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    packed_batch: int,
    weights: tuple[Tensor, ...],
    time_major: bool,
    mode: str,
    input_size: int,
    hidden_size: int,
    proj_size: int,
    layers: int,
    bidirectional: bool,
    bias: bool,
    dropout: float,
    training: bool,
    batch_first: bool,
) -> tuple[Recurrent, Arguments]:
    """Check the arguments and build the call. `packed_batch` is a PackedSequence's batch size, or 0 if padded."""
    check, cell, batch = Arguments(mode, "input", input), cells.named(mode.lower()), packed_batch
    check_input(check, input, input_size, packed=batch_sizes is not None)
    if check.autocast:
        suits_onednn = batch_sizes is None and not proj_size
        check.dtype = _autocast_result(check.autocast, cell, input, h0 if c0 is None else c0, suits_onednn)
        if time_major and input.is_cuda and torch.backends.cudnn.enabled:
            check.dtype = torch.float16  # This module replaces torch's, whose cuDNN call autocast always makes float16.
        input = check.data("input", input)
    if batch_sizes is None:
        batch, steps = (input.shape[0], input.shape[1]) if batch_first else (input.shape[1], input.shape[0])
        mask, reset = check.padding("mask", mask, batch, steps, move=False), check.flags("reset", reset, batch, steps)
    h0, c0 = check_state(check, cell, h0, c0, (layers * (2 if bidirectional else 1), batch), hidden_size, proj_size)
    call = Recurrent(
        input=input,
        mask=mask,
        reset=reset,
        batch_sizes=batch_sizes,
        h0=h0,
        c0=c0,
        weights=weights,
        cell=cell.name,
        packed_batch=packed_batch,
        layers=layers,
        bidirectional=bool(bidirectional),
        bias=bool(bias),
        proj_size=proj_size,
        dropout=float(dropout) if training and layers > 1 else 0.0,
        is_training=bool(training),
        batch_first=bool(batch_first),
        time_major=bool(time_major and batch_first),
        may_round=check.autocast == torch.bfloat16,
    )
    return call._replace(weights=_checked_weights(check, call, hidden_size)), check


def _shapes(call: Recurrent) -> list[tuple[int, ...]]:
    widths = call.state_widths
    final = [(call.layers * call.directions, call.batch, width) for width in widths]
    return [(*call.input.shape[:-1], call.directions * widths[0]), *final]


def _first_layout(call: Recurrent, shape: tuple[int, ...]) -> Layout:
    return transposed(shape) if call.time_major and not call.packed_batch else contiguous(shape)


def _flops(call: Recurrent) -> int:
    return 2 * call.input.numel() // call.input.shape[-1] * sum(x.numel() for x in call.weights if x.dim() == 2)


def _is_plain(call: Recurrent) -> bool:
    return call.mask is None and call.reset is None


def _hides_stock(call: Recurrent) -> bool:
    """`torch.compile` would unroll cuDNN's recurrence step by step, and no graph can pack a batch by its mask."""
    return call.input.is_cuda and not (_is_plain(call) and torch.compiler.is_exporting())


def _divide(call: Recurrent, backend: Backend) -> Callable[[Runner, Recurrent], Sequence[Tensor]] | None:
    has_distant_lengths = call.mask is not None and call.mask.device != call.input.device
    is_divided = call.dropout or has_distant_lengths or (call.layers > 1 and not backend.TAKES_STACKS)
    return _layer_by_layer if is_divided else None


def _layer_by_layer(run: Runner, call: Recurrent) -> list[Tensor]:
    x, count, finals = call.input, len(call.weights) // call.layers, []
    mask = call.mask if call.mask is None or call.mask.device == x.device else copy_lengths_to(call.mask, x.device)
    for layer in range(call.layers):
        x = F.dropout(x, call.dropout) if layer and call.dropout else x
        h0, c0 = (
            y if y is None or call.layers == 1 else y.narrow(0, layer * call.directions, call.directions)
            for y in (call.h0, call.c0)
        )
        weights = call.weights[layer * count : (layer + 1) * count]
        x, *final = run(call._replace(input=x, mask=mask, h0=h0, c0=c0, weights=weights, layers=1, dropout=0.0))
        finals.append(final)
    return [x, *(finals[0] if call.layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)])]


def _cases() -> Iterator[Case]:
    for cell in cells.CELLS.values():
        if not cell.is_gated:
            weights = (*cases.cell(cell.gates, 36, 20), *cases.cell(cell.gates, 36, 20))
            tensors = torch.randn(4, 9, 36), cases.mask(9), None, None, None, None, 0, weights
            module = cell.name.upper(), 36, 20, 0, 1, True, True, 0.0, True, True
            yield Case(cell.name, recurrent, (*tensors, False, *module))
    weights = cases.linear(80, 36)[0], cases.linear(80, 12)[0], cases.linear(12, 20)[0]
    tensors, module = (
        (torch.randn(4, 9, 36), cases.mask(9), None, None, None, None, 0, weights),
        ("LSTM", 36, 20, 12, 1, False, False, 0.0, True, True),
    )
    yield Case("proj_size", recurrent, (*tensors, False, *module))


# Call this with the arguments of `_build`, of which those from `mode` on are the attributes of torch's module. It
# returns the last layer's states in the form of `input`, and then `h_n` and an LSTM's `c_n`. For packed input, the
# samples of the initial and final states are sorted longest first.
recurrent = Op(
    OpRecord(
        "recurrent",
        Recurrent,
        _build,
        shapes=_shapes,
        flops=_flops,
        reference=reference.recurrent,
        stock=stock.recurrent,
        exported=exported,
        cases=_cases,
        first_layout=_first_layout,
        divide=_divide,
        is_fused_in_torch=_is_plain,
        hides_stock=_hides_stock,
        stock_obeys_autocast=True,
    )
)
