"""Replacements for torch's GRU, LSTM and RNN, with a `mask` instead of packing and a `reset` between sequences."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastmc import cells, private
from fastmc.nn import shortcuts
from fastmc.nn.factory import Device
from fastmc.ops.packing import check_exporter_packs, in_batch_order, longest_first
from fastmc.ops.recurrent import check_input, check_state, recurrent
from fastmc.runtime.arguments import Arguments, autocast_dtype, check_choice


def _list_weight_names(layers: int, bidirectional: bool, bias: bool, projected: bool) -> tuple[str, ...]:
    """List the names of a module's parameters, in torch's order."""
    kinds = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if bias else []), *(["weight_hr"] if projected else [])]
    suffixes = ("", "_reverse") if bidirectional else ("",)
    return tuple(f"{kind}_l{layer}{suffix}" for layer in range(layers) for suffix in suffixes for kind in kinds)


_weight_names = functools.cache(_list_weight_names)


class _Recurrent(torch.nn.RNNBase):
    """What the three modules share. It derives from `RNNBase`, because Dynamo refuses subclasses of torch's own."""

    _stands_in_for_torch = False  # `patch` sets this, to get torch's strides: time-major even with `batch_first`.

    def _run(
        self,
        input: Tensor | PackedSequence,
        h0: Tensor | None,
        c0: Tensor | None,
        mask: Tensor | None,
        reset: Tensor | None,
    ) -> Sequence[Any]:
        """Return the output, `h_n`, and for an LSTM `c_n`."""
        if mask is None and reset is None and (outputs := shortcuts.take(self, input, h0 if c0 is None else (h0, c0))):
            return outputs
        if isinstance(input, PackedSequence):
            if mask is not None or reset is not None:
                name = "reset" if mask is None else "mask"
                raise ValueError(
                    f"{self.mode}: {name} came with a PackedSequence, which has its own lengths: pad it instead"
                )
            check_exporter_packs(self.mode)
            h0, c0 = longest_first(h0, input, dim=1), longest_first(c0, input, dim=1)
            rows, *final = self._call_op(input.data, None, None, input.batch_sizes, h0, c0)
            return PackedSequence(rows, *input[1:]), *(in_batch_order(x, input, dim=1) for x in final)
        if isinstance(input, Tensor) and input.dim() == 2:
            return self._run_unbatched(input, h0, c0, mask, reset)
        return self._call_op(input, mask, reset, None, h0, c0)

    def _call_op(self, input: Tensor, mask: Any, reset: Any, batch_sizes: Any, h0: Any, c0: Any) -> Sequence[Tensor]:
        packed_batch = 0 if batch_sizes is None else int(batch_sizes[0])
        arguments = (
            *(input, mask, reset, batch_sizes, h0, c0, packed_batch, self._read_weights(), self._stands_in_for_torch),
            *(self.mode, self.input_size, self.hidden_size, self.proj_size, self.num_layers, self.bidirectional),
            *(self.bias, self.dropout, self.training, self.batch_first),
        )
        is_plain = mask is None and reset is None and batch_sizes is None
        return shortcuts.run(self, recurrent, arguments) if is_plain else recurrent(*arguments)

    def _run_unbatched(
        self, input: Tensor, h0: Tensor | None, c0: Tensor | None, mask: Tensor | None, reset: Tensor | None
    ) -> list[Tensor]:
        """Run a [T,I] input as a batch of one. It is checked first, so that errors show the caller's own shapes."""
        check, count = Arguments(self.mode, "input", input), self.num_layers * (2 if self.bidirectional else 1)
        check_input(check, input, self.input_size, packed=False, rank=2)
        check_state(check, cells.named(self.mode.lower()), h0, c0, (count,), self.hidden_size, self.proj_size)
        if isinstance(mask, Tensor):
            mask = check.shaped("mask", mask, input.shape[: min(mask.dim(), 1)], "flags or one length").unsqueeze(0)
        if isinstance(reset, Tensor):
            reset = check.shaped("reset", reset, tuple(input.shape[:1]), "a flag for each step").unsqueeze(0)
        batch_dim = 0 if self.batch_first else 1
        h0, c0 = (None if x is None else x.unsqueeze(1) for x in (h0, c0))
        output, *final = self._call_op(input.unsqueeze(batch_dim), mask, reset, None, h0, c0)
        return [output.squeeze(batch_dim), *(x.squeeze(1) for x in final)]

    def _read_weights(self) -> tuple[Tensor, ...]:
        """Read the weights on every call, since pruning, weight dropout and `functional_call` replace them."""
        layout = self.num_layers, self.bidirectional, self.bias, self.proj_size > 0
        if not torch.compiler.is_compiling():
            return private.rnn_weights(self, _weight_names(*layout))
        if torch.compiler.is_dynamo_compiling():
            return tuple([getattr(self, name) for name in _list_weight_names(*layout)])
        return private.exported_rnn_weights(self, _weight_names(*layout))


