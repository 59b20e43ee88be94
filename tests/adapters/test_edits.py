"""A class that someone has edited is left alone, and the report says why."""

import re

import pytest
import torch
from torch import nn

import fastmc
from tests.adapters import look_alikes as outside
from tests.adapters.patching import reason_for_leaving


class ScaledScores(outside.BiDAFAttention):
    def scores(self, context, query):
        return super().scores(context, query) * 1.0001


class ClippedScores(outside.BiDAFAttention):
    def scores(self, context, query):
        return super().scores(context, query).clamp(-15, 15)


class DetachedScores(outside.BiDAFAttention):
    def scores(self, context, query):
        return super().scores(context.detach(), query)


class DroppedOutput(outside.BiDAFAttention):
    def __init__(self):
        super().__init__(drop_prob=0.0)

    def forward(self, c, q, c_mask, q_mask):
        return self.drop(super().forward(c, q, c_mask, q_mask))


class InvertedMasks(outside.BiDAFAttention):
    def forward(self, c, q, c_mask, q_mask):
        return super().forward(c, q, c_mask == 0, q_mask == 0)


class ResidualThatStartsAtZero(outside.VSLNetAttention):
    def __init__(self):
        super().__init__()
        self.share = nn.Parameter(torch.zeros(1))

    def forward(self, context, query, c_mask, q_mask):
        return super().forward(context, query, c_mask, q_mask) + self.share * context


class KeepsItsScores(outside.QANetAttention):
    def scores(self, context, query):
        self.latest = super().scores(context, query)
        return self.latest


class Logs(outside.AttentionGRU):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, facts, G):
        self.log.append(G)
        return super().forward(facts, G)


class ReturnsMore(outside.AttentionGRU):
    def forward(self, facts, G):
        return super().forward(facts, G), G


class TakesMore(outside.AttentionGRU):
    def forward(self, facts, G, reverse=False):
        return super().forward(facts.flip(1) if reverse else facts, G)


class ResetsBeforeTheProduct(outside.AttentionGRU):
    def candidate(self, x, h):
        cell = self.AGRUCell
        return (cell.W(x) + cell.U((cell.Wr(x) + cell.Ur(h)).sigmoid() * h)).tanh()


class TruncatedBackpropagation(outside.AttentionGRU):
    def step(self, index, x, h, gate):
        return super().step(index, x, h.detach() if index == 32 else h, gate)


class FixedLength(outside.AttentionGRU):
    def forward(self, facts, G):
        return super().forward(facts, G.view(-1, 70))


class UnsortedInitialState(outside.DynamicRNN):
    def scan(self, input, gate, h):
        return super().scan(input, gate, None if h is None else h[input.sorted_indices])


class OtherBlockOrder(outside.DynamicGRU):
    def blocks(self, x, h):
        return self.gru_cell.x2h(x).chunk(3, 1), self.gru_cell.h2h(h).chunk(3, 1)


class CQAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = outside.parameter(18)


EDITS = {
    ScaledScores: "outputs differ",
    ClippedScores: "outputs differ",
    DetachedScores: "gradients differ",
    DroppedOutput: "outputs differ by .* in training mode",
    InvertedMasks: "outputs differ",
    ResidualThatStartsAtZero: "outputs differ",
    KeepsItsScores: "it sets latest",
    Logs: "it sets log",
    ReturnsMore: "returns something else",
    TakesMore: r"its forward takes \(facts, G, reverse=False\)",
    ResetsBeforeTheProduct: "outputs differ",
    TruncatedBackpropagation: "gradients differ",
    FixedLength: r"does not take the probe's inputs \(RuntimeError",
    UnsortedInitialState: "outputs differ",
    OtherBlockOrder: "outputs differ",
    CQAttention: "not those of any CQAttention",
}


@pytest.mark.parametrize("edited", EDITS)
def test_edited_class_is_left_alone_and_untouched(edited):
    module = edited()
    attributes = set(vars(module))
    assert re.search(EDITS[edited], reason_for_leaving(module))
    assert set(vars(module)) == attributes
    assert not getattr(module, "log", None)


def test_other_combination_is_left_alone():
    assert "'x,y,x-y'" in reason_for_leaving(outside.LinearMatrixAttention("x,y,x-y"))


def test_hooked_cell_is_left_alone():
    module = outside.DynamicGRU()
    module.gru_cell.h2h.register_forward_hook(lambda *_: None)
    assert reason_for_leaving(module) == "gru_cell has hooks, which would no longer run"


def test_wrapped_linear_is_left_alone():
    class LowRankUpdate(nn.Linear):
        def forward(self, input):
            return super().forward(input) + 0

    module = outside.DynamicGRU()
    module.gru_cell["x2h"] = LowRankUpdate(outside.WIDTH, 3 * outside.HIDDEN)
    assert reason_for_leaving(module) == "gru_cell.x2h is not a plain Linear"


def test_replaced_forward_is_left_alone():
    module = nn.GRU(3, 4)
    module.forward = lambda x: x
    assert "on the instance" in reason_for_leaving(module)


def test_an_edit_does_not_stop_its_neighbours():
    report = fastmc.patch(nn.ModuleDict({"edited": ScaledScores(), "plain": outside.BiDAFAttention()}))
    assert (list(report.swapped), list(report.left)) == (["plain"], ["edited"])
