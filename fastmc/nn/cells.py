"""Replacements for torch's recurrent cells."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastmc import private
from fastmc.nn import shortcuts
from fastmc.ops.recurrent_cell import recurrent_cell

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _step(module: torch.nn.RNNCellBase, name: str, cell: str, input: Tensor, h0: Any, c0: Any) -> Sequence[Tensor]:
    if outputs := shortcuts.take(module, input, h0 if c0 is None else (h0, c0)):
        return outputs
    weights = private.read_attributes(module, _WEIGHTS)
    if isinstance(input, Tensor) and input.dim() == 1:
        batched = [x.unsqueeze(0) if isinstance(x, Tensor) else x for x in (input, h0, c0)]
        return [y.squeeze(0) for y in recurrent_cell(*batched, *weights, cell, name)]
    return shortcuts.run(module, recurrent_cell, (input, h0, c0, *weights, cell, name))


class GRUCell(torch.nn.GRUCell):
    """A subclass of `torch.nn.GRUCell` whose step is one fused call. The constructor and the `state_dict` are torch's.

    To run a cell over many steps, `fastmc.scan` or `fastmc.nn.GRU` is much faster than a loop.

    Args:
        input_size: The width `I` of the input.
        hidden_size: The width `H` of the state.
        bias: Whether the cell has biases.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> h = fastmc.nn.GRUCell(4, 6)(torch.randn(3, 4))
        >>> h.shape
        torch.Size([3, 6])
    """

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Take one step. An unbatched call leaves `B` out of every shape.

        Args:
            input: The step's input, `[B,I]`.
            hx: The state, `[B,H]`. The default is zeros.

        Returns:
            The next state, in the form of `hx`.

        Example:
            >>> import torch
            >>> import fastmc
            >>> cell, state = fastmc.nn.GRUCell(4, 6), None
            >>> for x in torch.randn(5, 3, 4):
            ...     state = cell(x, state)
            >>> state.shape
            torch.Size([3, 6])
        """
        return _step(self, "GRUCell", "gru", input, hx, None)[0]

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any


class LSTMCell(torch.nn.LSTMCell):
    """A subclass of `torch.nn.LSTMCell` whose step is one fused call. The constructor and the `state_dict` are torch's.

    To run a cell over many steps, `fastmc.scan` or `fastmc.nn.LSTM` is much faster than a loop.

    Args:
        input_size: The width `I` of the input.
        hidden_size: The width `H` of the state.
        bias: Whether the cell has biases.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> h, c = fastmc.nn.LSTMCell(4, 6)(torch.randn(3, 4))
        >>> h.shape
        torch.Size([3, 6])
    """

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Take one step. An unbatched call leaves `B` out of every shape.

        Args:
            input: The step's input, `[B,I]`.
            hx: The state `(h, c)`, each `[B,H]`. The default is zeros.

        Returns:
            The next state, in the form of `hx`.

        Example:
            >>> import torch
            >>> import fastmc
            >>> cell, state = fastmc.nn.LSTMCell(4, 6), None
            >>> for x in torch.randn(5, 3, 4):
            ...     state = cell(x, state)
            >>> state[0].shape
            torch.Size([3, 6])
        """
        if hx is not None and (len(hx) != 2 or hx[0] is None or hx[1] is None):
            raise TypeError(f"LSTMCell: hx is a {type(hx).__name__} of {len(hx)}, but must be a pair of tensors (h, c)")
        h0, c0 = (None, None) if hx is None else hx
        h, c = _step(self, "LSTMCell", "lstm", input, h0, c0)
        return h, c

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any


class RNNCell(torch.nn.RNNCell):
    """A subclass of `torch.nn.RNNCell` whose step is one fused call. The constructor and the `state_dict` are torch's.

    To run a cell over many steps, `fastmc.scan` or `fastmc.nn.RNN` is much faster than a loop.

    Args:
        input_size: The width `I` of the input.
        hidden_size: The width `H` of the state.
        bias: Whether the cell has biases.
        nonlinearity: `"tanh"` or `"relu"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> h = fastmc.nn.RNNCell(4, 6)(torch.randn(3, 4))
        >>> h.shape
        torch.Size([3, 6])
    """

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Take one step. An unbatched call leaves `B` out of every shape.

        Args:
            input: The step's input, `[B,I]`.
            hx: The state, `[B,H]`. The default is zeros.

        Returns:
            The next state, in the form of `hx`.

        Example:
            >>> import torch
            >>> import fastmc
            >>> cell, state = fastmc.nn.RNNCell(4, 6), None
            >>> for x in torch.randn(5, 3, 4):
            ...     state = cell(x, state)
            >>> state.shape
            torch.Size([3, 6])
        """
        return _step(self, "RNNCell", f"rnn_{self.nonlinearity}", input, hx, None)[0]

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any
