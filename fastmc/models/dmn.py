"""The Dynamic Memory Network, which answers a question about a short story."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import cells, nn, tracing
from fastmc.cells import CellWeights
from fastmc.models.ids import check_ids, check_sizes
from fastmc.ops.scan import scan
from fastmc.runtime.arguments import check_choice

INITS = ("matching", "glorot")

# With sigmoid gates, `gate_loss` pulls the logsumexp of each pass's logits towards this target, with this weight.
_LOGSUMEXP_TARGET, _LOGSUMEXP_WEIGHT = 2.0, 0.1
_LONG_ANSWER = 6  # For fewer words, recording the cell for `scan` would take longer than the loop.


class DMNOutput(NamedTuple):
    """The result of calling a `DMN` model.

    Attributes:
        answer_logits: The logits `[B,answer_length,answer_size]` of each word of the answer.
        gate_logits: Each pass's score for each fact `[B,passes,facts]`, which is -1e4 in the padding. `facts` is
            the number of sentences for `"dmn+"`, and the larger of the story's last two sizes for `"dmn"`.
            The end-of-passes fact, if there is one, adds a last column.
        passes: The number of passes `[B]` that built the memory from which each answer was read.

    Example:
        >>> import torch
        >>> from fastmc.models import DMN
        >>> output = DMN(20, 5, hidden_size=8)(torch.tensor([[[3, 4], [5, 6]]]), torch.tensor([[7, 3]]))
        >>> output.gate_logits.shape, output.passes
        (torch.Size([1, 3, 2]), tensor([3]))
    """

    answer_logits: Tensor
    gate_logits: Tensor
    passes: Tensor


class DMN(torch.nn.Module):
    """The Dynamic Memory Network, which answers a question about a story in several passes over its facts.

    The model reads integer ids, padded on the right with 0. A fact is an encoded sentence. For `"dmn"`, a story of
    one sentence has a fact for each word instead.

    `"dmn"` takes its facts from a GRU's state at each sentence's end. It has sigmoid gates, one GRU cell to update the
    memory, and a GRU that writes the answer from the memory, its previous word and the question. `"dmn+"` runs
    position-encoded sentences through a bidirectional GRU. It has softmax gates, a ReLU layer for each pass's update,
    and a linear layer for each word of the answer.

    Args:
        vocab_size: The number of word ids, including the padding id.
        answer_size: The number of ids that an answer's words are chosen from.
        hidden_size: The width of the embeddings, the facts and the memory.
        passes: The number of passes over the facts.
        variant: `"dmn"` for the network of Kumar et al. 2016, or `"dmn+"` for that of Xiong et al. 2016.
        answer_length: The number of words in an answer.
        end_of_passes: Whether a learned fact follows each story. If a pass after the first scores that fact
            highest, the answer is read from the memory before that pass. `gate_loss` trains this choice. All
            passes are still computed, so shapes stay static.
        dropout: The probability of dropping a feature of the story's embeddings or of the answer module's input.
        init: The initial weights. `"matching"` starts by matching facts with the question, which learns most
            tasks soonest. `"glorot"` has no such bias, and finds chains of facts that the other misses.

    Example:
        >>> import torch
        >>> from fastmc.models import DMN
        >>> model = DMN(20, 5, hidden_size=8)
        >>> story, question = torch.randint(1, 20, (2, 6, 4)), torch.randint(1, 20, (2, 3))
        >>> model(story, question).answer_logits.shape
        torch.Size([2, 1, 5])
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
            self._init_glorot()
        else:
            self._init_matching()

    def forward(self, story: Tensor, question: Tensor, *, passes: Tensor | None = None) -> DMNOutput:
        """Answer each question from its story.

        Args:
            story: The story's word ids `[B,sentences,words]`.
            question: The question's word ids `[B,words]`.
            passes: The number of passes `[B]` after which to read each answer, for supervised training. By default
                the end-of-passes fact decides, and a model without one uses all its passes.

        Returns:
            A `DMNOutput` with `answer_logits` `[B,answer_length,answer_size]`, `gate_logits` `[B,passes,facts]`
            and `passes` `[B]`.

        Example:
            >>> import torch
            >>> from fastmc.models import DMN
            >>> model = DMN(20, 5, hidden_size=8, answer_length=2)
            >>> output = model(torch.tensor([[[3, 4], [5, 0]]]), torch.tensor([[7, 3]]), passes=torch.tensor([2]))
            >>> output.answer_logits.shape, output.passes
            (torch.Size([1, 2, 5]), tensor([2]))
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
        """Compute the loss that teaches each pass to attend to the next supporting sentence.

        The loss is a cross-entropy, summed over the passes. The pass after the last supporting sentence should
        choose the end-of-passes fact, if the model has one. For `"dmn"`, a small extra term keeps the logits in the
        range that suits sigmoid gates.

        Args:
            gate_logits: The `gate_logits` `[B,passes,facts]` of the model's output.
            story: The word ids `[B,sentences,words]` that the model was given.
            supports: The supporting sentences `[B,K]` in order, counted from 1 and padded with 0.

        Returns:
            Each story's loss `[B]`, which is 0 for a story with no supporting sentence.

        Example:
            >>> import torch
            >>> from fastmc.models import DMN
            >>> model = DMN(20, 5, hidden_size=8, end_of_passes=True)
            >>> story, question = torch.randint(1, 20, (2, 6, 4)), torch.randint(1, 20, (2, 3))
            >>> supports = torch.tensor([[3, 1], [6, 0]])
            >>> model.gate_loss(model(story, question).gate_logits, story, supports).shape
            torch.Size([2])
        """
        _, passes, facts = gate_logits.shape
        count = (supports != 0).sum(1, keepdim=True)
        target = F.pad(supports, (0, passes))[:, :passes] - 1
        if self.variant == "dmn":  # The facts of a one-sentence story are its words, and the last is the target.
            lengths = (story != 0).sum(2)
            target = torch.where(_has_one_sentence(lengths) & (target == 0), lengths[:, :1] - 1, target)
        if self.end_fact is not None:
            target = target.masked_fill((torch.arange(passes, device=count.device) == count) & (count > 0), facts - 1)
        loss = F.cross_entropy(gate_logits.mT, target, ignore_index=-1, reduction="none")
        if self.variant == "dmn":
            # Cross-entropy ignores a shift of all the logits, but sigmoid gates do not. This term sets the shift
            # so that only the best fact's gate is open.
            loss = loss + _LOGSUMEXP_WEIGHT * (gate_logits.logsumexp(2) - _LOGSUMEXP_TARGET).square() * (target >= 0)
        return loss.sum(1)

    def _init_glorot(self) -> None:
        for name, value in self.named_parameters():
            if value.dim() == 2 and name != "embedding.weight":
                for block in value.detach().split(self.embedding.embedding_dim):  # Each gate has its own block.
                    torch.nn.init.xavier_normal_(block)

    @torch.no_grad()
    def _init_matching(self) -> None:
        """Scale and bias the initial weights, so that the gates start by matching facts with the question.

        Torch's defaults shrink a fact about threefold at each layer, and training then stalls at the answers' prior.
        """
        size, memory = self.embedding.embedding_dim, self.memory
        story, question = dict(self.story_rnn.named_parameters()), dict(self.question_rnn.named_parameters())
        update_gate = slice(size, 2 * size)  # A higher bias in these rows makes a GRU retain more of its state.
        memory.episode.weight_ih.mul_(2.5)
        if self.variant == "dmn":
            memory.gate_hidden.weight *= 3
            memory.gate_out.weight *= 2
            story["bias_ih_l0"][update_gate] += 1
            self.question_rnn.load_state_dict(story)  # Equal words then give equal states.
            memory.update.get_parameter("weight_ih").mul_(2.5)
            memory.episode.get_parameter("bias_ih")[update_gate] -= 2
            self.answer_cell.weight_ih *= 2.5
            self.answer_cell.bias_ih[update_gate] += 1
            return
        for layer in (*memory.update.children(), self.answer):
            layer.get_parameter("weight").mul_(2.5)
        # A fact starts as its own sentence, the question as a bag of words, and a gate as their dot product.
        self.embedding.weight *= 0.6
        story["weight_ih_l0_reverse"].copy_(story["weight_ih_l0"].mul_(1.7))
        question["weight_ih_l0"].copy_(story["weight_ih_l0"])[: 2 * size] *= 0.3
        for bias, shift in ((story["bias_ih_l0"], -2), (story["bias_ih_l0_reverse"], -2), (question["bias_ih_l0"], 2)):
            bias[update_gate] += shift
        memory.gate_hidden.weight.mul_(0.3).diagonal().add_(1)
        memory.gate_out.weight.fill_(0.5 * size**-0.5)

    def _read_words(self, story: Tensor) -> tuple[Tensor, Tensor]:
        """Return the original DMN's facts and their mask, from one GRU over all the words.

        A fact is the GRU's state at the end of a sentence, or at each word if the story has only one sentence.
        """
        _, sentences, max_words = story.shape
        words, lengths = story.flatten(1), (story != 0).sum(2)
        states = self.story_rnn(self.dropout(self.embedding(words)), mask=words != 0)[0]
        slots = torch.arange(tracing.larger(sentences, max_words), device=story.device)
        lengths = F.pad(lengths, (0, slots.shape[0] - sentences))
        one_sentence = _has_one_sentence(lengths)
        mask = torch.where(one_sentence, lengths[:, :1] - slots, lengths) > 0
        position = torch.where(one_sentence, slots, slots * max_words + lengths - 1) * mask
        return states.gather(1, position[:, :, None].expand(-1, -1, states.shape[2])), mask

    def _read_sentences(self, story: Tensor) -> tuple[Tensor, Tensor]:
        """Return DMN+'s facts and their mask: position-encoded sentences, passed through a bidirectional GRU."""
        lengths, size = (story != 0).sum(2, keepdim=True), self.embedding.embedding_dim
        words = self.embedding(story)
        # Word j of M has the weight (1 - j/M) - (d/D)(1 - 2j/M) in feature d of D, so two weighted sums suffice.
        position = torch.arange(1, story.shape[2] + 1, device=story.device, dtype=words.dtype) / lengths.clamp(min=1)
        offset, slope = (torch.stack([1 - position, 1 - 2 * position], 2) * (story != 0)[:, :, None] @ words).unbind(2)
        sentences = offset - slope * (torch.arange(1, size + 1, device=story.device, dtype=words.dtype) / size)
        mask = lengths.squeeze(2) > 0
        forward, backward = self.story_rnn(self.dropout(sentences), mask=mask)[0].chunk(2, 2)
        return forward + backward, mask

    def _passes_made(self, gate_logits: Tensor) -> Tensor:
        """Count each story's passes [B] before one chooses the end-of-passes fact. The first pass always counts."""
        batch, passes, facts = gate_logits.shape
        if self.end_fact is None:
            return torch.full((batch,), passes, dtype=torch.int64, device=gate_logits.device)
        ends = gate_logits[:, 1:].argmax(2) == facts - 1
        return 1 + (ends.long().cumsum(1) == 0).sum(1)

    def _answer(self, memory: Tensor, query: Tensor) -> Tensor:
        if self.variant != "dmn":
            flat_logits: Tensor = self.answer(self.dropout(torch.cat([memory, query], 1)))
            return flat_logits.view(-1, self.answer_length, self.answer_size)
        words = memory.new_zeros(memory.shape[0], self.answer_size)
        state: tuple[Tensor, ...] = words, words, self.dropout(memory)
        is_graph = torch.compiler.is_compiling() or tracing.exporter()
        if self.answer_length >= _LONG_ANSWER and memory.is_cpu and not is_graph:
            return scan(partial(self._next_word, query), memory.new_zeros(len(memory), self.answer_length), state)[0]
        logits = []
        for _ in range(self.answer_length):
            state = self._next_word(query, None, state)
            logits.append(state[0])
        return torch.stack(logits, 1)

    def _next_word(self, query: Tensor, _: Tensor | None, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """One step of the answer. Its state is a word's logits, their softmax, and the GRU's state."""
        hidden = self._answer_step(torch.cat([state[1], query], 1), state[2])
        logits = self.answer(hidden)
        return logits, logits.softmax(1), hidden

    def _answer_step(self, input: Tensor, state: Tensor) -> Tensor:
        cell = self.answer_cell
        if tracing.exporter():  # One exporter cannot always translate torch's cell, and the other fixes its batch size.
            return cells.named("gru").apply(
                CellWeights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh), input, [state]
            )[0]
        next_state: Tensor = cell(input, state)
        return next_state


def _has_one_sentence(lengths: Tensor) -> Tensor:
    return lengths.sum(1, keepdim=True) == lengths[:, :1]
