"""Tests of `patch(model, example=...)`. A fake clock supplies all the timings, so no test depends on real time."""

import copy
import itertools
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastmc
from fastmc.adapters.adapter import adapter_of
from fastmc.adapters.trial import example as example_module
from fastmc.adapters.trial import replay
from fastmc.adapters.trial.state import SavedState
from fastmc.runtime import noise, timing
from tests.adapters import weight_drop
from tests.adapters.look_alikes import AttentionGRU
from tests.nn.comparing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:enable_nested_tensor")


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """The fake seconds for a swapped module's forward pass, by family (1 by default).

    A stock module takes 4, and a run of the whole example takes 10.
    """
    costs, run, ticks = {}, replay._Replay._run, itertools.count(0, 10)

    def timed_run(self, group, removal, *, backward):
        result = run(self, group, removal, backward=backward)
        seconds = costs.get(group[0].swaps[0].adapter.name, 1.0) if group else 4.0
        return result._replace(seconds=(seconds, seconds if result.gradients else 0.0))

    monkeypatch.setattr(replay._Replay, "_run", timed_run)
    monkeypatch.setattr(example_module, "clock", lambda devices: next(ticks))
    monkeypatch.setattr(noise, "_seconds_waited", dict)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(timing, "_FEWEST_ROUNDS", 1)
    return costs


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.rnn = nn.GRU(4, 6, 2, batch_first=True, dropout=dropout)
        self.attention = nn.MultiheadAttention(6, 2, dropout, batch_first=True)
        self.norm, self.p = nn.BatchNorm1d(5), dropout

    def forward(self, x):
        x = F.dropout(self.rnn(x)[0], self.p, self.training)
        x = x + self.p * torch.randn_like(x)
        return self.norm(self.attention(x, x, x, need_weights=False)[0])


def swapped_names(model):
    return [name for name, module in model.named_modules() if adapter_of(module)]


def patch_with(model, example, **options):
    report = fastmc.patch(model, example=example, **options)
    assert swapped_names(model) == list(report.swapped)
    assert not any("forward" in vars(module) for module in model.modules())
    return report


def encoder(dropout=0.0):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True), 2)


PADDING = torch.arange(5) >= torch.tensor([[5], [2], [3]])


def test_keeps_the_faster_swap_and_reports_both(costs, launches):
    costs["torch.nn.MultiheadAttention"] = 5.0
    x = torch.randn(3, 5, 4)
    report = patch_with(Tagger(), lambda model: model(x).square().sum().backward())
    assert report.speedups == {"rnn": 4.0, "attention": 0.8}
    assert str(report).splitlines() == [
        "fastmc.patch: 1 swapped, 1 left alone",
        "  swapped rnn: torch.nn.GRU (4.00x, 20% of the step)",
        "  left    attention: the swap is slower on the example's inputs (0.80x, 80% of the step)",
        "  the step took 10000.00 ms and now takes 10000.00 ms (1.00x)",
    ]
    assert launches["recurrent", "backward"] > 0
    assert launches["masked_attention", "backward"] > 0


def test_shares_count_every_call_and_no_backward_pass_that_the_example_leaves_out():
    model, x = nn.ModuleDict({"used": nn.GRU(4, 4), "unused": nn.GRU(4, 4)}), torch.randn(9, 2, 4)
    model["again"] = model["used"]
    report = patch_with(model, lambda model: [model["used"](x), model["again"](x), model["used"].forward(x[:2])])
    assert report.shares == {"used": 0.3}
    assert report.left == {"unused": "the example never calls it"}


@pytest.mark.parametrize(
    "context", [nullcontext, torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu", torch.bfloat16)]
)
@pytest.mark.parametrize("around_patch", [False, True])
def test_runs_in_the_example_s_own_modes(context, around_patch):
    class Watched(nn.GRU):
        def forward(self, x):
            if self is model.rnn:  # This excludes the probe's copy.
                seen.add(modes())
            return super().forward(x)

    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    def example(model):
        with nullcontext() if around_patch else context():
            return model(x)

    model, x, seen = Tagger(), torch.randn(3, 5, 4), set()
    model.rnn = Watched(4, 6, batch_first=True)
    with context() if around_patch else nullcontext():
        assert list(patch_with(model, example).swapped) == ["rnn", "attention"]
    with context():
        assert seen == {modes()}


def test_a_whole_training_step_with_dropout_leaves_no_trace():
    def step(model):
        model.train()
        random.random(), np.random.rand()
        loss = head(model(x) + torch.rand(6, generator=model.generator)).square().mean()
        loss.backward()
        optimizer.step()
        model.log.append(loss)
        model.latest = loss
        return loss.item()

    def state():
        tensors = [x, *model.parameters(), *model.buffers(), *head.parameters(), *head.buffers()]
        random_states = torch.get_rng_state(), model.generator.get_state(), np.random.get_state()[1:3]
        values = tensors, [t.grad for t in tensors], optimizer.state_dict()["state"], random_states
        objects = [(id(t), id(t.grad)) for t in tensors], list(vars(model)), list(map(id, model.log))
        return copy.deepcopy(values), (objects, model.training, random.getstate())

    model, head, x = Tagger(0.3), nn.BatchNorm1d(5), torch.randn(3, 5, 4, requires_grad=True)
    model.log, model.generator = [], torch.Generator()
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()])
    step(model)
    del model.latest
    model.eval()
    values, objects = state()
    report = patch_with(model, step)
    assert (list(report.swapped), report.notes) == (["rnn", "attention"], {})
    torch.testing.assert_close(state()[0], values, rtol=0, atol=0)
    assert state()[1] == objects


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_keeps_its_statistics():
    model, x = Tagger(), torch.randn(3, 5, 4)
    model.norm = torch.jit.script(model.norm)
    assert fastmc.patch(model, example=lambda model: model(x)).swapped
    assert not model.norm.running_mean.any()