class GRU(_Recurrent):
    """A replacement for `torch.nn.GRU` on fused kernels, whose `forward` also takes a `mask` and a `reset`.

    The constructor and the `state_dict` are torch's. The class derives from `torch.nn.RNNBase` and not from
    `torch.nn.GRU`, because `torch.compile` refuses the subclasses of that.

    Args:
        input_size: The width `I` of the input.
        hidden_size: The width `H` of the state.
        num_layers: The number of stacked layers.
        bias: Whether the layers have biases.
        batch_first: Whether the input and output are `[B,T,*]` instead of `[T,B,*]`.
        dropout: The dropout probability between layers, in training.
        bidirectional: Whether each layer also runs in reverse.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> gru = fastmc.nn.GRU(4, 6, num_layers=2)
        >>> gru.load_state_dict(torch.nn.GRU(4, 6, num_layers=2).state_dict())
        <All keys matched successfully>
    """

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

    @overload
    def forward(
        self, input: Tensor, hx: Tensor | None = None, *, mask: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None, *, mask: None = None, reset: None = None
    ) -> tuple[PackedSequence, Tensor]: ...
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        """Run all the layers over a padded, unbatched or packed input.

        Below, `N` is 2 for a bidirectional module and 1 otherwise. An unbatched call leaves `B` out of every shape.

        Args:
            input: The sequences, `[T,B,I]`, or `[B,T,I]` with `batch_first`, or a `PackedSequence`.
            hx: The initial state, `[num_layers*N,B,H]`. The default is zeros.
            mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths `[B]`. The
                batch comes first here even without `batch_first`. A masked step leaves the state unchanged and outputs
                zeros, so passing lengths equals packing, running and padding again.
            reset: A bool or integer `[B,T]` tensor, where nonzero starts a new sequence at that step. The result equals
                running the pieces separately from a zero state, in both directions. `hx` applies only to the first
                piece that each direction meets, and a reset at a sample's first step discards it for the forward
                direction. A reset on a masked step is ignored.

        Returns:
            The pair `(output, h_n)`. `output` holds the last layer's state at every step, in the form of `input` with a
            width of `N*H`. `h_n` is the final state, `[num_layers*N,B,H]`.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: An argument has the wrong shape or device, or `mask` or `reset` is given with packed input.

        Example:
            >>> import torch
            >>> import fastmc
            >>> gru = fastmc.nn.GRU(4, 6, batch_first=True)
            >>> output, h_n = gru(torch.randn(2, 5, 4), mask=torch.tensor([5, 3]))
            >>> output.shape, h_n.shape
            (torch.Size([2, 5, 6]), torch.Size([1, 2, 6]))
            >>> output[1, 3:].any().item()  # The padded steps are zeros.
            False
        """
        output, h_n = self._run(input, hx, None, mask, reset)
        return output, h_n

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any


