"""The choice of a call's backend, the routes for unusual tensors, and the checks on loading a native module."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fastmc
from fastmc import backends
from fastmc.backends import cpu, native
from fastmc.backends.interface import Decline
from fastmc.runtime import choosing
from tests.ops.checking import evaluate
from tests.ops.examples import OPS, example


@pytest.fixture(autouse=True)
def fresh_choices():
    choosing.forget_choices()
    yield
    choosing.forget_choices()


def call_of(op, dtype=torch.float32, width=8):
    """Capture the call that an op's example builds, without running it."""
    function, args, options = example(op, width=width)
    with mock.patch.object(choosing, "choose", side_effect=LookupError) as spy, pytest.raises(LookupError):
        function(*[x.to(dtype) for x in args], **options)
    return spy.call_args.args[1]


def chosen(op="gated_gru", device=None, **how):
    """The backend that an op's example would get. A `device` is faked, so it need not exist."""
    call = call_of(op, **how)
    if device:
        call = call._replace(
            **{
                call._fields[0]: SimpleNamespace(
                    device=device, is_cuda=device.type == "cuda", dtype=call[0].dtype, shape=call[0].shape
                )
            }
        )
    return choosing.choose(op, call).backend


@pytest.mark.parametrize("op", OPS)
def test_cpu_kernels_are_the_default_and_float64_goes_to_torch(op):
    assert [chosen(op, dtype=dtype, width=300) for dtype in backends.FUSED_DTYPES] == ["cpu"] * 3
    assert chosen(op, dtype=torch.float64) == "torch"


def test_use_backend_nests_restores_and_stays_in_its_thread():
    with fastmc.use_backend("reference"):
        with pytest.raises(KeyError), fastmc.use_backend("cpu"):
            raise KeyError(chosen())
        assert chosen() == "reference"
        assert ThreadPoolExecutor(1).submit(chosen).result() == "cpu"
    assert chosen() == "cpu"


def test_use_backend_governs_only_its_own_ops():
    with fastmc.use_backend("cuda"):
        assert chosen("gated_gru") == "cpu"
        with pytest.raises(ValueError, match="'cuda' backend was requested"):
            chosen("masked_attention")


def test_request_that_cannot_be_served_raises():
    with fastmc.use_backend("cpu"), pytest.raises(ValueError, match=r"no kernel takes torch\.float64"):
        chosen(dtype=torch.float64)
    with pytest.raises(ValueError, match="'gpu'"), fastmc.use_backend("gpu"):
        pass


def test_device_with_no_kernel_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [chosen(op, torch.device("mps")) for op in OPS] == ["torch"] * len(OPS)
    assert ["no kernels for mps" in str(warning.message) for warning in caught] == [True]


def test_width_beyond_the_gpu_kernels_falls_back():
    with pytest.warns(RuntimeWarning, match="widths up to 256"):
        assert chosen("masked_attention", torch.device("cuda"), width=257) == "torch"


@pytest.mark.parametrize("op", OPS)
def test_fallback_warns_and_compiles_to_one_graph(op, monkeypatch):
    function, args, options = example(op, long=3)
    options = {name: mask.sum(1) for name, mask in options.items()}
    expected = evaluate(function, args, options)
    monkeypatch.setattr(cpu, "_load_error", "it is broken")
    choosing.forget_choices()
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="it is broken"):
        got = evaluate(torch.compile(function, fullgraph=True, backend="aot_eager"), args, options)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "deterministic", "expected"),
    [({}, False, "torch"), ({"dropout_p": 0.1}, False, "cpu"), ({}, True, "cpu")],
    ids=["plain", "dropout", "deterministic"],
)
def test_a_slower_call_goes_to_torch_unless_it_has_dropout_or_must_be_deterministic(
    monkeypatch, options, deterministic, expected
):
    monkeypatch.setattr(cpu, "declines", lambda device, call: Decline("it is long", is_able=True))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    call = call_of("masked_attention")._replace(**options)
    choice = choosing.choose("masked_attention", call)
    assert choice.backend == expected
    assert (choice.reason == "it is long") == (expected == "torch")
    with fastmc.use_backend("cpu"):
        assert choosing.choose("masked_attention", call).backend == "cpu"


def test_explain_prints_the_backend_and_the_reason_once_for_each_signature(monkeypatch, capsys):
    monkeypatch.setattr(choosing, "_EXPLAIN", True)
    x = torch.ones(1, 2, 3)
    for query in (x, x, x.double()):
        fastmc.masked_attention(query, query, query)
    assert capsys.readouterr().err.splitlines() == [
        "fastmc: masked_attention (1, 1, 2, 3) float32 on cpu runs on 'cpu': its kernels serve the call",
        "fastmc: masked_attention (1, 1, 2, 3) float64 on cpu runs on 'torch': no kernel takes torch.float64",
    ]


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
    fastmc.masked_attention(x.requires_grad_(), x, x).sgn().sum().backward()  # sgn gives a lazy zero gradient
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


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields[:-1], "has the field window_right in calls.py, where calls.h has None"),
        (lambda fields: [*fields, ("window", "int")], "has the field None in calls.py, where calls.h has window"),
        (lambda fields: [fields[1], fields[0], *fields[2:]], "has the field query in calls.py, where calls.h has key"),
        (lambda fields: [*fields[:-1], ("window_right", "bool")], "MaskedAttention.window_right is .*int.* but bool"),
        (lambda fields: [*fields[:-3], ("align", ("none",)), *fields[-2:]], "MaskedAttention.align is .*top_left"),
    ],
    ids=["missing", "extra", "swapped", "retyped", "unknown value"],
)
def test_a_call_that_differs_between_python_and_cpp_is_refused(monkeypatch, edit, message):
    calls = {"MaskedAttention": edit(cpu.module().CALLS["MaskedAttention"])}
    built = SimpleNamespace(INTERFACE_VERSION=native.INTERFACE_VERSION, CALLS=calls, __file__="other.so")
    monkeypatch.setitem(sys.modules, "_other", built)
    with pytest.raises(ImportError, match=message):
        native.load("_other")


def test_a_mismatch_stops_the_import_of_fastmc():
    code = "import _fastmc_cpu; _fastmc_cpu.CALLS['GatedGRU'].pop(); import fastmc"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode
    assert "GatedGRU has the field packed_batch in calls.py" in done.stderr


def test_environment_is_read_and_no_slow_module_is_imported():
    code = """
import sys, torch, fastmc
print(fastmc.runtime.choosing.choose("gated_gru", [torch.ones(1)]).backend, fastmc.backends.cpu.describe())
with fastmc.use_backend("cpu"):
    x = torch.ones(1, 2, 3, requires_grad=True)
    fastmc.masked_attention(x, x, x).sum().backward()
print([name for name in ("triton", "torch._dynamo", "rich", "safetensors", "fastmc.recipes") if name in sys.modules])
"""
    environment = {**os.environ, "FASTMC_BACKEND": "reference", "FASTMC_CPU_ISA": "baseline"}
    lines = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).splitlines()
    assert lines[0].startswith("reference baseline ")
    assert lines[1] == "[]"