def test_caches_are_restored_before_every_run():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.attention, self.cache = (
                nn.GRU(4, 4),
                fastmc.nn.MultiheadAttention(4, 2),
                fastmc.nn.KVCache(3),
            )

        def forward(self, x, *, cache):
            x = self.rnn(x)[0]
            return [self.attention(x, x, x, cache=each)[0] for each in (self.cache, cache)]

    model, cache, x = Decoder(), fastmc.nn.KVCache(3), torch.randn(2, 2, 4)
    with torch.no_grad():
        report = patch_with(model, lambda model: model(x, cache=cache))
    assert (list(report.swapped), report.notes) == (["rnn"], {})
    assert model.cache.steps == cache.steps == 0


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_example_that_raises_leaves_the_model_as_it_was(error):
    def example(model):
        model(torch.randn(3, 5, 4)).sum().backward()
        model.double()
        raise error

    model = Tagger()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error):
        fastmc.patch(model, example=example)
    assert not swapped_names(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(x.grad is None for x in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda layer, y: y * {nn.GRU: 1}[type(layer)], "the example raises KeyError"),
        (lambda layer, y: y * (type(layer) is nn.GRU), "the example's results differ"),
        (lambda layer, y: y if type(layer) is nn.GRU else y.detach() + 0 * y, "the example's gradients differ"),
    ],
)
def test_a_swap_that_breaks_its_caller_is_undone(use, reason):
    class Chain(nn.ModuleList):
        def forward(self, x):
            return use(self[1], self[1](self[0](x)[0])[0]).sum(0) + self[2](x)[0].sum()

    model, x = Chain(nn.GRU(4, 4, batch_first=True) for _ in range(3)), torch.randn(3, 5, 4)
    report = patch_with(model, lambda model: model(x).sum().backward())
    assert list(report.swapped) == ["0", "2"]
    assert reason in report.left["1"]


def test_a_swap_that_slows_the_whole_example_is_undone(monkeypatch):
    monkeypatch.setattr(example_module.Example, "seconds", lambda self, swapped: (9.0 + 9 * slows(swapped),))

    def slows(swapped):
        return any(x.module is model.rnn for x in swapped)

    model, x = Tagger(), torch.randn(3, 5, 4)
    report = patch_with(model, lambda model: model(x))
    assert report.left == {"rnn": "after the swap the whole example takes 2.00 times as long"}
    assert (list(report.swapped), report.step_seconds) == (["attention"], (9.0, 9.0))


def test_an_edit_that_the_probe_cannot_see_shows_on_real_inputs():
    class Truncated(AttentionGRU):
        def step(self, index, x, h, gate):
            return super().step(index, x, h.detach() if index == 38 else h, gate)

    assert fastmc.patch(Truncated()).swapped
    facts, gate = torch.randn(2, 40, 6), torch.rand(2, 40)
    assert "its gradients differ" in patch_with(Truncated(), lambda model: model(facts, gate)).left[""]


@pytest.mark.parametrize("training", [False, True])
def test_an_encoder_is_judged_with_all_that_is_inside_it(training):
    model, x = encoder(0.2).train(training), torch.randn(3, 5, 8)
    with torch.set_grad_enabled(training):  # in inference, torch never calls the attention modules
        report = patch_with(model, lambda model: model(x, src_key_padding_mask=PADDING).sum())
    assert len(report.swapped) == 5
    assert report.speedups == dict.fromkeys(report.swapped, 4.0)
    assert list(report.shares) == [""]
    assert "layers.0.self_attn: torch.nn.MultiheadAttention (4.00x with the module around it)" in str(report)


def test_the_modules_inside_a_slower_one_are_tried_by_themselves(costs):
    costs["torch.nn.TransformerEncoder"] = costs["torch.nn.TransformerEncoderLayer"] = 8.0
    x = torch.randn(3, 5, 8)
    report = patch_with(encoder(), lambda model: model(x, src_key_padding_mask=PADDING))
    assert list(report.swapped) == ["layers.0.self_attn", "layers.1.self_attn"]
    assert {report.speedups[name] for name in report.left} == {0.5}


