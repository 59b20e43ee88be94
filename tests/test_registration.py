"""The registered ops, which stored graphs call by position."""

from typing import NamedTuple

import pytest
import torch

from fastmc import backends
from fastmc.runtime import released
from fastmc.runtime.planning import Op
from fastmc.runtime.record import RECORDS, OpRecord
from fastmc.runtime.registration import REGISTERED
from tests.ops.checking import holes

WEIGHTS = "Tensor weight_ih, Tensor weight_hh, Tensor{0} bias_ih, Tensor{0} bias_hh"
RELEASED = {
    "trilinear_similarity": "Tensor context, Tensor query, Tensor weight, Tensor? bias",
    "bi_attention": "Tensor context, Tensor query, Tensor weight, Tensor? context_mask, Tensor? query_mask, "
    "Tensor? score_context, Tensor? score_query, str mode, bool zero_padding, bool concat, bool need_weights",
    "gated_gru": f"Tensor input, Tensor gate, {WEIGHTS.format('?')}, Tensor? mask, Tensor? h0, str mode, "
    "bool return_states",
    "recurrent": f"Tensor input, Tensor? mask, Tensor? h0, Tensor? c0, {WEIGHTS.format('?')}, "
    "Tensor? reverse_weight_ih, Tensor? reverse_weight_hh, Tensor? reverse_bias_ih, Tensor? reverse_bias_hh, str cell",
    "episodic_memory": "Tensor facts, Tensor question, Tensor? mask, Tensor gate_weight, Tensor gate_bias, "
    f"Tensor out_weight, Tensor out_bias, Tensor? bilinear, {WEIGHTS.format('')}, Tensor update_weight_ih, "
    "Tensor? update_weight_hh, Tensor update_bias_ih, Tensor? update_bias_hh, int passes",
    "gate_scores": "Tensor facts, Tensor question, Tensor memory, Tensor? mask, Tensor weight_pairs, Tensor offset, "
    "Tensor weight_out, Tensor bias_out, Tensor? weight_facts, Tensor? weight_match, Tensor? match_keys",
    "masked_attention": "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? key_mask, "
    "Tensor? query_mask, Tensor? seed, float dropout_p, float scale, str causal, bool need_weights",
    "recurrent_stack": "Tensor input, Tensor? mask, Tensor? reset, Tensor? batch_sizes, Tensor? h0, Tensor? c0, "
    "Tensor[] weights, str cell, int packed_batch, int layers, bool bidirectional, bool bias, int proj_size, "
    "float dropout, bool is_training, bool batch_first, bool time_major, bool may_round",
    "recurrent_cell": f"Tensor input, Tensor? h0, Tensor? c0, {WEIGHTS.format('?')}, str cell",
}


@pytest.mark.parametrize("op", RELEASED)
def test_released_schemas_are_unchanged(op):
    schema = getattr(torch.ops.fastmc, op).default._schema
    assert str(schema).startswith(f"fastmc::{op}({RELEASED[op]}, str backend, bool training")
    assert all(argument.has_default_value() for argument in schema.arguments[RELEASED[op].count(",") + 3 :])


def test_a_stored_call_of_gate_scores_still_runs_and_trains():
    facts, (question, memory, offset), mask = (
        torch.randn(3, 5, 4, requires_grad=True),
        torch.randn(3, 3, 4),
        holes(3, 5),
    )
    layers = torch.randn(4, 16), offset, torch.randn(4), torch.randn(1), torch.randn(4, 4), torch.randn(4, 2)
    fields = facts, question, memory, mask, *layers, torch.randn(3, 2, 4)
    scores, *saved = torch.ops.fastmc.gate_scores(*fields, "triton", True)
    c, q, m = facts, question[:, None], memory[:, None]
    features = torch.cat([c * q, c * m, (c - q).abs(), (c - m).abs(), c, c @ fields[-1].mT], 2)
    hidden = features @ torch.cat([layers[0], *layers[4:]], 1).T + offset[:, None]
    expected = torch.where(mask, hidden.tanh() @ layers[2] + layers[3], -1e4)
    torch.testing.assert_close(scores, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), facts) for y in (scores, expected)))
    assert len(saved) == 3


class Grown(NamedTuple):
    """A call that was released with only `x` and `factor`, and gained its other fields later."""

    x: torch.Tensor
    shift: torch.Tensor | None = None
    factor: float = 1.0
    power: int = 1


class GrownLauncher:
    NEEDS_OUTPUTS = False

    def allocate_saved(self, call):
        return []

    def forward(self, call, outputs, saved):
        outputs[0].copy_(call.x * call.factor**call.power + (0 if call.shift is None else call.shift))

    def backward(self, call, saved, output_grads, grads):
        for grad, factor in ((grads.x, call.factor**call.power), (grads.shift, 1)):
            if grad is not None:
                grad.copy_(output_grads[0] * factor)


def define(monkeypatch, name, call_type):
    monkeypatch.setitem(released.FIELDS, name, "x factor")
    monkeypatch.setitem(RECORDS, name, None)  # so that the record is gone after the test
    monkeypatch.setattr(backends, "launcher", lambda *_: GrownLauncher())
    unused = dict.fromkeys(["flops", "reference", "stock", "exported", "cases"])
    Op(OpRecord(name, call_type, lambda: None, shapes=lambda call: [call.x.shape], **unused))
    return REGISTERED[name]


def test_new_fields_follow_the_released_ones_with_their_defaults(monkeypatch):
    op = define(monkeypatch, "grown", Grown)
    x, shift = (torch.ones(2, requires_grad=True) for _ in range(2))
    [old], [new] = torch.ops.fastmc.grown(x, 3.0, "cpu", True), op.run(Grown(x, shift, 3.0, 2), "cpu", True)
    assert (old.tolist(), new.tolist()) == ([3, 3], [10, 10])
    assert [grad.tolist() for grad in torch.autograd.grad(old.sum() + new.sum(), [x, shift])] == [[12, 12], [1, 1]]


def test_a_new_field_without_a_default_is_refused(monkeypatch):
    class Breaking(NamedTuple):
        x: torch.Tensor
        factor: float
        power: int

    with pytest.raises(ImportError, match=r"Breaking\.power needs a default"):
        define(monkeypatch, "breaking", Breaking)
