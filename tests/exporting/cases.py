"""Modules to export. An export takes seconds, so each module covers many ops and options at once.

A module's `inputs(batch, long, short)` makes inputs with that batch size and those two lengths. Its `forward` returns a
dict of tensors.
"""

import torch
from torch import randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import fastmc
from fastmc import models, nn
from tests.exporting.files import holes, lengths_up_to

WIDTH = 4


def named(**results):
    return {f"{name}.{index}": y for name, result in results.items() for index, y in enumerate(tensors_in(result))}


def tensors_in(result):
    return [y for y in tree_leaves(result) if y is not None]


def poisoned(x, mask):
    """`x` with NaN in the padding, which no result may show."""
    return torch.where(mask.unsqueeze(-1), x, torch.nan)


def ids(lengths, width, below=9):
    return torch.randint(1, below, (*lengths.shape, width)) * (torch.arange(width) < lengths.unsqueeze(-1))


class Flow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.similarity = nn.TrilinearSimilarity(WIDTH)
        self.max, self.coattention = nn.BiAttention(WIDTH, zero_padding=True), nn.BiAttention(WIDTH, mode="coattention")

    def inputs(self, batch, long, short):
        masks = holes(batch, long).roll(1, 0), lengths_up_to(batch, short)
        return randn(batch, long, WIDTH), randn(batch, short, WIDTH), *masks

    def forward(self, context, query, mask, lengths):
        scored = {"score_context": context * 2, "score_query": query + 1}
        return named(
            similarity=self.similarity(context, query),
            max=self.max(poisoned(context, mask), query, mask, lengths, need_weights=True),
            coattention=self.coattention(context, query, mask, lengths),
            apart=fastmc.bi_attention(context, query, self.max.weight, concat=False, **scored),
        )


class Attention(torch.nn.Module):
    def inputs(self, batch, long, short):
        bias = randn(long, short).masked_fill(torch.rand(long, short) < 0.3, -torch.inf)
        # An expanded example must not make the file read one row alone.
        pairs = holes(batch, short)[:, None, None].expand(-1, 1, long, -1) if long == short else None
        pairs = torch.rand(batch, 1, long, short) < 0.7 if pairs is None else pairs
        masks = lengths_up_to(batch, long).roll(1), holes(batch, short)
        return randn(batch, 4, long, 3), randn(batch, 4, short, 3), randn(batch, 4, short, 5), *masks, bias, pairs

    def forward(self, query, key, value, lengths, mask, bias, pairs):
        attend, operands = fastmc.masked_attention, (query, key, value)
        padded = {"query_mask": lengths, "key_mask": mask, "align": "bottom_right"}
        return named(
            causal=attend(*operands, is_causal=True, scale=-0.5),
            decoding=attend(*operands, is_causal=True, align="bottom_right"),
            padded=attend(query, key, poisoned(value, mask[:, None]), bias, is_causal=True, **padded),
            grouped=attend(query, key[:, :2], value[:, :2], pairs, enable_gqa=True),
            window=attend(*operands, window_size=(1, 2), need_weights=True, **padded),
            one_head=attend(query[:, 0], key[:, 0], value[:, 0], bias),
            five_dimensions=attend(query.unsqueeze(2), key.unsqueeze(1), value.unsqueeze(1), bias, key_mask=mask),
            shared_keys=attend(query, key[0, 0], value[0, 0]),
        )


class Varlen(torch.nn.Module):
    def inputs(self, batch, long, short):
        lengths = torch.stack([lengths_up_to(batch, long).roll(1), lengths_up_to(batch, short)])
        queries, keys = torch.nn.functional.pad(lengths.cumsum(1), (1, 0))
        return randn(queries[-1], 4, 3), randn(keys[-1], 2, 3), queries.int(), keys.clone()

    def forward(self, query, key, cu_seq_q, cu_seq_k):
        sizes = query.shape[0], (cu_seq_k - cu_seq_k.roll(1, 0)).max()
        options = {"window_size": (2, 0), "enable_gqa": True}
        return named(varlen=fastmc.varlen_attn(query, key, key.cos(), cu_seq_q, cu_seq_k, *sizes, **options))


class Multihead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.extended = nn.MultiheadAttention(WIDTH, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=3)

    def inputs(self, batch, long, short):
        return (
            randn(batch, long, WIDTH),
            randn(batch, short, WIDTH),
            ~holes(batch, short),
            randn(2 * batch, long, short),
        )

    def forward(self, x, source, padding, bias):
        narrow = source.transpose(0, 1)[..., :3]
        return named(
            causal=self.plain(x, x, x, is_causal=True, need_weights=False),
            cross=self.plain(x, source, source, padding, attn_mask=bias),
            unbatched=self.plain(x[0], source[0], source[0], padding[0], average_attn_weights=False),
            extended=self.extended(x.transpose(0, 1), narrow, narrow, padding, is_causal=True),
        )


