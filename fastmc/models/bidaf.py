"""BiDAF, which finds the answer to a question in a passage.

In shapes, B is the batch size, T the context's length, J the query's length and C the characters in a word.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import nn, tracing, user_code
from fastmc.models.ids import check_ids, check_sizes
from fastmc.runtime.arguments import check_choice, check_probability

INITS = ("torch", "matching")
_MASKED_LOGIT = -1e4  # This stands for -inf, which would make a loss infinite.
_CHAR_SIZE, _CHAR_WINDOW, _HIGHWAY_LAYERS = 8, 5, 2


class BiDAFOutput(NamedTuple):
    """The result of calling a `BiDAF` model.

    Attributes:
        start: The log-probability `[B,T]` that the answer starts at each context word. Padding has about -1e4.
        end: The log-probability `[B,T]` that the answer ends at each context word, or None with `head="cloze"`.
        weights: Each context word's attention over the query `[B,T,J]`, or None without `need_weights`.

    Example:
        >>> import torch
        >>> from fastmc.models import BiDAF
        >>> model = BiDAF(20, 10, hidden_size=4, chars=False)
        >>> start, end, weights = model(torch.tensor([[3, 4, 5]]), torch.tensor([[4, 6]]), need_weights=True)
        >>> start.shape, weights.shape
        (torch.Size([1, 3]), torch.Size([1, 3, 2]))
    """

    start: Tensor
    end: Tensor | None
    weights: Tensor | None


class BiDAF(torch.nn.Module):
    """Bidirectional attention flow (Seo et al. 2017), which finds the answer to a question in a passage.

    The model reads integer ids, padded on the right with 0. `words`, `chars`, `c2q` and `q2c` switch off the parts
    that the paper ablates.

    Args:
        vocab_size: The number of word ids, including the padding id.
        alphabet_size: The number of character ids, including the padding id.
        hidden_size: The width of each direction of the recurrent layers.
        word_size: The width of the word embeddings.
        char_filters: The number of filters in the character CNN.
        cell: The kind of recurrent layer, `"lstm"` or `"gru"`.
        head: `"span"` predicts the answer's start and end. `"cloze"` predicts only its start.
        words: Whether to use word embeddings.
        chars: Whether to use the character CNN. At least one of `words` and `chars` must be on.
        c2q: Whether to use context-to-query attention. Without it, each context word gets the query's mean.
        q2c: Whether to use query-to-context attention.
        dropout: The probability of dropping a feature. All the steps of a sequence share one dropout mask.
        init: The initial weights. `"torch"` keeps the layers' own. With those, the contextual layer gives nearly
            the same vector for every word, so attention starts uniform. With `"matching"`, each context word attends
            to the same word in the query from the first training step.

    Example:
        >>> import torch
        >>> from fastmc.models import BiDAF
        >>> model = BiDAF(20, 10, hidden_size=4, word_size=4, char_filters=4)
        >>> context, query = torch.randint(1, 20, (2, 7)), torch.randint(1, 20, (2, 3))
        >>> context_chars, query_chars = torch.randint(1, 10, (2, 7, 5)), torch.randint(1, 10, (2, 3, 5))
        >>> model(context, query, context_chars, query_chars).start.shape
        torch.Size([2, 7])
    """

    def __init__(
        self,
        vocab_size: int,
        alphabet_size: int,
        *,
        hidden_size: int = 100,
        word_size: int = 100,
        char_filters: int = 100,
        cell: str = "lstm",
        head: str = "span",
        words: bool = True,
        chars: bool = True,
        c2q: bool = True,
        q2c: bool = True,
        dropout: float = 0.2,
        init: str = "torch",
    ) -> None:
        super().__init__()
        check_sizes("BiDAF", vocab_size=vocab_size, alphabet_size=alphabet_size, hidden_size=hidden_size)
        check_sizes("BiDAF", word_size=word_size, char_filters=char_filters)
        check_choice("BiDAF", "cell", cell, ("lstm", "gru"))
        check_choice("BiDAF", "head", head, ("span", "cloze"))
        check_choice("BiDAF", "init", init, INITS)
        dropout = check_probability("BiDAF", "dropout", dropout)
        if not (words or chars):
            raise ValueError("BiDAF: words and chars are both off, but it needs one to read with")
        self.c2q, self.q2c, self.dropout = c2q, q2c, dropout
        rnn = nn.LSTM if cell == "lstm" else nn.GRU
        embedded = word_size * words + char_filters * chars
        width = 2 * hidden_size  # the output of a bidirectional layer
        flow = (4 if q2c else 3) * width  # the attention's output: [h; c2q; h * c2q; h * q2c]

        def layer(input_size: int) -> nn.LSTM | nn.GRU:
            return rnn(input_size, hidden_size, batch_first=True, bidirectional=True)

        self.word_embedding = torch.nn.Embedding(vocab_size, word_size, padding_idx=0) if words else None
        self.char_cnn = CharCNN(alphabet_size, char_filters) if chars else None
        self.highway = torch.nn.ModuleList(torch.nn.Linear(embedded, 2 * embedded) for _ in range(_HIGHWAY_LAYERS))
        self.context_rnn = layer(embedded)
        self.attention = nn.BiAttention(width, zero_padding=True) if c2q or q2c else None
        self.modelling_rnns = torch.nn.ModuleList([layer(flow), layer(width)])
        self.start = torch.nn.Linear(flow + width, 1, bias=False)
        self.end_rnn = layer(flow + 3 * width) if head == "span" else None
        self.end = torch.nn.Linear(flow + width, 1, bias=False) if head == "span" else None
        if self.attention is not None:
            # The similarity starts close to a dot product, under which equal words score highest.
            self.attention.weight.detach()[2 * width :] += (64 if init == "matching" else 32) / width
        if init == "matching":
            self._keep_words_distinct()

    @torch.no_grad()
    def _keep_words_distinct(self) -> None:
        """Initialise the contextual layer to encode mainly the current word, so that dot products find equal words.

        With torch's initial weights, each highway layer halves the embeddings, and the contextual layer's biases
        outweigh what is left. All words then look alike, and the attention starts uniform.
        """
        for name, value in self.highway.named_parameters():
            if name.endswith("bias"):
                value.chunk(2)[0].fill_(-3)  # A nearly closed gate passes the layer's input through.
        # An LSTM's blocks are input, forget, candidate and output; a GRU's are reset, update and candidate.
        biases = (1, -1, 0, 1) if isinstance(self.context_rnn, nn.LSTM) else (0, -1, 0)
        for name, value in self.context_rnn.named_parameters():
            blocks = value.chunk(len(biases))
            if name.startswith("weight_ih"):
                torch.nn.init.orthogonal_(blocks[2], gain=2)
            elif name.startswith("bias"):
                for block, bias in zip(blocks, biases, strict=True):
                    block.fill_(bias / 2)  # The layer adds two bias vectors.

    def forward(
        self,
        context: Tensor,
        query: Tensor,
        context_chars: Tensor | None = None,
        query_chars: Tensor | None = None,
        *,
        need_weights: bool = False,
    ) -> BiDAFOutput:
        """Score each context word as the start and as the end of the answer.

        Args:
            context: The passage's word ids `[B,T]`.
            query: The question's word ids `[B,J]`.
            context_chars: The passage's character ids `[B,T,C]`. A model with `chars=False` does not need them.
            query_chars: The question's character ids `[B,J,C]`, likewise.
            need_weights: Whether to return the context-to-query attention weights.

        Returns:
            A `BiDAFOutput` with `start` `[B,T]`, `end` `[B,T]` or None, and `weights` `[B,T,J]` or None.

        Example:
            >>> import torch
            >>> from fastmc.models import BiDAF
            >>> model = BiDAF(20, 10, hidden_size=4, chars=False)
            >>> output = model(torch.tensor([[3, 4, 5, 0]]), torch.tensor([[4, 6]]))
            >>> (output.start.exp() > 0).tolist()  # The padding gets no probability.
            [[True, True, True, False]]
        """
        check_ids("BiDAF", context=(context, "[B,T]"), query=(query, "[B,J]"))
        mask, query_mask = context != 0, query != 0
        passage, question = self._encode("context", context, context_chars), self._encode("query", query, query_chars)
        flow, weights = self._attend(passage, question, mask, query_mask, need_weights)
        modelled = flow = self._variational_dropout(flow)
        for rnn in self.modelling_rnns:
            modelled = self._variational_dropout(rnn(modelled, mask=mask)[0])
        start = _position_log_probs(self.start, flow, modelled, mask)
        if self.end_rnn is None or self.end is None:
            return BiDAFOutput(start, None, weights)
        summary = start.exp().to(modelled.dtype)[:, None] @ modelled
        features = torch.cat([flow, modelled, summary.expand_as(modelled), modelled * summary], 2)
        end = _position_log_probs(self.end, flow, self._variational_dropout(self.end_rnn(features, mask=mask)[0]), mask)
        return BiDAFOutput(start, end, weights)

    @staticmethod
    def best_span(start: Tensor, end: Tensor, *, max_length: int = 30) -> tuple[Tensor, Tensor]:
        """Find the most likely answer span of each sample.

        Args:
            start: The start log-probabilities `[B,T]`.
            end: The end log-probabilities `[B,T]`.
            max_length: The most words that a span may have.

        Returns:
            The positions of the span's first word `[B]` and last word `[B]`. The span includes both.

        Example:
            >>> import torch
            >>> from fastmc.models import BiDAF
            >>> start, end = torch.tensor([[0.1, 0.8, 0.1]]).log(), torch.tensor([[0.5, 0.1, 0.4]]).log()
            >>> BiDAF.best_span(start, end)
            (tensor([1]), tensor([2]))
        """
        check_sizes("BiDAF", max_length=max_length)
        # An exported graph must serve longer contexts than its example, so it keeps the whole window.
        window = max_length if tracing.is_recording() else min(max_length, start.shape[1])
        best = (start[:, :, None] + _windows(end, window, -torch.inf)).flatten(1).argmax(1)
        return best // window, best // window + best % window

    @staticmethod
    def candidate_scores(start: Tensor, mentions: Tensor, candidates: int) -> Tensor:
        """Score the candidates of a cloze question, by summing the start probabilities of each one's mentions.

        Args:
            start: The start log-probabilities `[B,T]`.
            mentions: Integers `[B,T]` that are `c + 1` where the context names candidate `c`, and 0 elsewhere.
            candidates: The number of candidates.

        Returns:
            Log-probabilities `[B,candidates]`, normalised over the candidates.

        Example:
            >>> import torch
            >>> from fastmc.models import BiDAF
            >>> start = torch.tensor([[0.1, 0.2, 0.5, 0.2]]).log()
            >>> BiDAF.candidate_scores(start, torch.tensor([[1, 2, 1, 0]]), 2).exp()
            tensor([[0.7500, 0.2500]])
        """
        named = mentions[:, None] == torch.arange(1, candidates + 1, device=mentions.device)[:, None]
        return torch.where(named, start[:, None], _MASKED_LOGIT).logsumexp(2).log_softmax(1)

    def _encode(self, name: str, words: Tensor, chars: Tensor | None) -> Tensor:
        """Embed the context or the query, and run the highway and contextual layers. Errors mention `name`."""
        parts = [] if self.word_embedding is None else [self.word_embedding(words)]
        if self.char_cnn is not None:
            check_ids("BiDAF", **{f"{name}_chars": (chars, "[B,words,C]")})
            if chars is not None and chars.shape[:2] != words.shape:
                raise ValueError(f"BiDAF: {name}_chars has shape {tuple(chars.shape)}, but {name} {tuple(words.shape)}")
            parts.append(self.char_cnn(chars))
        x = torch.cat(parts, 2)
        for layer in self.highway:
            gate, new = layer(x).chunk(2, 2)
            x = x + gate.sigmoid() * (new.relu() - x)
        states: Tensor = self.context_rnn(self._variational_dropout(x), mask=words != 0)[0]
        return states

    def _attend(
        self, passage: Tensor, question: Tensor, mask: Tensor, query_mask: Tensor, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the attention layer's output, less any ablated part, and the attention weights if they are needed."""
        width, flow, weights = passage.shape[2], passage, None
        if self.attention is not None:
            result = self.attention(passage, question, mask, query_mask, need_weights=need_weights)
            flow, weights = result if isinstance(result, tuple) else (result, None)
        if not self.c2q:  # Every context word gets the query's mean.
            uniform = (query_mask / query_mask.sum(1, keepdim=True).clamp(min=1)).to(question.dtype)[:, None]
            mean = (uniform @ question).expand_as(passage)
            flow = torch.cat([passage, mean, passage * mean, flow[:, :, 3 * width :]], 2)
            weights = uniform * mask[:, :, None] if need_weights else None
        return flow if self.q2c else flow[:, :, : 3 * width], weights

    def _variational_dropout(self, x: Tensor) -> Tensor:
        """All the steps of a sequence share one dropout mask, since a mask for each would cost as much as a layer."""
        return x * F.dropout(torch.ones_like(x[:, :1]), self.dropout) if self.training and self.dropout else x


