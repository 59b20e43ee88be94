"""`EpisodicMemory`."""

from typing import Any

import torch
from torch import Tensor

from fastmc.backends import calls
from fastmc.nn.factory import Device, empty_parameter
from fastmc.nn.gated_gru import GatedGRU
from fastmc.ops.arguments import Arguments, check_choice, check_positive
from fastmc.ops.episodic_memory import episodic_memory

VARIANTS = ("dmn", "dmn+")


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
        check_positive("EpisodicMemory", "hidden_size", hidden_size)
        check_positive("EpisodicMemory", "passes", passes)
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
        check = Arguments("EpisodicMemory", "facts", facts)
        facts = check.sequence("facts", facts, "[B,T,H]")
        batch, length, _ = facts.shape
        check.shaped("facts", facts, (batch, length, self.hidden_size), "the module's hidden_size")
        question = check.required("question", question, (batch, self.hidden_size), "one question for each story")
        call = self._call(check, facts, question, check.padding("mask", mask, batch, length))
        memories, logits = episodic_memory(call)
        return memories if return_memories else memories[:, -1].contiguous(), logits

    def _call(self, check: Arguments, facts: Tensor, question: Tensor, mask: Tensor | None) -> calls.EpisodicMemory:
        def checked(layer: torch.nn.Module, prefix: str, **shapes: tuple[int, ...]) -> list[Any]:
            why = "the shape that the module was built with"
            return [check.required(prefix + name, getattr(layer, name), shape, why) for name, shape in shapes.items()]

        def linear(layer: torch.nn.Module, name: str, outputs: int, inputs: int) -> list[Any]:
            return checked(layer, f"{name}.", weight=(outputs, inputs), bias=(outputs,))

        def cell(layer: torch.nn.Module, name: str, rows: int) -> list[Any]:
            return checked(
                layer, f"{name}.", weight_ih=(rows, size), weight_hh=(rows, size), bias_ih=(rows,), bias_hh=(rows,)
            )

        size, original = self.hidden_size, self.variant == "dmn"
        fields = linear(self.gate_hidden, "gate_hidden", size, 7 * size + 2 if original else 4 * size)
        fields += linear(self.gate_out, "gate_out", 1, size)
        if isinstance(self.update, torch.nn.ModuleList):
            layers = [linear(self.update[index], f"update.{index}", size, 3 * size) for index in range(self.passes)]
            weight, bias = (torch.cat([layer[part] for layer in layers]) for part in range(2))
            fields += [None, *cell(self.episode, "episode", 2 * size), weight, None, bias, None]
        else:
            fields += checked(self, "", bilinear=(size, size))
            fields += [*cell(self.episode, "episode", 3 * size), *cell(self.update, "update", 3 * size)]
        fields.append(self.passes)
        return calls.EpisodicMemory(facts, question, mask, *fields)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, passes={self.passes}, variant={self.variant!r}"
