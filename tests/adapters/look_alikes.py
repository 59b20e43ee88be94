"""Modules with the same parameters, arguments and arithmetic as the third-party families, written for these tests.

Their code is split into small methods, so that `test_edits.py` can override one at a time.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

WIDTH, HIDDEN = 6, 5
LENGTHS = torch.tensor([3, 7, 1, 5])


def parameter(*shape):
    return nn.Parameter(torch.rand(shape) - 0.5)


def leading(lengths):
    return torch.arange(int(lengths.max())) < lengths[:, None]


def pack(x):
    return pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)


def trilinear(context, query, weight):
    c, q = torch.broadcast_tensors(context[:, :, None], query[:, None])
    return torch.cat([c, q, c * q], 3) @ weight


class LinearMatrixAttention(nn.Module):
    def __init__(self, combination="x,y,x*y"):
        super().__init__()
        self._combination, self._activation = combination, nn.Tanh()
        self._weight_vector, self._bias = parameter(3 * WIDTH), parameter(1)

    def forward(self, matrix_1, matrix_2):
        return self._activation(trilinear(matrix_1, matrix_2, self._weight_vector) + self._bias)

    def example(self):
        return torch.randn(4, 7, WIDTH), torch.randn(4, 3, WIDTH)


class Coattention(nn.Module):
    weights = ("w4C", "w4Q", "w4mlu")

    def __init__(self, bias):
        super().__init__()
        for name, shape in zip(self.weights, ((WIDTH, 1), (WIDTH, 1), (1, 1, WIDTH)), strict=True):
            setattr(self, name, parameter(*shape))
        if bias:
            self.bias = parameter(1)

    def scores(self, context, query):
        weight = torch.cat([getattr(self, name).flatten() for name in self.weights])
        return trilinear(self.drop(context), self.drop(query), weight) + getattr(self, "bias", 0)

    def attend(self, context, query, context_mask, query_mask):
        def softmax(mask, dim):
            return (scores * mask + (1 - mask.float()) * -1e30).softmax(dim)

        scores = self.scores(context, query)
        over_query, over_context = softmax(query_mask[:, None], 2), softmax(context_mask[:, :, None], 1)
        attended, summary = over_query @ query, over_query @ over_context.mT @ context
        return torch.cat([context, attended, context * attended, context * summary], 2)

    def example(self):
        masks = leading(LENGTHS), leading(torch.tensor([2, 1, 3, 3]))
        return torch.randn(4, 7, WIDTH), torch.randn(4, 3, WIDTH), *masks


class BiDAFAttention(Coattention):
    weights = ("c_weight", "q_weight", "cq_weight")

    def __init__(self, drop_prob=0.2):
        super().__init__(bias=True)
        self.drop_prob = drop_prob

    def drop(self, x):
        return F.dropout(x, self.drop_prob, self.training)

    def forward(self, c, q, c_mask, q_mask):
        return self.attend(c, q, c_mask, q_mask)


class QANetAttention(Coattention):
    def __init__(self):
        super().__init__(bias=True)
        self.dropout = 0.2

    def drop(self, x):
        return F.dropout(x, self.dropout, self.training)

    def forward(self, C, Q, Cmask, Qmask):
        return self.attend(C.mT, Q.mT, Cmask, Qmask).mT

    def example(self):
        context, query, *masks = super().example()
        return context.mT.contiguous(), query.mT.contiguous(), *(mask.float() for mask in masks)


class VSLNetAttention(Coattention):
    def __init__(self):
        super().__init__(bias=False)
        self.dropout, self.cqa_linear = nn.Dropout(0.2), nn.Linear(4 * WIDTH, WIDTH)

    def drop(self, x):
        return self.dropout(x)

    def forward(self, context, query, c_mask, q_mask):
        return self.cqa_linear(self.attend(context, query, c_mask, q_mask))


class AttentionGRU(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"Wr": WIDTH, "Ur": HIDDEN, "W": WIDTH, "U": HIDDEN}
        self.AGRUCell = nn.ModuleDict({name: nn.Linear(size, HIDDEN, bias=name != "U") for name, size in sizes.items()})

    def candidate(self, x, h):
        cell = self.AGRUCell
        return (cell.W(x) + (cell.Wr(x) + cell.Ur(h)).sigmoid() * cell.U(h)).tanh()

    def step(self, index, x, h, gate):
        return h + gate * (self.candidate(x, h) - h)

    def forward(self, facts, G):
        h = torch.zeros(len(facts), HIDDEN)  # float32 whatever the input, as in the original
        for index in range(facts.shape[1]):
            h = self.step(index, facts[:, index], h, G[:, index, None])
        return h

    def example(self):
        return torch.randn(4, 7, WIDTH), torch.rand(4, 7)


class PackedGRU(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def scan(self, input, gate, h):
        """Every packed state, and the last ones in sorted order."""
        sizes, states = input.batch_sizes.tolist(), []
        h = input.data.new_zeros(sizes[0], HIDDEN) if h is None else h
        for x, share in zip(input.data.split(sizes), gate.data.view(-1, 1).split(sizes), strict=True):
            active = h[: len(x)]
            (x_reset, x_update, x_new), (h_reset, h_update, h_new) = self.blocks(x, active)
            share = share * (x_update + h_update).sigmoid() if self.mode == "AUGRU" else share
            states.append(active + share * ((x_new + (x_reset + h_reset).sigmoid() * h_new).tanh() - active))
            h = torch.cat([states[-1], h[len(x) :]])
        return PackedSequence(torch.cat(states), *input[1:]), h

    def example(self):
        return pack(torch.randn(4, 7, WIDTH)), pack(torch.rand(4, 7)), torch.randn(4, HIDDEN)


class DynamicRNN(PackedGRU):
    def __init__(self, mode="AUGRU", bias=True):
        super().__init__(mode)
        self.rnn = nn.Module()
        for name, size in (("ih", WIDTH), ("hh", HIDDEN)):
            self.rnn.register_parameter(f"weight_{name}", parameter(3 * HIDDEN, size))
            self.rnn.register_parameter(f"bias_{name}", parameter(3 * HIDDEN) if bias else None)

    def blocks(self, x, h):
        cell = self.rnn
        return F.linear(x, cell.weight_ih, cell.bias_ih).chunk(3, 1), F.linear(h, cell.weight_hh, cell.bias_hh).chunk(
            3, 1
        )

    def forward(self, input, att_scores=None, hidden_output=None):
        if not isinstance(input, PackedSequence):
            raise NotImplementedError("pack the input")
        return self.scan(input, att_scores, hidden_output)[0]


class DynamicGRU(PackedGRU):
    """Like FuxiCTR's class of this name."""

    def __init__(self, mode="AUGRU", bias=True):
        super().__init__(mode)
        layers = {"x2h": nn.Linear(WIDTH, 3 * HIDDEN, bias), "h2h": nn.Linear(HIDDEN, 3 * HIDDEN, bias)}
        self.gru_cell = nn.ModuleDict(layers)

    def blocks(self, x, h):
        projected = self.gru_cell.x2h(x).chunk(3, 1), self.gru_cell.h2h(h).chunk(3, 1)
        return [(reset, update, new) for update, reset, new in projected]

    def forward(self, packed_seq_emb, attn_score=None, h=None):
        states, last = self.scan(packed_seq_emb, attn_score, h)
        return states, last[packed_seq_emb.unsorted_indices]
