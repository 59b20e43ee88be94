"""`GRU` and `LSTM`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc.nn.factory import Device
from fastmc.nn.packing import Packing
from fastmc.nn.torch_recurrent import run_masked, run_packed, run_padded
from fastmc.ops.arguments import Arguments
from fastmc.ops.recurrent import Weights, recurrent
from fastmc.reference.masks import kept

# h, and for an LSTM c, each [layers * directions, B, *]. Empty for a start from zeros.
State = Sequence[Tensor]


class _Recurrent(torch.nn.RNNBase):
    """Built on the base of torch's classes, because Dynamo refuses every subclass of those."""

    def _run(self, input: Tensor | PackedSequence, state: State, mask: Tensor | None) -> tuple[Any, State]:
        if isinstance(input, PackedSequence):
            if mask is not None:
                raise ValueError(f"{self.mode}: mask came with a PackedSequence, which has its own lengths: pass one")
            return self._run_packed(input, state)
        check = self._check_input(input, (2, 3))
        if input.dim() == 2:
            self._check_state(check, state, ())
            if isinstance(mask, Tensor):
                mask = check.shaped("mask", mask, input.shape[: min(mask.dim(), 1)], "flags or one length").unsqueeze(0)
            output, state = self._run_padded(check, input.unsqueeze(0), [x.unsqueeze(1) for x in state], mask)
            return output.squeeze(0), [x.squeeze(1) for x in state]
        input = input if self.batch_first else input.transpose(0, 1)
        self._check_state(check, state, input.shape[:1])
        output, state = self._run_padded(check, input, state, mask)
        # Callers `view` torch's time-major output, which is dense whatever the input's strides.
        return output if self.batch_first else output.transpose(0, 1).contiguous(), state

    def _run_packed(self, input: PackedSequence, state: State) -> tuple[PackedSequence, State]:
        check = self._check_input(input.data, (2,))
        self._check_state(check, state, (int(input.batch_sizes[0]),))
        if not self._fuses(input.data):
            return run_packed(self, input, state)
        packing = Packing(self.mode, input)
        output, state = self._run_fused(packing.pad(input.data), state, packing.lengths, input.data.dtype)
        return packing.pack(output), state

    def _run_padded(self, check: Arguments, input: Tensor, state: State, mask: Tensor | None) -> tuple[Tensor, State]:
        batch, steps, _ = input.shape
        mask = check.padding("mask", mask, batch, steps)
        if self._fuses(input):
            # Under CPU autocast, torch narrows the results of an unpacked LSTM and of nothing else.
            return self._run_fused(input, state, mask, check.dtype if self.mode == "LSTM" else input.dtype)
        if steps > 0 and (mask is None or batch == 0):
            return run_padded(self, input, state)
        return run_masked(self, input, state, kept(mask, input, f"{self.mode}: mask"))

    def _fuses(self, input: Tensor) -> bool:
        return input.is_cpu and self.proj_size == 0

    def _run_fused(self, input: Tensor, state: State, mask: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, State]:
        suffixes = ("", "_reverse") if self.bidirectional else ("",)
        finals = []
        for layer in range(self.num_layers):
            if layer > 0 and self.training and self.dropout > 0:
                input = F.dropout(input, self.dropout)
            weights = [self._weights(f"l{layer}{suffix}") for suffix in suffixes]
            initial = [x.narrow(0, layer * len(suffixes), len(suffixes)) for x in state]
            input, *final = recurrent(self.mode.lower(), input, weights, mask, *initial)
            finals.append(final)
        state = finals[0] if len(finals) == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]
        return (input, state) if input.dtype == dtype else (input.to(dtype), [x.to(dtype) for x in state])

    def _weights(self, name: str) -> Weights:
        # By name at each call, since pruning, weight norm and `functional_call` replace the attributes.
        bias_ih = getattr(self, f"bias_ih_{name}") if self.bias else None
        bias_hh = getattr(self, f"bias_hh_{name}") if self.bias else None
        return getattr(self, f"weight_ih_{name}"), getattr(self, f"weight_hh_{name}"), bias_ih, bias_hh

    def _check_input(self, input: Tensor, ranks: tuple[int, ...]) -> Arguments:
        check = Arguments(self.mode, "input", input)
        check.tensor("input", input)
        if input.dim() not in ranks or input.shape[-1] != self.input_size:
            raise ValueError(
                f"{self.mode}: input has shape {tuple(input.shape)}, but must have "
                f"{' or '.join(str(rank) for rank in ranks)} dimensions, the last of input_size {self.input_size}"
            )
        return check

    def _check_state(self, check: Arguments, state: State, batch: tuple[int, ...]) -> None:
        count = self.num_layers * (2 if self.bidirectional else 1)
        names = ("hx[0]", "hx[1]") if self.mode == "LSTM" else ("hx",)
        for name, x, size in zip(names, state, (self.proj_size or self.hidden_size, self.hidden_size), strict=False):
            check.required(name, x, (count, *batch, size), "one state for each layer, direction and sample")


class GRU(_Recurrent):
    """`torch.nn.GRU`, fused on a CPU, with a `mask` that replaces packing."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        torch.nn.RNNBase.__init__(self, "GRU", input_size, hidden_size, *options, 0, device, dtype)

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None, *, mask: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """The last layer's states and `h_n`, as from torch.

        `mask` is bool or integer [B,T], where nonzero keeps, or integer lengths [B], whatever
        `batch_first` is. A masked step leaves the state alone and gives zeros.
        """
        output, state = self._run(input, () if hx is None else (hx,), mask)
        return output, state[0]


class LSTM(_Recurrent):
    """`torch.nn.LSTM`, fused on a CPU unless `proj_size` is set, with a `mask` that replaces packing."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        torch.nn.RNNBase.__init__(self, "LSTM", input_size, hidden_size, *options, device, dtype)

    def forward(
        self, input: Tensor | PackedSequence, hx: tuple[Tensor, Tensor] | None = None, *, mask: Tensor | None = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """The last layer's states and `(h_n, c_n)`, as from torch. `mask` is as for `GRU`."""
        if hx is not None and (not isinstance(hx, (tuple, list)) or len(hx) != 2):
            raise TypeError(f"LSTM: hx is a {type(hx).__name__}, but must be a pair of tensors (h_0, c_0)")
        output, state = self._run(input, () if hx is None else hx, mask)
        return output, (state[0], state[1])
