"""The comparison with float64 that every op test uses."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import fastmc
from fastmc.runtime import forms

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
ULPS = 4


def on_hardware(*values):
    """Mark test parameters that would take minutes in an interpreter or emulator, so that those skip them."""
    return [pytest.param(value, marks=pytest.mark.hardware) for value in values]


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def moved(x, device, dtype=None):
    """`x` on `device` and, if floating, in `dtype`, with its strides and offset unchanged."""
    if not torch.is_tensor(x):
        return x
    memory = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    memory = memory.to(device, dtype if is_float(x) else None, copy=True)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def on(target, *values, dtype=None):
    """Copy `values` to the target's device and, if floating, to `dtype`."""
    return tree_map(lambda x: moved(x, target.device, dtype), values)


def upstream(y):
    """A fixed output gradient for `y`, whose values are exact in every dtype."""
    waves = torch.arange(y.numel(), dtype=torch.float64).mul(1.7).add(1).sin().mul(64).round() / 64
    return waves.view(y.shape).to(y)


def evaluate(function, args, options):
    """The outputs, and the gradient of every floating argument. The random state is the same each time."""
    args, options = tree_map(lambda x: x.detach().requires_grad_() if is_float(x) else x, (args, options))
    torch.manual_seed(1)
    outputs = tree_leaves(function(*args, **options))
    inputs = [x for x in tree_leaves((args, options)) if is_float(x)]
    grads = torch.autograd.grad(outputs, inputs, [upstream(y) for y in outputs], materialize_grads=True)
    assert [grad.dtype for grad in grads] == [x.dtype for x in inputs]
    return [y.detach() for y in outputs], list(grads)


def largest(x):
    return float(x.abs().max()) if x.numel() else 0.0


def assert_within_bound(got, plain, exact, factor, dtype, what):
    """Assert that the error of `got` against `exact` is at most `factor` times that of `plain`, plus a few ULPs."""
    for index, (ours, theirs, truth) in enumerate(zip(got, plain, exact, strict=True)):
        assert ours.shape == truth.shape, f"{what} {index}"
        # An element that overflows in plain PyTorch adds nothing to the bound.
        allowance = factor * largest((theirs.double() - truth).nan_to_num(0, 0, 0))
        bound = allowance + ULPS * torch.finfo(dtype).eps * max(1.0, largest(truth))
        error = largest(ours.double() - truth)
        assert error <= bound, f"{what} {index} {tuple(ours.shape)}: error {error:.3g} exceeds {bound:.3g}"


def with_larger_error(plain, exact, other_plain, other_exact):
    """`plain`, unless the other pair has a larger error: then `exact` plus that error."""
    error = other_plain.double() - other_exact
    return exact + error if largest(error.nan_to_num(0, 0, 0)) > largest((plain - exact).nan_to_num(0, 0, 0)) else plain


def nudged(x, generator):
    """`x` with each element moved by up to a unit in its last place."""
    if not is_float(x):
        return x
    steps = torch.randint(-1, 2, x.shape, generator=generator).to(x)
    return torch.where((steps == 0) | ~x.isfinite() | (x == 0), x, x.nextafter(steps * torch.inf))


def agrees(target, function, *args, dtype=torch.float32, wide=(), neighbours=0, **options):
    """Check the outputs and gradients on `target` against the reference in float64.

    Floating arguments are converted to `dtype`, except the tensors listed in `wide`, which stay float32. The bound
    comes from the error of plain PyTorch, which is the reference run in `dtype`. With `neighbours`, that error is the
    largest over the inputs and that many copies of them that differ in the last place.
    """

    def convert(dtype, wide=()):
        return lambda x: moved(x, target.device, torch.float32 if any(x is y for y in wide) else dtype)

    inputs = tree_map(convert(dtype, wide), (args, options))
    before = tree_map(convert(None), inputs)
    backward_launches = sum(count for (_, direction), count in target.launches.items() if direction == "backward")
    outputs, grads = evaluate(function, *inputs)
    assert (
        sum(count for (_, direction), count in target.launches.items() if direction == "backward") > backward_launches
    )
    assert all(y.dtype == dtype for y in outputs)
    with torch.no_grad():
        torch.manual_seed(1)
        inference = tree_leaves(function(*inputs[0], **inputs[1]))
    for now, then in zip(tree_leaves(inputs), tree_leaves(before), strict=True):
        if torch.is_tensor(now):
            torch.testing.assert_close(now, then, rtol=0, atol=0, equal_nan=True, msg="an input was written")

    with fastmc.use_backend("reference"), mock.patch.object(forms, "_HALVES", ()):
        exact = evaluate(function, *tree_map(convert(torch.float64), inputs))
        plain = evaluate(function, *tree_map(convert(dtype), inputs))
        generator = torch.Generator().manual_seed(0)
        for remaining in range(neighbours, -1, -1):
            try:
                assert_within_bound(outputs, plain[0], exact[0], 2, dtype, "output")
                assert_within_bound(inference, plain[0], exact[0], 2, dtype, "output without gradients")
                assert_within_bound(grads, plain[1], exact[1], 3, dtype, "gradient")
                return
            except AssertionError:
                if not remaining:
                    raise
            near = tree_map(lambda x: nudged(convert(dtype)(x), generator), inputs)
            results = evaluate(function, *near), evaluate(function, *tree_map(convert(torch.float64), near))
            plain = tree_map(with_larger_error, plain, exact, *results)


def holes(batch, length):
    """A padding mask with gaps anywhere. Sample 0 is whole, and sample 1 empty."""
    mask = torch.rand(batch, length) < 0.65
    mask[:1], mask[1:2] = True, False
    return mask


def lengths(batch, length):
    """Sample 0 is whole, and sample 1 empty."""
    return holes(batch, length).sum(1)


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
