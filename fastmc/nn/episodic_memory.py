"""The episodic memory module of Dynamic Memory Networks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast, get_args

import torch
from torch import Tensor

from fastmc import private, user_code
from fastmc.backends.calls import MemoryVariant
from fastmc.cells import CellWeights
from fastmc.nn.factory import Device, empty_parameter
from fastmc.nn.gated_gru import GatedGRU
from fastmc.ops.episodic_memory import Linear, episodic_memory
from fastmc.reference.episodic_memory import PADDING_SCORE, features
from fastmc.reference.masks import kept, masked_softmax
from fastmc.runtime.arguments import Arguments, check_choice, check_positive

VARIANTS = get_args(MemoryVariant)


def _cell_weights(cell: torch.nn.GRUCell | GatedGRU) -> CellWeights:
    return CellWeights(weight_ih=cell.weight_ih, weight_hh=cell.weight_hh, bias_ih=cell.bias_ih, bias_hh=cell.bias_hh)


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

    The kernels run all the passes in one call, and read the weights of the layers inside this module. If one of those
    layers has hooks, or is pruned, wrapped or replaced, the module calls each layer instead, which is slower.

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
        run = self._call_layers if self._has_user_code() else self._run_kernels
        memories, logits = run(facts, question, mask)
        return memories if return_memories else memories[:, -1].clone(memory_format=torch.contiguous_format), logits

    def _has_user_code(self) -> bool:
        parts, linear = private.children(self), torch.nn.Linear
        updates = (
            [(parts["update"], torch.nn.GRUCell)] if self.variant == "dmn" else [(x, linear) for x in parts["update"]]
        )
        layers = [(parts["gate_hidden"], linear), (parts["gate_out"], linear), (parts["episode"], GatedGRU), *updates]
        return any(user_code.skipped_code(layer, stock) for layer, stock in layers)

    def _call_layers(self, facts: Tensor, question: Tensor, mask: Tensor | None) -> Sequence[Tensor]:
        check, is_dmn, update = (
            Arguments("EpisodicMemory", "facts", facts),
            self.variant == "dmn",
            cast(Any, self.update),
        )
        batch, steps, size = check.sequence("facts", facts, "[B,T,H]").shape
        check.required("question", question, (batch, size), "one question for each story")
        keep = kept(check.padding("mask", mask, batch, steps), facts, "EpisodicMemory: mask")
        facts, memory, memories, logits = torch.where(keep.unsqueeze(2), facts, 0), question, [], []
        for index in range(self.passes):
            hidden = self.gate_hidden(features(facts, question, memory, self.bilinear if is_dmn else None)).tanh()
            scores = torch.where(keep, self.gate_out(hidden).squeeze(2), PADDING_SCORE)
            episode = self.episode(facts, scores.sigmoid() if is_dmn else masked_softmax(scores, keep, 1), mask=keep)
            memory = (
                update(episode, memory) if is_dmn else update[index](torch.cat([memory, episode, question], 1)).relu()
            )
            memories.append(memory)
            logits.append(scores)
        return torch.stack(memories, 1), torch.stack(logits, 1)

    def _run_kernels(self, facts: Tensor, question: Tensor, mask: Tensor | None) -> Sequence[Tensor]:
        update, bilinear = self.update, None
        update_weights: CellWeights | Linear
        if isinstance(update, torch.nn.ModuleList):
            weights, biases = zip(*[(layer.weight, layer.bias) for layer in update], strict=True)
            update_weights = Linear(torch.cat(weights), torch.cat(biases))
        else:
            update_weights, bilinear = _cell_weights(update), self.bilinear
        gate_hidden, gate_out = self.gate_hidden, self.gate_out
        return episodic_memory(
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

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, passes={self.passes}, variant={self.variant!r}"
