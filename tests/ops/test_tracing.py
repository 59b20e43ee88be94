"""The ops under opcheck, torch.compile and torch.export."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from fastmc import masked_attention
from fastmc.runtime import planning
from fastmc.runtime.registration import REGISTERED
from tests.ops.checking import assert_same_bits, each_dtype, evaluate, is_float, on
from tests.ops.examples import OPS, example

each_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_op
@each_dtype
def test_opcheck(target, op, dtype):
    function, args, options = on(target, *example(op, long=3, short=2), dtype=dtype)
    # opcheck sees wrong strides only with transposed inputs.
    args[0] = args[0].transpose(-2, -3).contiguous().transpose(-2, -3)
    with mock.patch.object(planning, "runner", wraps=planning.runner) as spy:
        function(*args, **options)
    record, call, *_ = spy.call_args.args
    tensors = [x.detach().requires_grad_() if is_float(x) else x for x in record.tensors(call)]
    registered, call = REGISTERED[record.name], record.call_of(tensors, record.options(call))
    torch.library.opcheck(registered.forward_op, tuple(registered.arguments(call, target.backend, True)))
    assert target.launches[op, "backward"]


@each_op
def test_compiles_once_for_all_lengths(target, op):
    compiled = torch.compile(example(op).function, fullgraph=True, dynamic=True, backend="aot_eager")
    for long, short in ((7, 5), (9, 4), (6, 8)):
        function, args, options = on(target, *example(op, long=long, short=short))
        target.launches.clear()
        with torch.compiler.set_stance("default" if long == 7 else "fail_on_recompile"):
            got = evaluate(compiled, args, options)
        assert target.launches == {(op, "forward"): 1, (op, "backward"): 1}
        assert_same_bits(got, evaluate(function, args, options))


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args, options):
        return self.function(*args, **options)


@each_op
@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_exported_program_runs_the_kernels_and_trains(target, op, strict):
    function, args, options = on(target, *example(op))
    program = torch.export.export(Wrapper(function), (args, options), strict=strict)
    assert f"fastmc.{op}" in str(program.graph)
    module, args = program.module(), tree_map(lambda x: x * 0.5, args)
    assert_same_bits(tree_leaves(module(args, options)), tree_leaves(function(*args, **options)))
    got = evaluate(lambda *args, **options: module(list(args), options), args, options)
    assert_same_bits(got, evaluate(function, args, options))


@pytest.mark.once
@pytest.mark.op("masked_attention")
def test_compiled_dropout_under_checkpointing_uses_one_mask(target):
    def attend(query, key, value):
        return checkpoint(masked_attention, query, key, value, None, 0.5, need_weights=True, use_reentrant=False)

    query, key, value = (x.requires_grad_() for x in on(target, *example("masked_attention").args))
    output, weights = torch.compile(attend, fullgraph=True, backend="aot_eager_decomp_partition")(query, key, value)
    assert 0.3 < float((weights == 0).float().mean()) < 0.7
    torch.testing.assert_close(torch.autograd.grad(output.sum(), value)[0], weights.mT @ torch.ones_like(output))


@pytest.mark.once
@pytest.mark.hardware
@each_op
def test_inductor(target, op):
    function, args, options = on(target, *example(op))
    args[0] = args[0].transpose(-2, -3).contiguous().transpose(-2, -3)
    got = evaluate(torch.compile(function, fullgraph=True), args, options)
    assert target.launches == {(op, "forward"): 1, (op, "backward"): 1}
    torch.testing.assert_close(got, evaluate(function, args, options))
