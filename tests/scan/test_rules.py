"""The rules for every op, as they apply to `scan`, and the cells that cannot be fused."""

import gc
import itertools
import random
import weakref
from collections import namedtuple
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fastmc
from fastmc.cells.traced import tracer
from fastmc.cells.traced.recording import Recorder
from tests.ops.checking import assert_same_bits, holes
from tests.scan.checking import agrees, fused, plain_loop

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


class NormedLSTM(nn.Module):
    def __init__(self, inputs=5, size=7):
        super().__init__()
        self.size, self.gates, self.norm = size, nn.Linear(inputs + size, 4 * size), nn.LayerNorm(4 * size)

    def forward(self, x, state):
        i, f, g, o = self.norm(self.gates(torch.cat([x, state[0]], 1))).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def start(self, batch):
        return tuple(torch.randn(2, batch, self.size))


@pytest.mark.parametrize(("batch", "length", "size"), [(70, 9, 40), (2, 150, 24), (3, 6, 300)])
@pytest.mark.parametrize("threads", [1, 3])
def test_many_groups_chunks_and_threads(batch, length, size, threads):
    cell, before = NormedLSTM(33, size), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        agrees(
            cell,
            torch.randn(batch, length, 33),
            cell.start(batch),
            mask=holes(batch, length),
            reset=torch.rand(batch, length) < 0.1,
            reverse=True,
        )
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("kind", ["RNNCell", "GRUCell", "LSTMCell"])
@pytest.mark.parametrize("form", ["stock", "patched"])
def test_torchs_cells(kind, form):
    cell = getattr(nn, kind)(4, 6)
    if form == "patched":
        assert fastmc.patch(cell).swapped
    agrees(cell, torch.randn(3, 8, 4), tuple(torch.randn(2, 3, 6)) if kind == "LSTMCell" else torch.randn(3, 6))


