"""`EpisodicMemory`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.backends.calls import GateScores
from fastmc.nn.factory import Device, empty_parameter
from fastmc.nn.gated_gru import GatedGRU
from fastmc.ops.arguments import Arguments, check_choice, check_positive
from fastmc.ops.gate_scores import gate_scores
from fastmc.reference.masks import kept, masked_softmax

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
        valid = kept(check.padding("mask", mask, batch, length), facts, "EpisodicMemory: mask")

        # Memories stay in the parameters' dtype, which may be wider than that of the facts.
        memory = question = question.to(self.gate_out.weight.dtype)
        score = self._scorer(check, facts, question, valid)
        memories, logits = [], []
        for index in range(self.passes):
            scores = score(memory)
            gate = scores.sigmoid() if self.variant == "dmn" else masked_softmax(scores, valid, 1)
            episode = self.episode(facts, gate, mask=valid).to(question.dtype)
            if isinstance(self.update, torch.nn.ModuleList):
                memory = self.update[index](torch.cat([memory, episode, question], 1)).relu()
            else:
                memory = self.update(episode, memory)
            memories.append(memory)
            logits.append(scores)
        return (torch.stack(memories, 1) if return_memories else memory).to(facts.dtype), torch.stack(logits, 1)

    def _scorer(self, check: Arguments, facts: Tensor, question: Tensor, valid: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from the memory to the facts' scores, with what no pass changes worked out once."""
        size = self.hidden_size
        columns = 7 * size + 2 if self.variant == "dmn" else 4 * size
        why = "the shape that the module was built with"
        weight = check.required("gate_hidden.weight", self.gate_hidden.weight, (size, columns), why)
        bias = check.required("gate_hidden.bias", self.gate_hidden.bias, (size,), why)
        weight_out = check.required("gate_out.weight", self.gate_out.weight, (1, size), why).squeeze(0)
        bias_out = check.required("gate_out.bias", self.gate_out.bias, (1,), why)
        if self.variant == "dmn+":
            rest = weight, bias.expand(facts.shape[0], size), weight_out, bias_out, None, None, None
            return lambda memory: gate_scores(GateScores(facts, question, memory, valid, *rest))

        # The features are c, m, q, the four pairs, c.Wq and c.Wm. Those of m and q are one row per story.
        on_facts, on_memory, on_question, on_pairs, on_match = weight.split([size, size, size, 4 * size, 2], 1)
        question_offset, question_key = F.linear(question, on_question, bias), F.linear(question, self.bilinear)

        def score(memory: Tensor) -> Tensor:
            offset = torch.addmm(question_offset, memory, on_memory.T)
            keys = torch.stack([question_key, F.linear(memory, self.bilinear)], 1)
            rest = on_pairs, offset, weight_out, bias_out, on_facts, on_match, keys
            return gate_scores(GateScores(facts, question, memory, valid, *rest))

        return score

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, passes={self.passes}, variant={self.variant!r}"
