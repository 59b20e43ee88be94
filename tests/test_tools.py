"""The ops under torch's profiler and FlopCounterMode, and without torch's private APIs."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastmc
from fastmc import private
from fastmc.runtime import choosing
from tests.ops.checking import assert_same_bits, evaluate
from tests.ops.examples import OPS, example

each_op = pytest.mark.parametrize("op", OPS)


@each_op
@pytest.mark.parametrize("backend", ["cpu", "torch", "reference"])
def test_the_profiler_names_the_op(op, backend):
    with fastmc.use_backend(backend):
        for _ in range(2):
            evaluate(*example(op))  # so that the profiled call follows a plan
        with torch.profiler.profile() as profile:
            evaluate(*example(op))
    names = {event.name for event in profile.events()}
    assert f"fastmc::{op}" in names
    assert backend != "cpu" or f"fastmc::{op}_backward" in names


def flops(function, *args, **options):
    with FlopCounterMode(display=False) as counter:
        function(*args, **options)
    return counter.get_total_flops()


@each_op
def test_flop_count_matches_that_of_the_reference(op):
    function, args, options = example(op, width=64)
    counted = flops(function, *args, **options)
    with fastmc.use_backend("reference"):
        assert counted == pytest.approx(flops(function, *args, **options), rel=0.01)
    assert flops(evaluate, function, args, options) == 3 * counted


@pytest.fixture
def public_routes(monkeypatch):
    """Hide torch's private APIs from `fastmc.private`, so that it takes its public fallbacks."""
    for name in ("_SEES_MODES", "_SEES_TRANSFORMS", "_SEES_BATCHED", "_SEES_LAZY_ZEROS"):
        monkeypatch.setattr(private, name, False)
    monkeypatch.setattr(private, "_has", lambda *_: False)
    monkeypatch.delattr(torch, "_foreach_copy_")
    choosing.forget_choices()


@each_op
def test_the_ops_work_without_the_private_apis(op, request):
    function, (first, *rest), options = example(op, long=3)

    def loss(x):
        return sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(function(x, *rest, **options)))

    expected = evaluate(function, [first, *rest], options), torch.func.grad(loss)(first)
    request.getfixturevalue("public_routes")
    assert_same_bits((evaluate(function, [first, *rest], options), torch.func.grad(loss)(first)), expected)


def test_private_apis_are_used_in_one_module():
    package = Path(fastmc.__file__).parent
    pattern = re.compile(
        r"\b(torch|triton|forward_ad)(\.\w+)*\._[a-zA-Z]|\._(flat_weights|version|forward_hooks|schema)\b"
    )
    users = {path.name for path in package.rglob("*.py") if pattern.search(path.read_text())}
    assert users == {"private.py"}