class LSTM(_Recurrent):
    """A replacement for `torch.nn.LSTM` on fused kernels, whose `forward` also takes a `mask` and a `reset`.

    The constructor and the `state_dict` are torch's. The class derives from `torch.nn.RNNBase` and not from
    `torch.nn.LSTM`, because `torch.compile` refuses the subclasses of that.

    Args:
        input_size: The width `I` of the input.
        hidden_size: The width `H` of the state.
        num_layers: The number of stacked layers.
        bias: Whether the layers have biases.
        batch_first: Whether the input and output are `[B,T,*]` instead of `[T,B,*]`.
        dropout: The dropout probability between layers, in training.
        bidirectional: Whether each layer also runs in reverse.
        proj_size: If above 0, the width that `h` is projected to.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> lstm = fastmc.nn.LSTM(4, 6, num_layers=2)
        >>> lstm.load_state_dict(torch.nn.LSTM(4, 6, num_layers=2).state_dict())
        <All keys matched successfully>
    """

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

    @overload
    def forward(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...
    @overload
    def forward(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None, *, mask: None = None, reset: None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]: ...
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, tuple[Tensor, Tensor]]:
        """Run all the layers over a padded, unbatched or packed input.

        Below, `N` is 2 for a bidirectional module and 1 otherwise. An unbatched call leaves `B` out of every shape.

        Args:
            input: The sequences, `[T,B,I]`, or `[B,T,I]` with `batch_first`, or a `PackedSequence`.
            hx: The initial state `(h_0, c_0)`, each `[num_layers*N,B,H]`. The default is zeros.
            mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths `[B]`. The
                batch comes first here even without `batch_first`. A masked step leaves the state unchanged and outputs
                zeros, so passing lengths equals packing, running and padding again.
            reset: A bool or integer `[B,T]` tensor, where nonzero starts a new sequence at that step. The result equals
                running the pieces separately from a zero state, in both directions. `hx` applies only to the first
                piece that each direction meets, and a reset at a sample's first step discards it for the forward
                direction. A reset on a masked step is ignored.

        Returns:
            The pair `(output, (h_n, c_n))`. `output` holds the last layer's `h` at every step, in the form of `input`
            with a width of `N*H`. `h_n` and `c_n` are the final state, each `[num_layers*N,B,H]`. If `proj_size` is
            set, it replaces `H` in `output`, `h_0` and `h_n`.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: An argument has the wrong shape or device, or `mask` or `reset` is given with packed input.

        Example:
            >>> import torch
            >>> import fastmc
            >>> lstm = fastmc.nn.LSTM(4, 6, batch_first=True, bidirectional=True)
            >>> output, (h_n, c_n) = lstm(torch.randn(3, 5, 4), mask=torch.tensor([5, 3, 1]))
            >>> output.shape, h_n.shape
            (torch.Size([3, 5, 12]), torch.Size([2, 3, 6]))
        """
        if hx is not None and (not isinstance(hx, (tuple, list)) or len(hx) != 2):
            raise TypeError(f"LSTM: hx is a {type(hx).__name__}, but must be a pair of tensors (h_0, c_0)")
        h0, c0 = (None, None) if hx is None else hx
        output, h_n, c_n = self._run(input, h0, c0, mask, reset)
        if self.proj_size and h_n.is_cpu and h_n.dtype != torch.float64 and (dtype := autocast_dtype(h_n)):
            output, h_n = output.to(dtype), h_n.to(dtype)  # A projection is a product, which autocast casts.
        return output, (h_n, c_n)

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any


class RNN(_Recurrent):
    """A replacement for `torch.nn.RNN` on fused kernels, whose `forward` also takes a `mask` and a `reset`.

    The constructor and the `state_dict` are torch's.

    Args:
        input_size: The width `I` of the input.
        hidden_size: The width `H` of the state.
        num_layers: The number of stacked layers.
        nonlinearity: `"tanh"` or `"relu"`.
        bias: Whether the layers have biases.
        batch_first: Whether the input and output are `[B,T,*]` instead of `[T,B,*]`.
        dropout: The dropout probability between layers, in training.
        bidirectional: Whether each layer also runs in reverse.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> rnn = fastmc.nn.RNN(4, 6, nonlinearity="relu")
        >>> rnn.load_state_dict(torch.nn.RNN(4, 6).state_dict())
        <All keys matched successfully>
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        mode, options = f"RNN_{nonlinearity.upper()}", (num_layers, bias, batch_first, dropout, bidirectional)
        torch.nn.RNNBase.__init__(self, mode, input_size, hidden_size, *options, 0, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(
        self, input: Any, hx: Tensor | None = None, *, mask: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """Run all the layers over a padded, unbatched or packed input.

        Args:
            input: The sequences, as for `GRU.forward`.
            hx: The initial state, as for `GRU.forward`.
            mask: The positions to keep, as for `GRU.forward`.
            reset: The steps that start a new sequence, as for `GRU.forward`.

        Returns:
            The pair `(output, h_n)`, as for `GRU.forward`.

        Example:
            >>> import torch
            >>> import fastmc
            >>> output, h_n = fastmc.nn.RNN(4, 6, batch_first=True)(torch.randn(2, 5, 4), mask=torch.tensor([5, 3]))
            >>> output.shape, h_n.shape
            (torch.Size([2, 5, 6]), torch.Size([1, 2, 6]))
        """
        output, h_n = self._run(input, hx, None, mask, reset)
        return output, h_n

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any
