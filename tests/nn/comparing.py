"""Helpers for the module and adapter tests, which compare two modules and check that the fused kernels ran."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.ops.checking import is_float, upstream
from tests.targets import Target

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def launches():
    """Forces the CPU kernels and counts their launches. The op tests cover each instruction set."""
    with Target("cpu", "cpu").active() as target:
        yield target.launches


def assert_trained_fused(launches, op, count=1):
    assert (launches[op, "forward"], launches[op, "backward"]) == (count, count)


def is_data(x):
    """Whether `x` is a floating tensor to differentiate, as opposed to a mask of zeros and ones."""
    return is_float(x) and not ((x == 0) | (x == 1)).all()


def results(module, *args, call=None, **options):
    """Run `module` forward and backward, through `call(module, ...)` if that is given.

    Return the outputs, and the gradients of the floating arguments and of the parameters.
    """
    leaves = {id(x): x.detach().requires_grad_() for x in tree_leaves((args, options)) if is_data(x)}
    args, options = tree_map(lambda x: leaves.get(id(x), x), (args, options))
    torch.manual_seed(1)
    outputs = module(*args, **options) if call is None else call(module, *args, **options)
    floats = [y for y in tree_leaves(outputs) if is_float(y)]
    inputs = [*leaves.values(), *module.parameters()]
    return outputs, torch.autograd.grad(floats, inputs, [upstream(y) for y in floats], materialize_grads=True)


def assert_close(got, expected):
    """Allow for float32 rounding in sums of a few hundred terms, and no more."""
    torch.testing.assert_close(got, expected, rtol=2e-5, atol=2e-5)


def assert_same_results(ours, theirs, *args, **options):
    assert_close(results(ours, *args, **options), results(theirs, *args, **options))


def randomised(module):
    """Give `module` random parameters, so that none is left at an initial zero, and return it."""
    for parameter in module.parameters():
        torch.nn.init.uniform_(parameter, -0.5, 0.5)
    return module


def twins(ours, theirs, *args, **options):
    """Build one module of each class, with the same random parameters."""
    fused, stock = ours(*args, **options), randomised(theirs(*args, **options))
    fused.load_state_dict(stock.state_dict())
    return fused, stock
