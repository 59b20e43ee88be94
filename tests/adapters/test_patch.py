"""`patch` preserves a model's objects, hooks, optimizer and random state, and the model still copies and compiles."""

import copy
import io
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fastmc
from tests.adapters import look_alikes as outside
from tests.adapters.patching import patched_copy
from tests.nn.comparing import assert_close, assert_same_results, assert_trained_fused, needs_gpu


class NamedGRU(nn.GRU):
    def __init__(self):
        super().__init__(6, 6, 2, batch_first=True)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 6, batch_first=True), NamedGRU()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.flow, self.memory = outside.BiDAFAttention(0.0), outside.AttentionGRU()
        self.again = self.gru
        self.gru.weight_hh_l1 = self.gru.weight_hh_l0

    def forward(self, x):
        x = self.again(self.gru(self.lstm(x)[0])[0])[0]
        x, mask = self.attention(x, x, x)[0], torch.ones_like(x[..., 0])
        return self.memory(x, self.flow(x, x, mask, mask).mean(2).sigmoid())


def test_report_lists_each_module_once():
    model = Reader()
    report = fastmc.patch(model)
    assert str(report).splitlines() == [
        "fastmc.patch: 5 swapped, 0 left alone",
        "  swapped lstm: torch.nn.LSTM",
        "  swapped gru: torch.nn.GRU",
        "  swapped attention: torch.nn.MultiheadAttention",
        "  swapped flow: CS224n BiDAFAttention",
        "  swapped memory: DMN+ AttentionGRU",
    ]
    assert fastmc.patch(model) == fastmc.adapters.PatchReport({}, dict.fromkeys(report.swapped, "it is already fused"))


def test_modules_parameters_gradients_and_modes_are_the_same_objects():
    def identities():
        tensors = model.state_dict(keep_vars=True).items()
        modules = [(name, id(x), x.training) for name, x in model.named_modules()]
        return modules, [(name, id(x), x._version, id(x.grad), x.requires_grad) for name, x in tensors]

    model = Reader()
    model.lstm.eval().requires_grad_(False)
    model(torch.randn(3, 4, 6)).sum().backward()
    before, gradient = identities(), model.gru.weight_hh_l0.grad.clone()
    assert len(fastmc.patch(model).swapped) == 5
    assert identities() == before
    assert model.gru.weight_hh_l0.grad.equal(gradient)
    assert all(isinstance(model.lstm, kind) for kind in (nn.LSTM, fastmc.nn.LSTM))
    assert all(isinstance(model.gru, kind) for kind in (NamedGRU, fastmc.nn.GRU))


def test_optimizer_carries_on_across_the_swap(launches):
    stock, x = Reader(), torch.randn(3, 4, 6)
    models = stock, copy.deepcopy(stock)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.1)
        for step in range(4):
            if step == 2 and model is not stock:
                fastmc.patch(model)
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    assert_close(models[1].state_dict(), stock.state_dict())
    assert_trained_fused(launches, "recurrent", 10)


def test_hooks_stay_and_the_probe_does_not_run_them():
    model, seen = Reader(), []
    handles = [module.register_forward_hook(lambda module, *_: seen.append(module)) for module in model.children()]
    model.flow.c_weight.register_hook(seen.append)
    assert len(fastmc.patch(model).swapped) == 5
    assert seen == []
    model(torch.randn(3, 4, 6))
    assert seen == [model.lstm, model.gru, model.gru, model.attention, model.flow, model.memory]
    for handle in handles:
        handle.remove()
    model(torch.randn(3, 4, 6))
    assert len(seen) == 6


def test_pruning_before_and_parametrizing_after_work():
    stock, fused = nn.GRU(3, 4), nn.GRU(3, 4)
    fused.load_state_dict(stock.state_dict())
    for module in (stock, fused):
        prune.l1_unstructured(module, "weight_ih_l0", 0.5)
    assert fastmc.patch(fused).swapped
    for module in (stock, fused):
        parametrizations.weight_norm(module, "weight_hh_l0")
    assert_same_results(fused, stock, torch.randn(5, 2, 3))
    assert isinstance(parametrize.remove_parametrizations(fused, "weight_hh_l0"), fastmc.nn.GRU)


def test_random_state_is_not_disturbed():
    class Draws(outside.BiDAFAttention):
        def drop(self, x):
            random.random()
            np.random.rand()
            return super().drop(x)

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())

    model = nn.ModuleList([Reader(), Draws()])
    before = states()
    assert len(fastmc.patch(model).swapped) == 6
    assert states() == before


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu"), partial(torch.device, "meta")]
)
def test_works_inside_any_mode(context):
    with context():
        assert len(fastmc.patch(Reader()).swapped) == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_works_in_any_dtype(dtype):
    assert len(fastmc.patch(Reader().to(dtype)).swapped) == 5


@needs_gpu
def test_class_that_hard_codes_the_gpu_is_probed_there():
    class OnGPU(outside.AttentionGRU):
        def step(self, index, x, h, gate):
            return super().step(index, x, h.cuda(), gate)

    stock = OnGPU().cuda()
    before = torch.cuda.get_rng_state()
    fused = patched_copy(stock)
    assert torch.cuda.get_rng_state().equal(before)
    assert_same_results(fused, stock, *(x.cuda() for x in stock.example()))


def test_copies_are_independent_and_stay_tied(launches):
    stock = Reader()
    model, file = patched_copy(stock), io.BytesIO()
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert twin.again is twin.gru
        assert twin.gru.weight_hh_l1 is twin.gru.weight_hh_l0 is not model.gru.weight_hh_l0
        assert_same_results(twin, stock, torch.randn(3, 4, 6))
    assert_trained_fused(launches, "recurrent", 10)


def test_compiled_model_gives_the_same_numbers():
    stock = Reader()
    assert_same_results(torch.compile(patched_copy(stock), backend="eager"), stock, torch.randn(3, 4, 6))


def test_fresh_process_loads_a_patched_model_and_imports_nothing_heavy(tmp_path, pytestconfig):
    torch.save(patched_copy(Reader()), tmp_path / "model.pt")
    program = """if True:
        import sys, torch, fastmc
        model = torch.load(sys.argv[1], weights_only=False)
        assert isinstance(model.gru, fastmc.nn.GRU) and fastmc.patch(torch.nn.GRU(2, 2)).swapped
        heavy = "triton", "torch._dynamo", "rich", "fastmc.recipes", "deepctr_torch", "torch_rechub"
        print([name for name in heavy if name in sys.modules])
    """
    command = [sys.executable, "-c", program, tmp_path / "model.pt"]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).strip() == "[]"


def test_needs_a_module():
    with pytest.raises(TypeError, match="model is a dict"):
        fastmc.patch({})
