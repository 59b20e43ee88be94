"""A GRU or LSTM module run by torch's own kernels, for GPUs and `proj_size`.

A state is h, and for an LSTM c, each [layers * directions, B, *]. An empty one starts from zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import RNNBase
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastmc.ops.arguments import autocast_dtype


def _initial(module: RNNBase, input: Tensor, batch: int, state: Sequence[Tensor]) -> list[Tensor]:
    if state:
        return [x.to(input.dtype).contiguous() for x in state]
    count = module.num_layers * (2 if module.bidirectional else 1)
    sizes = [module.proj_size or module.hidden_size, module.hidden_size][: 2 if module.mode == "LSTM" else 1]
    return [input.new_zeros((count, batch, size)) for size in sizes]


def _call(module: RNNBase, inputs: Sequence[Tensor], state: list[Tensor], *layout: bool) -> tuple[Tensor, list[Tensor]]:
    if not torch.compiler.is_compiling():
        module._update_flat_weights()  # keeps replaced weights in the one buffer that cuDNN wants
    weights = [getattr(module, name) for name in module._flat_weights_names]
    if weights[0].device != inputs[0].device:
        raise ValueError(f"{module.mode}: input is on {inputs[0].device}, but the weights are on {weights[0].device}")
    if weights[0].dtype != inputs[0].dtype and autocast_dtype(inputs[0]) is None:
        raise TypeError(f"{module.mode}: input has dtype {inputs[0].dtype}, but the weights need {weights[0].dtype}")
    options = module.bias, module.num_layers, module.dropout, module.training, module.bidirectional
    kernel: Any = torch.lstm if module.mode == "LSTM" else torch.gru
    output, *final = kernel(*inputs, state if module.mode == "LSTM" else state[0], weights, *options, *layout)
    return output, final


def _permuted(state: list[Tensor], order: Tensor | None) -> list[Tensor]:
    return state if order is None else [x.index_select(1, order) for x in state]


def run_padded(module: RNNBase, input: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Over every step of `input` [B,T,I]."""
    return _call(module, [input], _initial(module, input, input.shape[0], state), True)


def run_packed(module: RNNBase, input: PackedSequence, state: Sequence[Tensor]) -> tuple[PackedSequence, list[Tensor]]:
    data, sizes, order, inverse = input
    output, final = _call(module, [data, sizes], _permuted(_initial(module, data, int(sizes[0]), state), order))
    return PackedSequence(output, sizes, order, inverse), _permuted(final, inverse)


def run_masked(module: RNNBase, input: Tensor, state: Sequence[Tensor], valid: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Over the steps of `input` [B,T,I] that `valid` [B,T] keeps. Packing reads the lengths, so this syncs."""
    batch, steps, _ = input.shape
    if steps == 0:
        input, valid = F.pad(input, (0, 0, 0, 1)), F.pad(valid, (0, 1))
    initial, lengths, valid = _initial(module, input, batch, state), valid.sum(1), valid.unsqueeze(2)
    if batch == 0:
        output, final = run_padded(module, input, initial)
        return output[:, :steps], final

    # Packing takes neither gaps nor empty samples: move the kept steps to the front, and give an
    # empty sample one step of zeros, whose results are thrown away.
    order = valid.logical_not().argsort(dim=1, stable=True)
    compact = torch.where(valid, input, 0).take_along_dim(order, 1)
    packed = pack_padded_sequence(compact, lengths.clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
    packed, final = run_packed(module, packed, initial)
    output = pad_packed_sequence(packed, batch_first=True, total_length=input.shape[1])[0]
    output = torch.where(valid, output.take_along_dim(order.argsort(1), 1), 0)
    started = (lengths > 0).unsqueeze(1)
    final = [torch.where(started, new, old.to(new.dtype)) for new, old in zip(final, initial, strict=True)]
    return output[:, :steps], final