class Recurrent(torch.nn.Module):
    """The recurrent calls that fit ONNX's own operators."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, 3, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(WIDTH, 3, bias=False)

    def inputs(self, batch, long, _):
        return randn(batch, long, WIDTH), holes(batch, long), lengths_up_to(batch, long), randn(4, batch, 3)

    def forward(self, x, mask, lengths, state):
        return named(
            holes=self.lstm(poisoned(x, mask), (state, state * 2), mask=mask),
            plain=self.gru(x.transpose(0, 1)),
            lengths=self.gru(x.transpose(0, 1), state[:1], mask=lengths),
            unbatched=self.gru(x[0], mask=mask[0]),
        )


class Loops(torch.nn.Module):
    """The recurrent calls that do not fit ONNX's own operators, and so become loops."""

    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRU(WIDTH, 3, batch_first=True, bidirectional=True), nn.LSTM(WIDTH, 3, bias=False)
        self.projected = nn.LSTM(WIDTH, 3, batch_first=True, proj_size=2)
        self.augru = nn.GatedGRU(WIDTH, 3, bias=False, mode="augru")

    def inputs(self, batch, long, _):
        masks = holes(batch, long), lengths_up_to(batch, long), torch.rand(batch, long) < 0.3
        return randn(batch, long, WIDTH), *masks, randn(2, batch, 3)

    def forward(self, x, mask, lengths, reset, state):
        return named(
            gru=self.gru(poisoned(x, mask), state, mask=mask, reset=reset),
            lstm=self.lstm(x.transpose(0, 1), (state[:1], state[1:]), reset=reset),
            projected=self.projected(x, mask=lengths),
            augru=self.augru(poisoned(x, mask), x[..., 0], mask=mask, h0=state[0], return_states=True),
        )


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(WIDTH, 3, 2, bidirectional=True), nn.GRU(WIDTH, 3)
        self.gated = nn.GatedGRU(WIDTH, 3)

    def inputs(self, batch, long, _):
        lengths = lengths_up_to(batch, long).clamp(min=1).roll(1)
        return randn(long, batch, WIDTH), torch.rand(long, batch), lengths, randn(1, batch, 3)

    def forward(self, x, gate, lengths, state):
        def packed(x):
            return pack_padded_sequence(x, lengths, enforce_sorted=False)

        calls = {
            "lstm": self.lstm(packed(x)),
            "gru": self.gru(packed(x * 2), state),
            "gated": self.gated(packed(x * 3), packed(gate), h0=state[0], return_states=True),
        }
        return named(**{name: (pad_packed_sequence(states)[0], last) for name, (states, last) in calls.items()})


class Tour(torch.nn.Module):
    """One loop and some attention, for the tests that have time for only one small module."""

    def __init__(self):
        super().__init__()
        self.gated, self.attention = nn.GatedGRU(WIDTH, WIDTH), nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def inputs(self, batch, long, short):
        return randn(batch, long, WIDTH), randn(batch, short, WIDTH), holes(batch, long)

    def forward(self, x, query, mask):
        states, last = self.gated(x, x[..., 0], mask=mask, return_states=True)
        return named(
            last=last,
            cross=self.attention(query, states, states, ~mask, need_weights=False),
            decoding=fastmc.masked_attention(query, x, x, is_causal=True, align="bottom_right"),
        )


class BiDAF(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = models.BiDAF(9, 9, hidden_size=2, word_size=3, char_filters=3)

    def inputs(self, batch, long, short):
        words = ids(lengths_up_to(batch, long).roll(1), long), ids(lengths_up_to(batch, short), short)
        return *words, *(ids(torch.randint(1, long + 1, x.shape) * (x != 0), long) for x in words)

    def forward(self, context, query, context_chars, query_chars):
        output = self.model(context, query, context_chars, query_chars, need_weights=True)
        return named(output=output, span=self.model.best_span(output.start, output.end, max_length=3))


class DMN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.original = models.DMN(9, 5, hidden_size=3, passes=2, variant="dmn", answer_length=2, end_of_passes=True)
        self.plus = models.DMN(9, 5, hidden_size=3, passes=1)

    def inputs(self, batch, long, short):
        words = torch.randint(1, short + 1, (batch, long)) * (torch.arange(long) < lengths_up_to(batch, long)[:, None])
        words[2:3, 1:] = 0  # a lone sentence, whose words are the facts
        return ids(words, short), ids(lengths_up_to(batch, short).roll(1), short)

    def forward(self, story, question):
        return named(original=self.original(story, question), plus=self.plus(story, question))


class ReCoSa(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = models.ReCoSa(9, hidden_size=4, heads=2, blocks=1, feedforward_size=4, skip_padding=True)

    def inputs(self, batch, long, short):
        words = torch.randint(1, short + 1, (batch, long)) * holes(batch, long)
        return ids(words, short), ids(lengths_up_to(batch, short).roll(1), short)

    def forward(self, context, response):
        return named(logits=self.model(context, response))
