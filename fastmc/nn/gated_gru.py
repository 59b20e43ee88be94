"""The attention-gated GRU as a module."""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import cells, tracing
from fastmc.backends.packed import steps_and_ranks
from fastmc.cells import CellWeights
from fastmc.nn.factory import Device, empty_parameter
from fastmc.ops.gated_gru import MODES, exported_packed_gated_gru, gated_gru, packed_gated_gru
from fastmc.ops.packing import in_batch_order, longest_first
from fastmc.runtime.arguments import check_choice, check_positive


class GatedGRU(torch.nn.Module):
    """The attention-gated GRU of Dynamic Memory Networks and DIEN, run over a whole sequence.

    This is `fastmc.gated_gru`, which gives the formulas, with the parameters of `torch.nn.GRUCell`: `weight_ih`,
    `weight_hh`, `bias_ih` and `bias_hh`. Mode `"agru"` has no update gate, so its parameters have `2H` rows instead of
    `3H`.

    Args:
        input_size: The width `I` of the input.
        hidden_size: The width `H` of the state.
        bias: Whether the cell has biases.
        mode: `"dmn"` for Dynamic Memory Networks, `"agru"` for DMN+ and DIEN's AGRU, or `"augru"` for DIEN's AUGRU.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> gru = fastmc.nn.GatedGRU(4, 6, mode="augru")
        >>> gru.load_state_dict(torch.nn.GRUCell(4, 6).state_dict())
        <All keys matched successfully>
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        mode: str = "dmn",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        input_size = check_positive("GatedGRU", "input_size", input_size)
        hidden_size = check_positive("GatedGRU", "hidden_size", hidden_size)
        check_choice("GatedGRU", "mode", mode, MODES)
        self.input_size, self.hidden_size, self.bias, self.mode = input_size, hidden_size, bias, mode
        rows = cells.named(mode).gates * hidden_size
        self.weight_ih = empty_parameter(rows, input_size, device=device, dtype=dtype)
        self.weight_hh = empty_parameter(rows, hidden_size, device=device, dtype=dtype)
        self.bias_ih = empty_parameter(rows, device=device, dtype=dtype) if bias else None
        self.bias_hh = empty_parameter(rows, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw every parameter uniformly from `-H ** -0.5` to `H ** -0.5`, as `torch.nn.GRUCell` does."""
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    @overload
    def forward(
        self,
        input: Tensor | PackedSequence,
        gate: Tensor | PackedSequence,
        *,
        mask: Tensor | None = None,
        h0: Tensor | None = None,
        return_states: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        input: Tensor,
        gate: Tensor,
        *,
        mask: Tensor | None = None,
        h0: Tensor | None = None,
        return_states: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(
        self,
        input: PackedSequence,
        gate: PackedSequence,
        *,
        mask: None = None,
        h0: Tensor | None = None,
        return_states: Literal[True],
    ) -> tuple[PackedSequence, Tensor]: ...
    @overload
    def forward(
        self,
        input: Tensor | PackedSequence,
        gate: Tensor | PackedSequence,
        *,
        mask: Tensor | None = None,
        h0: Tensor | None = None,
        return_states: bool,
    ) -> Tensor | tuple[Tensor | PackedSequence, Tensor]: ...
    def forward(
        self,
        input: Tensor | PackedSequence,
        gate: Tensor | PackedSequence,
        *,
        mask: Tensor | None = None,
        h0: Tensor | None = None,
        return_states: bool = False,
    ) -> Tensor | tuple[Tensor | PackedSequence, Tensor]:
        """Run the GRU over a padded or packed batch.

        Args:
            input: The sequences, `[B,T,I]`, or a `PackedSequence`.
            gate: The attention gate of each step, `[B,T]`. If `input` is packed, this must be packed with the same
                lengths.
            mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths `[B]`. A
                padded step leaves the state unchanged.
            h0: The initial state, `[B,H]`. The default is zeros.
            return_states: Whether to return the state after every step as well.

        Returns:
            The last state, `[B,H]`. With `return_states=True`, the pair `(states, last)`, where `states` is `[B,T,H]`
            with zeros at the padded steps, or is packed if `input` is. As with `torch.nn.GRU`, `h0` and the last state
            are in the batch's original order even for packed input.

        Raises:
            TypeError: Only one of `input` and `gate` is packed.
            ValueError: `mask` is given with packed input, or `input` and `gate` were packed with different lengths.

        Example:
            >>> import torch
            >>> import fastmc
            >>> gru = fastmc.nn.GatedGRU(4, 6)
            >>> gru(torch.randn(2, 5, 4), torch.rand(2, 5), mask=torch.tensor([5, 3])).shape
            torch.Size([2, 6])
        """
        weights = CellWeights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        if not isinstance(input, PackedSequence) and not isinstance(gate, PackedSequence):
            return gated_gru(input, gate, *weights, mask=mask, h0=h0, mode=self.mode, return_states=return_states)
        if not isinstance(input, PackedSequence) or not isinstance(gate, PackedSequence):
            raise TypeError("GatedGRU: only one of input and gate is a PackedSequence, but both or neither must be")
        if mask is not None:
            raise ValueError("GatedGRU: mask came with a PackedSequence, which has its own lengths: pass one")
        h0 = longest_first(h0, input, dim=0)
        states: PackedSequence | None
        if tracing.exporter():
            states, last = exported_packed_gated_gru(input, gate, weights, h0, self.mode)
        else:
            last, *rows = packed_gated_gru(input, _gate_rows(gate, input), weights, h0, self.mode, return_states)
            states = PackedSequence(rows[0], *input[1:]) if return_states else None
        last = in_batch_order(last, input, dim=0)
        return (states, last) if return_states else last  # type: ignore[return-value]  # `states` is set if returned

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}, mode={self.mode!r}"


def _gate_rows(gate: PackedSequence, input: PackedSequence) -> Tensor:
    """Return the gate of each of the input's packed rows.

    The two sequences may have been packed separately, so samples of equal length may be sorted differently in each.
    """
    problem = "GatedGRU: gate and input were packed with different lengths, but each step needs one gate"
    if not gate.batch_sizes.equal(input.batch_sizes):
        raise ValueError(problem)
    if gate.sorted_indices is input.sorted_indices:
        return gate.data
    steps, ranks = steps_and_ranks(gate.batch_sizes, len(gate.data))
    # For each sample in the input's order, find its rank in the gate's order.
    gate_ranks = torch.arange(int(gate.batch_sizes[0]), device=gate.data.device)
    gate_ranks = longest_first(in_batch_order(gate_ranks, gate, dim=0), input, dim=0)
    # Each sample must have the same length in both. On a GPU this check would wait for the device, so the indices are
    # clamped below instead.
    if gate_ranks.is_cpu and bool((gate_ranks[ranks] >= gate.batch_sizes[steps]).any()):
        raise ValueError(problem)
    first_rows = torch.arange(len(ranks), device="cpu") - ranks  # the row at which each row's step starts
    first_rows, ranks = (x.to(gate_ranks.device, non_blocking=True) for x in (first_rows, ranks))
    return gate.data.index_select(0, (first_rows + gate_ranks[ranks]).clamp(max=len(ranks) - 1))