class CharCNN(torch.nn.Module):
    """A convolution over each word's characters with max pooling, from ids [B,T,C] to features [B,T,filters]."""

    def __init__(self, alphabet_size: int, filters: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(alphabet_size, _CHAR_SIZE, padding_idx=0)
        self.filters = torch.nn.Linear(_CHAR_WINDOW * _CHAR_SIZE, filters)

    def forward(self, chars: Tensor) -> Tensor:
        windows = _windows(chars, _CHAR_WINDOW, 0)
        if not tracing.is_recording():  # The later windows would run past the end of every word.
            windows = windows[:, :, : max(1, chars.shape[2] - _CHAR_WINDOW + 1)]
        # A window that runs past its word is replaced by the word's first, so that padding cannot win the maximum.
        windows = torch.where(windows[..., -1:] != 0, windows, windows[:, :, :1])
        scores: Tensor = self.filters(self.embedding(windows).flatten(3))
        return scores.max(2).values.relu()


def _windows(x: Tensor, size: int, padding: float) -> Tensor:
    """Return the sliding windows [...,T,size] of `x` [...,T], filled with `padding` past its end."""
    padded = F.pad(x, (0, size - 1), value=padding)
    if not tracing.is_recording():
        return padded.unfold(-1, size, 1)
    # ONNX has no `unfold` for a length that may change.
    return padded[..., torch.arange(x.shape[-1], device=x.device)[:, None] + torch.arange(size, device=x.device)]


def _position_log_probs(layer: torch.nn.Linear, flow: Tensor, modelled: Tensor, mask: Tensor) -> Tensor:
    """Return the log-softmax over positions of `layer([flow; modelled])`, without building the concatenation."""
    if user_code.skipped_code(layer, torch.nn.Linear):
        scores: Tensor = layer(torch.cat([flow, modelled], 2)).squeeze(2)
    else:
        on_flow, on_modelled = layer.weight[0].split([flow.shape[2], modelled.shape[2]])
        scores = flow @ on_flow + modelled @ on_modelled
    return scores.masked_fill(~mask, _MASKED_LOGIT).log_softmax(1)
