"""The episodic memory module of Dynamic Memory Networks."""

from typing import TYPE_CHECKING, get_args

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
    """The episodic memory of Dynamic Memory Networks, which makes several attention passes over a story's facts.

    The memory starts as the question. Each pass then computes:

        logits  = gate_out(tanh(gate_hidden(features(facts, question, memory))))

        # variant="dmn": one GRU cell updates the memory in every pass
        episode = gated_gru(facts, sigmoid(logits), mode="dmn")
        memory  = update(episode, memory)

        # variant="dmn+": each pass has its own linear layer
        episode = gated_gru(facts, softmax(logits), mode="agru")
        memory  = relu(update[pass]([memory; episode; question]))

    The features of a fact are its products with the question and the memory, and its absolute differences from them.
    `"dmn"` adds the three vectors themselves and two bilinear scores.

    The kernels read the weights of the layers inside this module without calling those layers. So hooks on them do not
    run, but parametrizations work.

    Args:
        hidden_size: The width `H` of the facts, the question and the memory.
        passes: The number of passes over the facts.
        variant: `"dmn"` or `"dmn+"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> episodic = fastmc.nn.EpisodicMemory(8, passes=2, variant="dmn+")
        >>> len(episodic.update)  # one layer for each pass
        2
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
        size, is_dmn = hidden_size, variant == "dmn"
        self.gate_hidden = torch.nn.Linear(7 * size + 2 if is_dmn else 4 * size, size, device=device, dtype=dtype)
        self.gate_out = torch.nn.Linear(size, 1, device=device, dtype=dtype)
        self.episode = GatedGRU(size, size, mode="dmn" if is_dmn else "agru", device=device, dtype=dtype)
        if is_dmn:
            self.bilinear = empty_parameter(size, size, device=device, dtype=dtype)
            self.update = torch.nn.GRUCell(size, size, device=device, dtype=dtype)
        else:
            layers = [torch.nn.Linear(3 * size, size, device=device, dtype=dtype) for _ in range(passes)]
            self.update = torch.nn.ModuleList(layers)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw `bilinear` afresh, if the variant has it. The layers inside have their own `reset_parameters`."""
        if self.variant == "dmn":
            torch.nn.init.normal_(self.bilinear, std=1 / self.hidden_size)

    def forward(
        self, facts: Tensor, question: Tensor, mask: Tensor | None = None, *, return_memories: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Run all the passes.

        Args:
            facts: The encoded facts of each story, `[B,T,H]`.
            question: The encoded question, `[B,H]`.
            mask: Either a bool or integer `[B,T]` mask, where nonzero keeps a position, or integer lengths `[B]`.
            return_memories: Whether to return the memory after every pass instead of only after the last.

        Returns:
            The pair `(memory, logits)`. The memory is `[B,H]`, or `[B,passes,H]` with `return_memories=True`. The
            gates' logits are `[B,passes,T]`. They are -1e4 at padded facts, so that a loss on the gates stays finite.

        Example:
            >>> import torch
            >>> import fastmc
            >>> episodic = fastmc.nn.EpisodicMemory(8, passes=3)
            >>> memory, logits = episodic(torch.randn(2, 5, 8), torch.randn(2, 8), torch.tensor([5, 3]))
            >>> memory.shape, logits.shape
            (torch.Size([2, 8]), torch.Size([2, 3, 5]))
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

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, passes={self.passes}, variant={self.variant!r}"
