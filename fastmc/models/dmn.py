"""`DMN`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import nn, tracing
from fastmc.exporting.cells import gru_cell
from fastmc.models.ids import check_ids, check_sizes
from fastmc.ops.arguments import check_choice

INITS = ("matching", "glorot")

_OPEN_LOGIT, _LEVEL_WEIGHT = 2.0, 0.1


class DMNOutput(NamedTuple):
    answer_logits: Tensor  # [B, answer_length, answer_size]
    gate_logits: Tensor  # [B, passes, facts]: -1e4 in the padding; the end-of-passes fact, if any, is last
    passes: Tensor  # [B]: how many passes made the memory that was answered from


class DMN(torch.nn.Module):
    """The Dynamic Memory Network of Kumar et al. 2016 ("dmn") or of Xiong et al. 2016 ("dmn+").

    Word ids are below `vocab_size`, and 0 pads on the right. An answer is `answer_length` ids below
    `answer_size`. With `end_of_passes`, a learned fact follows each story, and the first later pass to
    prefer it ends the reading; `gate_loss` trains that choice.

    With `init="matching"` the weights start by matching facts with the question, which learns most tasks
    soonest. "glorot" has no such bias, and finds chains of facts that the other misses.
    """

    def __init__(
        self,
        vocab_size: int,
        answer_size: int,
        *,
        hidden_size: int = 80,
        passes: int = 3,
        variant: str = "dmn+",
        answer_length: int = 1,
        end_of_passes: bool = False,
        dropout: float = 0.1,
        init: str = "matching",
    ) -> None:
        super().__init__()
        check_choice("DMN", "init", init, INITS)
        check_sizes("DMN", vocab_size=vocab_size, answer_size=answer_size, answer_length=answer_length)
        size, original = hidden_size, variant == "dmn"
        self.variant, self.answer_size, self.answer_length = variant, answer_size, answer_length
        self.memory = nn.EpisodicMemory(size, passes, variant)
        self.embedding = torch.nn.Embedding(vocab_size, size, padding_idx=0)
        self.story_rnn = nn.GRU(size, size, batch_first=True, bidirectional=not original)
        self.question_rnn = nn.GRU(size, size, batch_first=True)
        self.end_fact = torch.nn.Parameter(torch.zeros(size)) if end_of_passes else None
        self.dropout = torch.nn.Dropout(dropout)
        if original:
            self.answer_cell = torch.nn.GRUCell(answer_size + size, size)
            self.answer = torch.nn.Linear(size, answer_size)
        else:
            self.answer = torch.nn.Linear(2 * size, answer_length * answer_size)
        if init == "glorot":
            self._start_from_glorot()
        else:
            self._start_by_matching()

    def forward(self, story: Tensor, question: Tensor, *, passes: Tensor | None = None) -> DMNOutput:
        """`story` is [B,sentences,words] and `question` [B,words].

        `passes` [B] sets where each story's reading ends, as supervised training does.
        """
        check_ids("DMN", story=(story, "[B,sentences,words]"), question=(question, "[B,words]"))
        facts, mask = self._read_words(story) if self.variant == "dmn" else self._read_sentences(story)
        query = self.question_rnn(self.embedding(question), mask=question != 0)[1][0]
        if self.end_fact is not None:
            facts = torch.cat([facts, self.end_fact.to(facts.dtype).expand(facts.shape[0], 1, -1)], 1)
            mask = F.pad(mask, (0, 1), value=True)
        memories, gate_logits = self.memory(facts, query, mask, return_memories=True)
        passes = self._passes_made(gate_logits) if passes is None else passes.clamp(1, memories.shape[1])
        memory = memories.gather(1, (passes - 1)[:, None, None].expand_as(memories[:, :1])).squeeze(1)
        return DMNOutput(self._answer(memory, query), gate_logits, passes)

    def gate_loss(self, gate_logits: Tensor, story: Tensor, supports: Tensor) -> Tensor:
        """Each story's cross-entropy [B] between its passes and its supporting sentences, in order.

        `supports` [B,K] counts sentences from 1, and 0 pads. The pass after the last of them should
        choose the end-of-passes fact. A story with no supports has no loss.
        """
        _, passes, facts = gate_logits.shape
        count = (supports != 0).sum(1, keepdim=True)
        target = F.pad(supports, (0, passes))[:, :passes] - 1
        if self.variant == "dmn":
            lengths = (story != 0).sum(2)
            target = torch.where(_one_sentence(lengths) & (target == 0), lengths[:, :1] - 1, target)
        if self.end_fact is not None:
            target = target.masked_fill((torch.arange(passes, device=count.device) == count) & (count > 0), facts - 1)
        loss = F.cross_entropy(gate_logits.mT, target, ignore_index=-1, reduction="none")
        if self.variant == "dmn":
            # Cross-entropy leaves the logits' level free, but sigmoid gates need it where only the best is open.
            loss = loss + _LEVEL_WEIGHT * (gate_logits.logsumexp(2) - _OPEN_LOGIT).square() * (target >= 0)
        return loss.sum(1)

    def _start_from_glorot(self) -> None:
        for name, value in self.named_parameters():
            if value.dim() == 2 and name != "embedding.weight":
                for block in value.detach().split(self.embedding.embedding_dim):  # one for each gate
                    torch.nn.init.xavier_normal_(block)

    @torch.no_grad()
    def _start_by_matching(self) -> None:
        """Torch's defaults shrink a fact about threefold at each layer, and training then stalls at the prior."""
        size, memory = self.embedding.embedding_dim, self.memory
        story, question = dict(self.story_rnn.named_parameters()), dict(self.question_rnn.named_parameters())
        keep = slice(size, 2 * size)  # the rows of the GRU gate that keeps the old state
        memory.episode.weight_ih.mul_(2.5)
        if self.variant == "dmn":
            memory.gate_hidden.weight *= 3
            memory.gate_out.weight *= 2
            story["bias_ih_l0"][keep] += 1
            self.question_rnn.load_state_dict(story)  # equal words start with equal states
            memory.update.get_parameter("weight_ih").mul_(2.5)
            memory.episode.get_parameter("bias_ih")[keep] -= 2
            self.answer_cell.weight_ih *= 2.5
            self.answer_cell.bias_ih[keep] += 1
            return
        for layer in (*memory.update.children(), self.answer):
            layer.get_parameter("weight").mul_(2.5)
        # A fact starts as its own sentence, the question as a bag of words, and a gate as their dot product.
        self.embedding.weight *= 0.6
        story["weight_ih_l0_reverse"].copy_(story["weight_ih_l0"].mul_(1.7))
        question["weight_ih_l0"].copy_(story["weight_ih_l0"])[: 2 * size] *= 0.3
        for bias, shift in ((story["bias_ih_l0"], -2), (story["bias_ih_l0_reverse"], -2), (question["bias_ih_l0"], 2)):
            bias[keep] += shift
        memory.gate_hidden.weight.mul_(0.3).diagonal().add_(1)
        memory.gate_out.weight.fill_(0.5 * size**-0.5)

    def _read_words(self, story: Tensor) -> tuple[Tensor, Tensor]:
        """One GRU over all the words. A fact is its state at a sentence's end, or at each word of a lone sentence."""
        _, sentences, width = story.shape
        words, lengths = story.flatten(1), (story != 0).sum(2)
        states = self.story_rnn(self.dropout(self.embedding(words)), mask=words != 0)[0]
        slots = torch.arange(tracing.larger(sentences, width), device=story.device)
        lengths = F.pad(lengths, (0, slots.shape[0] - sentences))
        lone = _one_sentence(lengths)
        mask = torch.where(lone, lengths[:, :1] - slots, lengths) > 0
        position = torch.where(lone, slots, slots * width + lengths - 1) * mask
        return states.gather(1, position[:, :, None].expand(-1, -1, states.shape[2])), mask

    def _read_sentences(self, story: Tensor) -> tuple[Tensor, Tensor]:
        """Position-encoded sentences, fused by a GRU in both directions."""
        lengths, size = (story != 0).sum(2, keepdim=True), self.embedding.embedding_dim
        words = self.embedding(story)
        # Word j of M has the weight (1 - j/M) - (d/D)(1 - 2j/M) in feature d of D: two weighted sums.
        place = torch.arange(1, story.shape[2] + 1, device=story.device, dtype=words.dtype) / lengths.clamp(min=1)
        plain, tilted = (torch.stack([1 - place, 1 - 2 * place], 2) * (story != 0)[:, :, None] @ words).unbind(2)
        sentences = plain - tilted * (torch.arange(1, size + 1, device=story.device, dtype=words.dtype) / size)
        mask = lengths.squeeze(2) > 0
        onward, back = self.story_rnn(self.dropout(sentences), mask=mask)[0].chunk(2, 2)
        return onward + back, mask

    def _passes_made(self, gate_logits: Tensor) -> Tensor:
        batch, passes, facts = gate_logits.shape
        if self.end_fact is None:
            return torch.full((batch,), passes, dtype=torch.int64, device=gate_logits.device)
        ends = gate_logits[:, 1:].argmax(2) == facts - 1
        return 1 + (ends.long().cumsum(1) == 0).sum(1)

    def _answer(self, memory: Tensor, query: Tensor) -> Tensor:
        if self.variant != "dmn":
            together: Tensor = self.answer(self.dropout(torch.cat([memory, query], 1)))
            return together.view(-1, self.answer_length, self.answer_size)
        state, previous, logits = self.dropout(memory), memory.new_zeros(memory.shape[0], self.answer_size), []
        for _ in range(self.answer_length):
            state = self._answer_step(torch.cat([previous, query], 1), state)
            logits.append(self.answer(state))
            previous = logits[-1].softmax(1)
        return torch.stack(logits, 1)

    def _answer_step(self, input: Tensor, state: Tensor) -> Tensor:
        cell = self.answer_cell
        if tracing.exporter():
            return gru_cell(input, state, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
        following: Tensor = cell(input, state)
        return following


def _one_sentence(lengths: Tensor) -> Tensor:
    return lengths.sum(1, keepdim=True) == lengths[:, :1]
