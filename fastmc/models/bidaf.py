"""`BiDAF`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import nn, tracing
from fastmc.models.ids import check_ids, check_sizes
from fastmc.ops.arguments import check_choice, check_probability

INITS = ("torch", "matching")
_NEVER = -1e4  # a log-probability that keeps losses finite
_CHAR_SIZE, _CHAR_WINDOW, _HIGHWAY_LAYERS = 8, 5, 2


class BiDAFOutput(NamedTuple):
    start: Tensor  # [B,T]: log-probabilities
    end: Tensor | None  # the same; None from the cloze head
    weights: Tensor | None  # [B,T,J]: each context word's attention to the query, if asked for


class BiDAF(torch.nn.Module):
    """Bidirectional attention flow (Seo et al. 2017).

    Word ids are below `vocab_size` and character ids below `alphabet_size`; 0 pads on the right.
    `words`, `chars`, `c2q` and `q2c` are the paper's ablations. The "cloze" head predicts no end.
    With `init="matching"`, a passage's words attend to the same words of the question from the first step.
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
        rnn, embedded, width = (
            nn.LSTM if cell == "lstm" else nn.GRU,
            word_size * words + char_filters * chars,
            2 * hidden_size,
        )
        flow = (4 if q2c else 3) * width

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
            # Start near a dot product, under which equal words score highest.
            self.attention.weight.detach()[2 * width :] += (64 if init == "matching" else 32) / width
        if init == "matching":
            self._keep_words_distinct()

    @torch.no_grad()
    def _keep_words_distinct(self) -> None:
        """Start the contextual layer as an encoding of the current word, so that dot products find equal words.

        From torch's weights, each highway layer halves the embeddings and the contextual layer's biases
        outweigh what is left. All words then look alike, and attention starts uniform.
        """
        for name, value in self.highway.named_parameters():
            if name.endswith("bias"):
                value.chunk(2)[0].fill_(-3)  # The gate carries its input through.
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
        """`context` is [B,T] and `query` [B,J]; their characters are [B,T,C] and [B,J,C]."""
        check_ids("BiDAF", context=(context, "[B,T]"), query=(query, "[B,J]"))
        mask, query_mask = context != 0, query != 0
        passage, question = self._encode("context", context, context_chars), self._encode("query", query, query_chars)
        flow, weights = self._attend(passage, question, mask, query_mask, need_weights)
        modelled = flow = self._drop(flow)
        for rnn in self.modelling_rnns:
            modelled = self._drop(rnn(modelled, mask=mask)[0])
        start = _point(self.start, flow, modelled, mask)
        if self.end_rnn is None or self.end is None:
            return BiDAFOutput(start, None, weights)
        summary = start.exp().to(modelled.dtype)[:, None] @ modelled
        features = torch.cat([flow, modelled, summary.expand_as(modelled), modelled * summary], 2)
        return BiDAFOutput(
            start, _point(self.end, flow, self._drop(self.end_rnn(features, mask=mask)[0]), mask), weights
        )

    @staticmethod
    def best_span(start: Tensor, end: Tensor, *, max_length: int = 30) -> tuple[Tensor, Tensor]:
        """The first and last positions [B] of the likeliest span of up to `max_length` words."""
        check_sizes("BiDAF", max_length=max_length)
        reach = max_length if tracing.is_recording() else min(max_length, start.shape[1])
        best = (start[:, :, None] + _windows(end, reach, -torch.inf)).flatten(1).argmax(1)
        return best // reach, best // reach + best % reach

    @staticmethod
    def candidate_scores(start: Tensor, mentions: Tensor, candidates: int) -> Tensor:
        """Log-probabilities [B,candidates]: each candidate's share of the start probability of all mentions.

        `mentions` [B,T] holds `c + 1` where candidate `c` is named, and 0 elsewhere.
        """
        named = mentions[:, None] == torch.arange(1, candidates + 1, device=mentions.device)[:, None]
        return torch.where(named, start[:, None], _NEVER).logsumexp(2).log_softmax(1)

    def _encode(self, name: str, words: Tensor, chars: Tensor | None) -> Tensor:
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
        states: Tensor = self.context_rnn(self._drop(x), mask=words != 0)[0]
        return states

    def _attend(
        self, passage: Tensor, question: Tensor, mask: Tensor, query_mask: Tensor, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        width, flow, weights = passage.shape[2], passage, None
        if self.attention is not None:
            result = self.attention(passage, question, mask, query_mask, need_weights=need_weights)
            flow, weights = result if need_weights else (result, None)
        if not self.c2q:  # every context word gets the query's mean
            even = (query_mask / query_mask.sum(1, keepdim=True).clamp(min=1)).to(question.dtype)[:, None]
            mean = (even @ question).expand_as(passage)
            flow = torch.cat([passage, mean, passage * mean, flow[:, :, 3 * width :]], 2)
            weights = even * mask[:, :, None] if need_weights else None
        return flow if self.q2c else flow[:, :, : 3 * width], weights

    def _drop(self, x: Tensor) -> Tensor:
        """One mask for all of a sequence's steps: drawing one for each would cost as much as a layer."""
        return x * F.dropout(torch.ones_like(x[:, :1]), self.dropout) if self.training and self.dropout else x


class CharCNN(torch.nn.Module):
    """[B,T,C] character ids to [B,T,filters]: each filter's best window."""

    def __init__(self, alphabet_size: int, filters: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(alphabet_size, _CHAR_SIZE, padding_idx=0)
        self.filters = torch.nn.Linear(_CHAR_WINDOW * _CHAR_SIZE, filters)

    def forward(self, chars: Tensor) -> Tensor:
        windows = _windows(chars, _CHAR_WINDOW, 0)
        if not tracing.is_recording():  # the others all run past their word
            windows = windows[:, :, : max(1, chars.shape[2] - _CHAR_WINDOW + 1)]
        # A window that runs past its word repeats the first, so that padding cannot win the maximum.
        windows = torch.where(windows[..., -1:] != 0, windows, windows[:, :, :1])
        scores: Tensor = self.filters(self.embedding(windows).flatten(3))
        return scores.max(2).values.relu()


def _windows(x: Tensor, size: int, padding: float) -> Tensor:
    """[...,T] as [...,T,size]: the entries from each position on."""
    padded = F.pad(x, (0, size - 1), value=padding)
    if not tracing.is_recording():
        return padded.unfold(-1, size, 1)
    # ONNX has no `unfold` for a length that may change.
    return padded[..., torch.arange(x.shape[-1], device=x.device)[:, None] + torch.arange(size, device=x.device)]


def _point(layer: torch.nn.Linear, flow: Tensor, modelled: Tensor, mask: Tensor) -> Tensor:
    """The log-softmax of `layer([flow; modelled])`, without building the concatenation."""
    on_flow, on_modelled = layer.weight[0].split([flow.shape[2], modelled.shape[2]])
    scores: Tensor = flow @ on_flow + modelled @ on_modelled
    return scores.masked_fill(~mask, _NEVER).log_softmax(1)
