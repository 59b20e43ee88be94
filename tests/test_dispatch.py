"""Which backend runs, and by which route."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import fastmc
from fastmc import backends
from fastmc.backends import cpu, native
from tests.ops.checking import evaluate
from tests.ops.examples import example

CPU, OPS = torch.device("cpu"), backends.OPS["cpu"]


@pytest.fixture(autouse=True)
def fresh_choices():
    backends.forget_choices()
    yield
    backends.forget_choices()


def chosen(op="gated_gru", device=CPU, dtype=torch.float32, width=8):
    return backends.choose(op, device, dtype, width)


@pytest.mark.parametrize("op", OPS)
def test_cpu_kernels_are_the_default_and_float64_is_plain(op):
    assert [chosen(op, dtype=dtype, width=5000) for dtype in backends.FUSED_DTYPES] == ["cpu"] * 3
    assert chosen(op, dtype=torch.float64) == "reference"


def test_use_backend_nests_restores_and_stays_in_its_thread():
    with fastmc.use_backend("reference"):
        with pytest.raises(KeyError), fastmc.use_backend("cpu"):
            {}[chosen()]
        assert chosen() == "reference"
        assert ThreadPoolExecutor(1).submit(chosen).result() == "cpu"
    assert chosen() == "cpu"


def test_use_backend_governs_only_its_own_ops():
    with fastmc.use_backend("cuda"):
        assert chosen("gated_gru") == "cpu"
        with pytest.raises(ValueError, match="'cuda' backend was requested"):
            chosen("masked_attention")


def test_request_that_cannot_be_served_raises():
    with fastmc.use_backend("cpu"), pytest.raises(ValueError, match="float64 runs on the reference"):
        chosen(dtype=torch.float64)
    with pytest.raises(ValueError, match="'gpu'"), fastmc.use_backend("gpu"):
        pass


def test_device_with_no_kernel_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [chosen(op, torch.device("mps")) for op in OPS] == ["reference"] * len(OPS)
    assert ["no kernels for mps" in str(warning.message) for warning in caught] == [True]


def test_width_beyond_the_gpu_kernels_falls_back():
    with pytest.warns(RuntimeWarning, match="widths up to 256"):
        assert chosen("masked_attention", torch.device("cuda"), width=257) == "reference"


@pytest.mark.parametrize("op", OPS)
def test_fallback_warns_and_compiles_whole(op, monkeypatch):
    function, args, options = example(op, long=3)
    options = {name: mask.sum(1) for name, mask in options.items()}
    expected = evaluate(function, args, options)
    monkeypatch.setattr(cpu, "_problem", "it is broken")
    backends.forget_choices()
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="it is broken"):
        got = evaluate(torch.compile(function, fullgraph=True, backend="aot_eager"), args, options)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_compiled_call_follows_use_backend():
    function, args, options = example("bi_attention")
    graphs = []
    compiled = torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for name in ("cpu", "reference"):
        with fastmc.use_backend(name):
            compiled(*args, **options)
    assert ["fastmc.bi_attention" in code for code in graphs] == [True, False]


@pytest.mark.once
@pytest.mark.op("masked_attention")
def test_tensors_whose_memory_is_not_their_value(target):
    x = torch.randn(2, 5, 8)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(fastmc.masked_attention(x, x, negated), fastmc.masked_attention(x, x, -x))
    fastmc.masked_attention(x.requires_grad_(), x, x).sgn().sum().backward()  # a gradient with no memory at all
    assert not x.grad.any()


@pytest.mark.once
@pytest.mark.op("gated_gru")
def test_batched_and_forward_mode_jacobians(target):
    function, (input, *rest), options = example("gated_gru", long=2, width=3)

    def jacobian(**how):
        return torch.autograd.functional.jacobian(lambda x: function(x, *rest, **options), input, **how)

    torch.testing.assert_close(jacobian(vectorize=True), jacobian())
    torch.testing.assert_close(jacobian(vectorize=True, strategy="forward-mode"), jacobian())


@pytest.mark.once
@pytest.mark.parametrize("op", OPS)
def test_output_may_be_changed_in_place(target, op):
    function, args, options = example(op)
    output = torch.utils._pytree.tree_leaves(function(args[0].requires_grad_(), *args[1:], **options))[0]
    [once] = torch.autograd.grad(output.sum(), args[0], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(output.mul_(2).sum(), args[0])[0], 2 * once)


def test_stale_or_missing_build_is_refused_clearly(monkeypatch):
    monkeypatch.setitem(sys.modules, "_stale", SimpleNamespace(INTERFACE_VERSION=0, __file__="old.so"))
    with pytest.raises(ImportError, match=r"old\.so is a stale build.*reinstall"):
        native.load("_stale")
    with pytest.raises(ImportError, match="not built"):
        native.load("_never_built")


def test_environment_is_read_and_import_is_light():
    code = """
import sys, torch, fastmc
print(fastmc.backends.choose("gated_gru", torch.device("cpu"), torch.float32, 8), fastmc.backends.cpu.describe())
with fastmc.use_backend("cpu"):
    x = torch.ones(1, 2, 3, requires_grad=True)
    fastmc.masked_attention(x, x, x).sum().backward()
print([name for name in ("triton", "torch._dynamo", "rich", "safetensors", "fastmc.recipes") if name in sys.modules])
"""
    environment = {**os.environ, "FASTMC_BACKEND": "reference", "FASTMC_CPU_ISA": "baseline"}
    lines = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).splitlines()
    assert lines[0].startswith("reference baseline ")
    assert lines[1] == "[]"
