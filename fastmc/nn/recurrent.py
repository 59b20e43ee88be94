"""Torch's GRU and LSTM modules, with a `mask` that replaces packing, and a `reset` between episodes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import private
from fastmc.nn.factory import Device
from fastmc.ops.arguments import Arguments
from fastmc.ops.packing import check_exporter_packs, in_batch_order, longest_first
from fastmc.ops.recurrent_stack import check_input, check_state, recurrent_stack


def _list_weight_names(layers: int, bidirectional: bool, bias: bool, projected: bool) -> tuple[str, ...]:
    """In torch's order."""
    kinds = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if bias else []), *(["weight_hr"] if projected else [])]
    suffixes = ("", "_reverse") if bidirectional else ("",)
    return tuple(f"{kind}_l{layer}{suffix}" for layer in range(layers) for suffix in suffixes for kind in kinds)


_weight_names = functools.cache(_list_weight_names)


class _Recurrent(torch.nn.RNNBase):
    """Built on the base of torch's classes, because Dynamo refuses every subclass of those."""

    def _run(
        self,
        input: Tensor | PackedSequence,
        h0: Tensor | None,
        c0: Tensor | None,
        mask: Tensor | None,
        reset: Tensor | None,
    ) -> Sequence[Any]:
        """The output, `h_n`, and for an LSTM `c_n`."""
        if isinstance(input, PackedSequence):
            if mask is not None or reset is not None:
                name = "reset" if mask is None else "mask"
                raise ValueError(
                    f"{self.mode}: {name} came with a PackedSequence, which has its own lengths: pad it instead"
                )
            check_exporter_packs(self.mode)
            h0, c0 = longest_first(h0, input, dim=1), longest_first(c0, input, dim=1)
            rows, *final = recurrent_stack(self, self._read_weights(), input.data, h0, c0, packing=input)
            return PackedSequence(rows, *input[1:]), *(in_batch_order(x, input, dim=1) for x in final)
        if isinstance(input, Tensor) and input.dim() == 2:
            return self._run_unbatched(input, h0, c0, mask, reset)
        return recurrent_stack(self, self._read_weights(), input, h0, c0, mask, reset)

    def _run_unbatched(
        self, input: Tensor, h0: Tensor | None, c0: Tensor | None, mask: Tensor | None, reset: Tensor | None
    ) -> list[Tensor]:
        check, count = Arguments(self.mode, "input", input), self.num_layers * (2 if self.bidirectional else 1)
        check_input(check, input, self.input_size, packed=False, rank=2)
        check_state(check, self.mode.lower(), h0, c0, (count,), self.hidden_size, self.proj_size)
        if isinstance(mask, Tensor):
            mask = check.shaped("mask", mask, input.shape[: min(mask.dim(), 1)], "flags or one length").unsqueeze(0)
        if isinstance(reset, Tensor):
            reset = check.shaped("reset", reset, tuple(input.shape[:1]), "a flag for each step").unsqueeze(0)
        batch_dim = 0 if self.batch_first else 1
        h0, c0 = (None if x is None else x.unsqueeze(1) for x in (h0, c0))
        output, *final = recurrent_stack(self, self._read_weights(), input.unsqueeze(batch_dim), h0, c0, mask, reset)
        return [output.squeeze(batch_dim), *(x.squeeze(1) for x in final)]

    def _read_weights(self) -> tuple[Tensor, ...]:
        """By name at each call, since pruning, weight norm and `functional_call` replace the attributes."""
        layout = self.num_layers, self.bidirectional, self.bias, self.proj_size > 0
        if torch.compiler.is_compiling():
            return tuple([getattr(self, name) for name in _list_weight_names(*layout)])
        weights = private.read_attributes(self, _weight_names(*layout))
        if weights[0].is_cuda:
            private.flatten_rnn_weights(self, weights)
        return weights


class GRU(_Recurrent):
    """`torch.nn.GRU` on fused kernels, with a `mask` that replaces packing."""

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
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """The last layer's states and `h_n`, as from torch.

        `mask` is bool or integer [B,T], where nonzero keeps, or integer lengths [B], whatever
        `batch_first` is. A masked step leaves the state alone and gives zeros.

        `reset` is bool or integer [B,T], where nonzero starts a new sequence at that step. The result is that of
        running the pieces separately from zeros. `hx` reaches only the piece that a direction meets first, unless a
        reset at its first step drops it for the forward one. A reset on a masked step is ignored.
        """
        output, h_n = self._run(input, hx, None, mask, reset)
        return output, h_n


class LSTM(_Recurrent):
    """`torch.nn.LSTM` on fused kernels unless `proj_size` is set, with a `mask` that replaces packing."""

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
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """The last layer's states and `(h_n, c_n)`, as from torch. `mask` and `reset` are as for `GRU`."""
        if hx is not None and (not isinstance(hx, (tuple, list)) or len(hx) != 2):
            raise TypeError(f"LSTM: hx is a {type(hx).__name__}, but must be a pair of tensors (h_0, c_0)")
        h0, c0 = (None, None) if hx is None else hx
        output, h_n, c_n = self._run(input, h0, c0, mask, reset)
        return output, (h_n, c_n)
