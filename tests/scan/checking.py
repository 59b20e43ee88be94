"""The comparison of a fused cell with the plain loop, in float64."""

import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import fastmc
from fastmc import backends


def plain_loop(cell, inputs, state, mask=None, reset=None, reverse=False):
    """This shares no code with `scan`."""
    batch, length = tree_leaves(inputs)[0].shape[:2]
    mask = torch.ones(batch, length, dtype=torch.bool) if mask is None else mask
    reset, outputs, clears = (
        torch.zeros_like(mask) if reset is None else reset,
        [],
        torch.zeros(batch, dtype=torch.bool),
    )

    def choose(flags, new, old):
        return torch.where(flags.view(-1, *[1] * (new.dim() - 1)), new, old)

    for t in range(length)[:: -1 if reverse else 1]:
        keep = mask[:, t]
        clears = clears if reverse else reset[:, t]
        x = tree_map(lambda x: choose(keep, x[:, t], torch.zeros_like(x[:, t])), inputs)  # noqa: B023
        after = cell(x, tree_map(lambda s: choose(clears, torch.zeros_like(s), s), state))  # noqa: B023
        state = tree_map(lambda new, old: choose(keep, new, old), after, state)  # noqa: B023
        clears = torch.where(keep, reset[:, t], clears)
        outputs.append(choose(keep, tree_leaves(state)[0], 0))
    return torch.stack(outputs[:: -1 if reverse else 1], 1), state


def fused(*args, backend="cpu", **options):
    """Run `scan`, and fail unless the kernels ran."""
    launcher = backends.launcher(backend, "scan")
    with fastmc.use_backend(backend), mock.patch.object(launcher, "forward", wraps=launcher.forward) as forward:
        results = fastmc.scan(*args, **options)
    assert forward.call_count == 1
    return results


def evaluated(run, cell, inputs, state, extras, dtype, options):
    """The results, and the gradients of the inputs, the state, `extras` and the cell's parameters."""

    def convert(x):
        return x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x

    inputs, state, extras = tree_map(convert, (inputs, state, extras))
    is_module = isinstance(cell, torch.nn.Module)
    cell = copy.deepcopy(cell).to(dtype) if is_module else cell
    leaves = [
        x for x in tree_leaves((inputs, state, extras, list(cell.parameters()) if is_module else [])) if x.requires_grad
    ]
    results = tree_leaves(run(lambda x, s: cell(x, s, *extras), inputs, state, **options))
    loss = sum(y.sin().sum() for y in results)
    return results, torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()


def agrees(cell, inputs, state, *extras, run=fused, **options):
    """`cell(x, state, *extras)` may be off by four times the plain loop's own error, plus 2e-5 of the result's size."""
    got = evaluated(run, cell, inputs, state, extras, torch.float32, options)
    plain, exact = (
        evaluated(plain_loop, cell, inputs, state, extras, x, options) for x in (torch.float32, torch.float64)
    )
    with torch.inference_mode():
        inference = tree_leaves(run(lambda x, s: cell(x, s, *extras), inputs, state, **options))
    for kind in (got[0], plain[0], exact[0]), (inference, plain[0], exact[0]), (got[1] or plain[1], plain[1], exact[1]):
        for ours, theirs, truth in zip(*kind, strict=True):
            bound = 4 * (theirs - truth).abs().max() + 2e-5 * truth.abs().max().clamp(min=1)
            assert ours.shape == truth.shape
            assert (ours - truth).abs().max() <= bound
