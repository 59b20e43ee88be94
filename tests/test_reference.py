"""Tests of the reference, against formulas that take one sample at a time with its padding removed.

Other tests compare the remaining ops with torch's SDPA and GRUCell.
"""

import pytest
import torch
from torch.testing import assert_close

import fastmc
from tests.ops.checking import holes
from tests.ops.examples import cell_weights, flow_operands


@pytest.fixture(autouse=True)
def reference():
    with fastmc.use_backend("reference"):
        yield


@pytest.mark.parametrize("mode", ["max", "coattention"])
def test_bi_attention(mode):
    context, query, weight = flow_operands(4, 9, 6, 5)
    rows, columns = holes(4, 9), holes(4, 6)
    got = fastmc.bi_attention(context, query, weight, rows, columns, mode=mode, zero_padding=True)
    assert not got[~rows].any()
    for b in (0, 2, 3):
        c, q = context[b, rows[b]], query[b, columns[b]]
        scores = torch.tensor([[weight @ torch.cat([x, y, x * y]) for y in q] for x in c])
        c2q = scores.softmax(1) @ q
        q2c = scores.amax(1).softmax(0) @ c if mode == "max" else scores.softmax(1) @ scores.softmax(0).T @ c
        assert_close(got[b, rows[b]], torch.cat([c, c2q, c * c2q, c * q2c], 1))


@pytest.mark.parametrize("mode", ["dmn", "agru", "augru"])
def test_gated_gru(mode):
    input, gate, mask, h0 = torch.randn(4, 6, 3), torch.rand(4, 6), holes(4, 6), torch.randn(4, 5)
    w_ih, w_hh, b_ih, b_hh = cell_weights(3, 5)
    states, last = fastmc.gated_gru(
        input, gate, w_ih, w_hh, b_ih, b_hh, mask=mask, h0=h0, mode=mode, return_states=True
    )
    assert not states[~mask].any()
    for b, h in enumerate(h0):
        for t in mask[b].nonzero().flatten():
            (x_r, x_z, x_n), (h_r, h_z, h_n) = (w_ih @ input[b, t] + b_ih).chunk(3), (w_hh @ h + b_hh).chunk(3)
            z, n, g = (x_z + h_z).sigmoid(), (x_n + (x_r + h_r).sigmoid() * h_n).tanh(), gate[b, t]
            h = {
                "dmn": g * ((1 - z) * n + z * h) + (1 - g) * h,
                "agru": g * n + (1 - g) * h,
                "augru": g * z * n + (1 - g * z) * h,
            }[mode]
            assert_close(states[b, t], h)
        assert_close(last[b], h)


def test_bottom_right_alignment_with_padding():
    query, key, value = torch.randn(2, 4, 8), torch.randn(2, 9, 8), torch.randn(2, 9, 3)
    rows, columns = torch.tensor([4, 2]), torch.tensor([6, 9])
    got = fastmc.masked_attention(
        query, key, value, is_causal=True, align="bottom_right", query_mask=rows, key_mask=columns
    )
    assert not got[1, 2:].any()
    for b in range(2):
        for i in range(rows[b]):
            seen = columns[b] - rows[b] + i + 1
            assert_close(got[b, i], (key[b, :seen] @ query[b, i] / 8**0.5).softmax(0) @ value[b, :seen])


@pytest.mark.parametrize("variant", ["dmn", "dmn+"])
def test_episodic_memory(variant):
    module = fastmc.nn.EpisodicMemory(6, 3, variant)
    facts, question, mask = torch.randn(3, 7, 6), torch.randn(3, 6), holes(3, 7)
    memories, logits = module(facts, question, mask, return_memories=True)
    assert_close(module(facts, question, mask)[0], memories[:, -1])
    for b, q in enumerate(question):
        c, m = facts[b, mask[b]], q
        for index in range(3):
            features = [c * q, c * m, (c - q).abs(), (c - m).abs()]
            if variant == "dmn":
                features = [c, m.expand_as(c), q.expand_as(c), *features, c @ module.bilinear @ torch.stack([q, m], 1)]
            scores = module.gate_out(module.gate_hidden(torch.cat(features, 1)).tanh()).T
            [episode] = module.episode(c[None], scores.sigmoid() if variant == "dmn" else scores.softmax(1))
            m = (
                module.update(episode, m)
                if variant == "dmn"
                else module.update[index](torch.cat([m, episode, q])).relu()
            )
            assert_close((memories[b, index], logits[b, index, mask[b]]), (m, scores[0]))