@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.parametrize("build", [NormedLSTM, partial(nn.LSTMCell, 5, 7)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_frozen_cell_runs_on_its_packed_weights(build, weights, mode, monkeypatch):
    cell, x, state = fastmc.freeze(build(), weights=weights), torch.randn(3, 8, 5), tuple(torch.randn(2, 3, 7))
    monkeypatch.setattr(fastmc.weights.FrozenWeight, "thaw", None)
    with mode():
        close(fused(cell, x, state), plain_loop(cell, x, state), rtol=0, atol=1e-5 if weights == "float32" else 1e-2)


def test_inputs_of_any_rank_and_dtype_and_a_named_state():
    State = namedtuple("State", "h total")

    def cell(inputs, state):
        image, flag, count = inputs
        h = torch.where(flag[:, None], image.flatten(1) + state.h, state.h * count.unsqueeze(1)).tanh()
        return State(h, state.total + h.sum(1, keepdim=True))

    inputs = torch.randn(3, 5, 2, 3), torch.rand(3, 5) < 0.5, torch.randint(3, (3, 5))
    agrees(cell, inputs, State(torch.randn(3, 6), torch.randn(3, 1)))


def test_lengths_and_empty_batches():
    cell, x = NormedLSTM(), torch.randn(3, 4, 5)
    state, lengths = cell.start(3), torch.tensor([4, 0, 2])
    close(fused(cell, x, state, mask=lengths), plain_loop(cell, x, state, torch.arange(4) < lengths[:, None]))
    outputs, last = fastmc.scan(cell, x[:, :0], state)
    assert outputs.shape == (3, 0, 7)
    assert_same_bits(last, state)
    assert fastmc.scan(cell, x[:0], cell.start(0))[0].shape == (0, 4, 7)


@pytest.mark.parametrize("mode", ["bfloat16", "float16", "autocast"])
@pytest.mark.parametrize("build", [NormedLSTM, partial(nn.RNNCell, 5, 7)])
def test_half_precision_has_the_loops_dtypes_and_no_more_error(mode, build):
    cell, x = build(), torch.randn(3, 9, 5)
    state = cell.start(3) if build is NormedLSTM else torch.randn(3, 7)
    exact, dtype = plain_loop(cell, x, state)[0], getattr(torch, mode.replace("autocast", "float32"))
    cell, x, state = cell.to(dtype), x.to(dtype), torch.utils._pytree.tree_map(lambda s: s.to(dtype), state)
    with torch.autocast("cpu", enabled=mode == "autocast"):
        got = fused(cell, x, state)[0]
        with fastmc.use_backend("torch"):
            plain = fastmc.scan(cell, x, state)[0]
    assert got.dtype == plain.dtype
    assert (got - exact).norm() <= 1.5 * (plain - exact).norm()
    got.sum().backward()
    assert all(p.grad.isfinite().all() for p in cell.parameters())


def test_second_derivatives_and_function_transforms():
    cell, x = NormedLSTM(), torch.randn(3, 4, 5, requires_grad=True)
    state, mask = cell.start(3), holes(3, 4)

    def penalty_gradients(run):
        [grad] = torch.autograd.grad(run(cell, x, state, mask=mask)[0].sin().sum(), x, create_graph=True)
        return grad, torch.autograd.grad(grad.square().sum(), [x, *cell.parameters()])

    close(penalty_gradients(fused), expected := penalty_gradients(plain_loop))
    close(torch.func.grad(lambda x: fastmc.scan(cell, x, state, mask=mask)[0].sin().sum())(x), expected[0])


@pytest.mark.parametrize(
    "draw",
    [
        partial(F.dropout, p=0.25),
        lambda x: x * torch.bernoulli(x * 0.75) / 0.75,
        lambda x: x * (torch.rand(x.shape) > 0.25) / 0.75,
    ],
)
def test_random_numbers_are_fresh_at_each_step_and_repeat_under_a_seed(draw):
    x = torch.ones(8, 50, 64, requires_grad=True)

    def run(x):
        return fused(lambda x, h: draw(x) + 0 * h, x, torch.zeros(8, 64))[0]

    # The first call records two steps, and the one in backward only one. Neither may move the generator.
    outputs = checkpoint(run, x, use_reentrant=False)
    assert 0.23 < (outputs == 0).float().mean() < 0.27
    assert not outputs[:, 0].equal(outputs[:, 1])
    close(torch.autograd.grad(outputs.sum(), x)[0], outputs)


def test_gaussian_noise():
    outputs, _ = fused(lambda x, h: x + 2 * torch.randn_like(h), torch.ones(8, 50, 64), torch.zeros(8, 64))
    close(torch.std_mean(outputs), (torch.tensor(2.0), torch.tensor(1.0)), rtol=0, atol=0.05)


def test_a_cell_is_never_stale():
    cell, x = NormedLSTM(), torch.randn(2, 5, 5)
    state = cell.start(2)
    for change in (
        lambda: cell.gates.weight.data.mul_(2),
        lambda: setattr(cell.norm, "eps", 0.5),
        lambda: prune.l1_unstructured(cell.gates, "weight", 0.5),
        lambda: cell.norm.register_forward_hook(lambda module, args, y: y / 2),
        lambda: setattr(cell, "norm", nn.Tanh()),
    ):
        for _ in range(3):
            fused(cell, x, state)
        change()
        close(fused(cell, x, state), plain_loop(cell, x, state))


def test_what_the_result_does_not_depend_on_gets_no_gradient():
    used, unused = torch.randn(2, 4, 4).unbind()
    used.requires_grad_(), unused.requires_grad_()
    fused(lambda x, h: [x @ unused, h @ used][1], torch.randn(2, 3, 4), torch.randn(2, 4))[0].sum().backward()
    assert used.grad is not None
    assert unused.grad is None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Counting(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.count, self.seen = kind, 0, []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, h):
        if self.kind == "number":
            self.count += 1
        elif self.kind == "list":
            self.seen.append(h)
        elif self.kind == "buffer":
            self.total += 1
        else:
            self.total = self.total + 1
        return (x + h).tanh() * (self.count // 3 + len(self.seen) // 3 + self.total + 1)


def with_hook(x, h):
    h = x + h
    if h.requires_grad:
        h.register_hook(lambda grad: grad / 2)
    return h


def counting_in_a_variable():
    count = 0

    def cell(x, h):
        nonlocal count
        count += 1
        return x + h * (count < 4)

    return cell


def with_batch_norm():
    norm = nn.BatchNorm1d(4)
    return lambda x, h: norm(x + h) + norm.running_mean


UNFUSABLE = {
    "mixes the samples.*mean": lambda: lambda x, h: x + h.mean(0),
    "mixes the samples.*add": lambda: lambda x, h: x + h.T,
    "mixes the samples of a batch$": lambda: lambda x, h: (x + h).roll(1, 0),
    "branches": lambda: lambda x, h: x if h.sum() > 0 else -x,
    "reads a tensor's values": lambda: lambda x, h: x * h.tolist()[0][0],
    "hook on a tensor": lambda: with_hook,
    "autograd.Function": lambda: lambda x, h: x + Reversed.apply(h),
    "sort": lambda: lambda x, h: (x + h).sort(1).values,
    "float16": lambda: lambda x, h: (x + h).half().float(),
    "indices": lambda: lambda x, h: x + h.max(1, keepdim=True).indices,
    "own state \\('count'": lambda: Counting("number"),
    "own state \\(a list": lambda: Counting("list"),
    "own state \\('total'": lambda: Counting("assigned buffer"),
    "own state \\(a variable": counting_in_a_variable,
    "tensor of its own": lambda: Counting("buffer"),
    "changes a tensor of its own|batch_norm": with_batch_norm,
}


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_a_cell_that_cannot_be_fused_runs_as_a_loop_and_warns_once(reason):
    x, h = torch.randn(4, 6, 4, requires_grad=True), torch.randn(4, 4)

    def twice(run):
        cell = UNFUSABLE[reason]()
        return [(y := run(cell, x, h)[0], torch.autograd.grad(y.sin().sum(), x)) for _ in range(2)]

    with pytest.warns(RuntimeWarning, match=f"scan.*({reason})") as caught:
        close(twice(fastmc.scan), twice(plain_loop))
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f"'cpu' backend was requested.*({reason})"):
        fused(UNFUSABLE[reason](), x, h)


@pytest.mark.parametrize(
    ("source", "reason"), [(itertools.count().__next__, "second step"), (lambda: random.random() < 2, "random numbers")]
)
def test_state_that_no_snapshot_shows_is_found_at_the_second_step(source, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        fastmc.scan(lambda x, h: x + h * source() + 0.123, torch.randn(2, 3, 4), torch.zeros(2, 4))


@pytest.mark.filterwarnings("error")
def test_errors_name_their_cause():
    x, h = torch.randn(2, 3, 4), torch.zeros(2, 4)
    for error, message, args, options in [
        (TypeError, "cell is a int", (1, x, h), {}),
        (TypeError, "state is a NoneType", (torch.add, x, None), {}),
        (ValueError, r"state has shape \(4,\)", (torch.add, x, h[0]), {}),
        (ValueError, r"inputs has shape \(3, 2, 4\)", (torch.add, x.transpose(0, 1), h), {}),
        (ValueError, r"returned \[\(2, 8\)\]", (lambda x, h: torch.cat([x, h], 1), x, h), {}),
        (ValueError, "holds the length 9", (torch.add, x, h), {"mask": torch.tensor([9, 1])}),
        (RuntimeError, "shapes cannot be multiplied", (lambda x, h: h @ torch.ones(5, 4), x, h), {}),
    ]:
        with pytest.raises(error, match=message):
            fastmc.scan(*args, **options)


class Model(nn.Module):
    def __init__(self, reverse=False):
        super().__init__()
        self.cell, self.reverse = NormedLSTM(), reverse

    def forward(self, x, mask, reset):
        zeros, scale = x.new_zeros((x.shape[0], 7)), x[:, 0].sigmoid()
        outputs, (_, c) = fastmc.scan(
            lambda x, s: self.cell(x * scale, s), x, (zeros, zeros), mask=mask, reset=reset, reverse=self.reverse
        )
        return outputs, c


def batch_of(batch, length):
    return torch.randn(batch, length, 5), holes(batch, length), torch.rand(batch, length) < 0.3


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled(fullgraph):
    torch.compiler.reset()
    model = Model()
    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
    for args in [batch_of(3, 2)] + [batch_of(4, 6)] * (not fullgraph):
        got, expected = compiled(*args), model(*args)
        (close if fullgraph else assert_same_bits)(got, expected)
        close(*(torch.autograd.grad(y[0].sum(), list(model.parameters())) for y in (got, expected)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("exporter", "reverse"), [("onnx", True), ("onnx by tracing", False), ("trace", True), ("export", False)]
)
def test_an_exported_loop_takes_any_length(exporter, reverse, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    model, example, other = Model(reverse).eval(), batch_of(3, 4), batch_of(5, 9)
    sizes, names = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}] * 3, ["x", "mask", "reset"]
    if exporter == "trace":
        got = torch.jit.trace(model, example)(*other)
    elif exporter == "export":
        got = torch.export.export(model, example, dynamic_shapes=sizes).module()(*other)
    else:
        onnxruntime = pytest.importorskip("onnxruntime")
        axes = (
            {"dynamic_shapes": sizes}
            if exporter == "onnx"
            else {"dynamo": False, "dynamic_axes": {name: [0, 1] for name in names}}
        )
        torch.onnx.export(model, example, tmp_path / "scan.onnx", input_names=names, **axes)
        session = onnxruntime.InferenceSession(tmp_path / "scan.onnx")
        got = tuple(
            map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in zip(names, other, strict=True)}))
        )
    close(got, model(*other))


def test_values_that_are_cheap_to_compute_again_are_not_saved():
    saved, x, h = [], torch.randn(4, 50, 32, requires_grad=True), torch.zeros(4, 32)

    def cell(x, h):
        return torch.tanh((x * h + x) * (h - x))

    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        outputs, _ = fastmc.scan(cell, x, h)
    assert max(y.numel() for y in saved) < 2.1 * x.numel()  # the state before each step, and after it
    with fastmc.use_backend("torch"):
        expected, _ = fastmc.scan(cell, x, h)
    torch.testing.assert_close(*(torch.autograd.grad(y[:, :4].sum(), x) for y in (outputs, expected)))


def test_a_training_call_leaves_nothing_of_its_recording_behind():
    linear, x, rows = torch.nn.Linear(4, 4), torch.randn(3, 5, 4, requires_grad=True), []

    class Watched(Recorder):
        def add_row(self, row):
            rows.append(weakref.ref(row))
            return super().add_row(row)

    with mock.patch.object(tracer, "Recorder", Watched):
        for _ in range(3):
            fastmc.scan(lambda x, h: (x * linear(h)).tanh(), x, torch.zeros(3, 4))[0].sum().backward()
    gc.collect()
    assert rows
    assert not [row for row in rows if row() is not None]