@pytest.mark.parametrize("reads_padding", [False, True])
def test_skipping_the_padding_is_undone_if_the_model_reads_it(reads_padding):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = encoder(0.2), nn.Linear(8, 3)

        def forward(self, x):
            x = self.encoder(x, src_key_padding_mask=PADDING)
            return self.head(x.mean(1) if reads_padding else x[~PADDING])

    model, x = Classifier(), torch.randn(3, 5, 8)
    report = patch_with(model, lambda model: model(x), skip_padding=True)
    assert "encoder" in report.swapped
    assert ("the example's results differ" in report.notes.get("encoder", "")) == reads_padding
    assert model.encoder(x, src_key_padding_mask=PADDING)[PADDING].any() == reads_padding


@pytest.mark.parametrize("reads_padding", [False, True])
def test_skipping_the_padding_is_undone_if_a_loss_without_a_backward_pass_reads_it(reads_padding):
    def loss(model):
        output = model(x, src_key_padding_mask=PADDING)
        return (output if reads_padding else output[~PADDING]).square().mean()

    model, x = encoder(), torch.randn(3, 5, 8)
    expected = loss(model)
    report = patch_with(model, loss, skip_padding=True)
    assert_close(loss(model), expected)
    assert ("without padding" in report.swapped[""]) != reads_padding


@pytest.mark.parametrize("form", weight_drop.FORMS)
def test_weight_dropout(form):
    model, x = form(), torch.randn(5, 2, 4)
    before = copy.deepcopy(model.state_dict())
    report = fastmc.patch(model, example=lambda model: model(x)[0].square().sum().backward())
    assert (len(report.swapped), report.left, report.notes) == (1, {}, {})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("returns", [True, False])
def test_an_example_whose_result_is_the_padding_keeps_it(returns):
    model, x = encoder(), torch.randn(3, 5, 8)
    expected = model(x, src_key_padding_mask=PADDING)
    report = patch_with(model, lambda model: [model(x, src_key_padding_mask=PADDING)][:returns], skip_padding=True)
    assert "the example's results differ" in report.notes[""]
    assert_close(model(x, src_key_padding_mask=PADDING), expected)


def test_an_example_leaves_nothing_behind_outside_the_model():
    model, x, total = nn.GRU(4, 6), torch.randn(5, 2, 4), torch.zeros(())
    temperature, offset = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    offset.grad, model.seen = torch.tensor(3.0), np.zeros(2)
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    before = copy.deepcopy([x.state_dict() for x in (optimizer, scheduler, scaler)])

    def step(model):
        loss = (model(x)[0] * temperature + offset).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        total.add_(loss.detach())
        model.seen += 1

    assert patch_with(model, step).swapped
    assert (temperature.grad, temperature.item(), offset.grad.item(), total.item()) == (None, 1, 3, 0)
    assert not model.seen.any()
    assert [x.state_dict() for x in (optimizer, scheduler, scaler)] == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x = torch.randn(3, 5, 4, requires_grad=True)
    report = patch_with(Tagger(0.3), lambda m: checkpoint(m, x, use_reentrant=reentrant).square().sum().backward())
    assert (list(report.swapped), report.notes) == (["rnn", "attention"], {})
    assert x.grad is None


def test_an_example_that_never_repeats_is_checked_for_errors_alone():
    batches = iter(torch.randn(100, 3, 5, 4))
    report = patch_with(Tagger(), lambda model: model(next(batches)))
    assert list(report.swapped) == ["rnn", "attention"]
    assert "changes from run to run" in report.notes[""]


@pytest.mark.parametrize("last", [nn.Softmax(2), nn.LayerNorm(6)])
def test_a_loss_that_cancels_to_rounding_noise_undoes_nothing(last):
    x = torch.randn(3, 5, 4)

    def example(model):
        (loss := model(x).sum()).backward()
        return loss

    assert not patch_with(nn.Sequential(Tagger(), last), example).left


def test_the_patched_model_still_gives_the_same_numbers():
    stock, x = Tagger().eval(), torch.randn(3, 5, 4)
    model = copy.deepcopy(stock)
    assert patch_with(model, lambda model: model(x)).swapped
    assert_close(model(x), stock(x))


def test_the_clock_waits_for_a_gpu(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    timing.clock([torch.device("cpu"), torch.device("cuda", 1)])
    assert waited == [torch.device("cuda", 1)]


def test_saved_state_restores_edits_that_bypass_the_version_counter():
    layer = nn.Linear(2, 2)
    layer.register_buffer("unset", torch.full((1,), torch.nan).expand(3))
    expected, state = copy.deepcopy(layer.state_dict()), SavedState(layer)
    layer.weight.data.add_(1)
    layer.bias.data = torch.zeros(5)
    state.restore()
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (nn.GRU(2, 2), torch.zeros(2), "example is a Tensor, but must be a function"),
        (nn.GRU(2, 2, device="meta"), print, "weight_ih_l0 is on the meta device"),
        (nn.Sequential(nn.LazyLinear(2)), print, "0.weight, which is lazy"),
    ],
)
def test_bad_examples(model, example, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastmc.patch(model, example=example)
