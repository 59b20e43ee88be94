"""The episodic memory module of Dynamic Memory Networks."""

from typing import get_args

import torch
from torch import Tensor

from fastmc.backends.calls import MemoryVariant
from fastmc.nn.factory import Device, empty_parameter
from fastmc.nn.gated_gru import GatedGRU
from fastmc.ops.arguments import check_choice, check_positive
from fastmc.ops.episodic_memory import Linear, episodic_memory
from fastmc.ops.recurrent import Weights

VARIANTS = get_args(MemoryVariant)


def _cell_weights(cell: torch.nn.GRUCell | GatedGRU) -> Weights:
    return Weights(weight_ih=cell.weight_ih, weight_hh=cell.weight_hh, bias_ih=cell.bias_ih, bias_hh=cell.bias_hh)


class EpisodicMemory(torch.nn.Module):
    """The Dynamic Memory Network's passes over the facts.

    A pass scores each fact against the question and the memory, runs a gated GRU over the facts, and
    updates the memory from its last state. "dmn" has sigmoid gates and one GRU cell for the update;
    "dmn+" has softmax gates and a ReLU layer for each pass.
    """

    update: torch.nn.GRUCell | torch.nn.ModuleList

    def __init__(
        self,
        hidden_size: int,
        passes: int = 3,
        variant: str = "dmn",
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_size = check_positive("EpisodicMemory", "hidden_size", hidden_size)
        passes = check_positive("EpisodicMemory", "passes", passes)
        check_choice("EpisodicMemory", "variant", variant, VARIANTS)
        self.hidden_size, self.passes, self.variant = hidden_size, passes, variant
        size, original = hidden_size, variant == "dmn"
        self.gate_hidden = torch.nn.Linear(7 * size + 2 if original else 4 * size, size, device=device, dtype=dtype)
        self.gate_out = torch.nn.Linear(size, 1, device=device, dtype=dtype)
        self.episode = GatedGRU(size, size, mode="dmn" if original else "agru", device=device, dtype=dtype)
        if original:
            self.bilinear = empty_parameter(size, size, device=device, dtype=dtype)
            self.update = torch.nn.GRUCell(size, size, device=device, dtype=dtype)
        else:
            layers = [torch.nn.Linear(3 * size, size, device=device, dtype=dtype) for _ in range(passes)]
            self.update = torch.nn.ModuleList(layers)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset this module's own parameter; each layer resets its own."""
        if self.variant == "dmn":
            torch.nn.init.normal_(self.bilinear, std=1 / self.hidden_size)

    def forward(
        self, facts: Tensor, question: Tensor, mask: Tensor | None = None, *, return_memories: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The memory [B,H] and the gates' logits [B,passes,T], which are -1e4 in the padding.

        `facts` is [B,T,H] and `question` [B,H]. With `return_memories`, the memory after each pass
        comes back, as [B,passes,H].
        """
        update, bilinear = self.update, None
        update_weights: Weights | Linear
        if isinstance(update, torch.nn.ModuleList):
            weights, biases = zip(*[(layer.weight, layer.bias) for layer in update], strict=True)
            update_weights = Linear(torch.cat(weights), torch.cat(biases))
        else:
            update_weights, bilinear = _cell_weights(update), self.bilinear
        gate_hidden, gate_out = self.gate_hidden, self.gate_out
        memories, logits = episodic_memory(
            facts,
            question,
            mask,
            variant=self.variant,
            passes=self.passes,
            gate_hidden=Linear(gate_hidden.weight, gate_hidden.bias),
            gate_out=Linear(gate_out.weight, gate_out.bias),
            bilinear=bilinear,
            episode=_cell_weights(self.episode),
            update=update_weights,
        )
        return memories if return_memories else memories[:, -1].clone(memory_format=torch.contiguous_format), logits

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, passes={self.passes}, variant={self.variant!r}"
