"""The rules that hold for every op on every backend."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import fastmc
from fastmc.runtime import choosing
from tests.ops.checking import agrees, assert_same_bits, each_dtype, evaluate, lengths, on, upstream
from tests.ops.examples import MASKED_OPS, OPS, example

each_op = pytest.mark.parametrize("op", OPS)
each_masked_op = pytest.mark.parametrize("op", MASKED_OPS)


@each_op
@each_dtype
def test_ordinary_call(target, op, dtype):
    function, args, options = example(op)
    agrees(target, function, *args, dtype=dtype, **options)


@each_op
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (2, 3, 2, 8), (3, 9, 70, 25), (19, 6, 17, 36), (1, 4, 33, 100), (2, 70, 3, 16)], ids=str
)
def test_any_size(target, op, sizes):
    function, args, options = example(op, *sizes)
    agrees(target, function, *args, **options)


@each_op
@pytest.mark.parametrize("sizes", [(0, 4, 3, 8), (2, 0, 3, 8), (2, 3, 0, 8), (2, 0, 0, 8)], ids=str)
def test_empty_batches_and_lengths(target, op, sizes):
    function, args, options = example(op, *sizes)
    agrees(target, function, *args, **options)


@each_masked_op
@pytest.mark.parametrize("form", ["none", "lengths", "int32 lengths", "integer flags"])
def test_every_form_of_mask(target, op, form):
    function, args, masks = example(op)
    convert = {
        "none": lambda mask: None,
        "lengths": lambda mask: lengths(*mask.shape),
        "int32 lengths": lambda mask: lengths(*mask.shape).int(),
        "integer flags": lambda mask: mask * 3,
    }[form]
    agrees(target, function, *args, **{name: convert(mask) for name, mask in masks.items()})


def reversed_strides(x):
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def misaligned(x):
    wider = x.new_zeros((*x.shape[:-1], x.shape[-1] + 3))
    return wider[..., 1:-2].copy_(x)


LAYOUTS = {
    "transposed": reversed_strides,
    "misaligned": misaligned,
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "batch-inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 2 else x,
}


@each_op
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_any_strides(target, op, layout, dtype):
    function, args, options = example(op, width=16)
    args, options = tree_map(LAYOUTS[layout], (args, options))
    agrees(target, function, *args, dtype=dtype, **options)


@each_op
@pytest.mark.parametrize("layout", ["transposed", "misaligned", "expanded"])
def test_strided_incoming_gradient(target, op, layout):
    function, args, options = on(target, *example(op, width=16))
    outputs = tree_leaves(function(*[x.requires_grad_() for x in args], **options))
    strided = [LAYOUTS[layout](upstream(y)) for y in outputs]
    got = torch.autograd.grad(outputs, args, strided, retain_graph=True)
    torch.testing.assert_close(got, torch.autograd.grad(outputs, args, [grad.contiguous() for grad in strided]))


def fill_padding(op, args, options, junk):
    args = [x.clone() for x in args]
    if op == "masked_attention":
        args[0].transpose(1, 2)[~options["query_mask"]] = junk
        args[1].transpose(1, 2)[~options["key_mask"]] = args[2].transpose(1, 2)[~options["key_mask"]] = junk
    elif op == "bi_attention":
        args[0][~options["context_mask"]] = args[1][~options["query_mask"]] = junk
    else:
        for x in args[: 2 if op == "gated_gru" else 1]:
            x[~options["mask"]] = junk
    return args


@each_masked_op
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_padding_reaches_no_output_and_no_gradient(target, op, junk):
    function, args, options = example(op, batch=4)
    if op == "bi_attention":
        options["zero_padding"] = True
    if op == "masked_attention":
        options["query_mask"] = torch.rand(4, 7) < 0.7
    dirty, clean, options = on(target, fill_padding(op, args, options, junk), args, options)
    assert_same_bits(evaluate(function, dirty, options), evaluate(function, clean, options))


@each_op
def test_nan_in_real_data_shows_in_its_own_sample_alone(target, op):
    function, args, options = on(target, *example(op))
    args[0][0, ..., 1, 2] = torch.nan
    result = tree_leaves(function(*args, **options))[0]
    assert result[0].isnan().any()
    assert result[1:].isfinite().all()


@each_op
def test_same_call_gives_same_bits(target, op):
    function, args, options = on(target, *example(op, batch=18, long=6))
    assert_same_bits(evaluate(function, args, options), evaluate(function, args, options))


@each_op
def test_repeated_calls_read_their_own_tensors(target, op):
    """A signature's first call is checked, its second recorded, and its later ones replayed."""
    calls = [on(target, *example(op, long=3, short=3)) for _ in range(3)]
    function, args, options = calls[0]
    aliased = [args[0] if x.shape == args[0].shape else x for x in args]
    for _ in range(2):
        evaluate(function, aliased, options)
        function(*aliased, **options)
    repeated = [(evaluate(*call), function(*call[1], **call[2])) for call in calls[1:]]
    for call, got in zip(calls[1:], repeated, strict=True):
        choosing.forget_choices()
        assert_same_bits(got, (evaluate(*call), function(*call[1], **call[2])))


@each_masked_op
@pytest.mark.parametrize("form", ["flags", "lengths"])
def test_masks_may_come_from_inference_mode_and_be_reused(target, op, form):
    function, args, masks = on(target, *example(op, long=3, short=2))
    masks = masks if form == "flags" else {name: mask.sum(1) for name, mask in masks.items()}
    _, expected = evaluate(function, args, masks)
    with torch.inference_mode():
        masks = tree_map(torch.clone, masks)
    outputs = tree_leaves(function(*[x.requires_grad_() for x in args], **masks))
    with torch.inference_mode():
        tree_map(torch.Tensor.zero_, masks)
    assert_same_bits(list(torch.autograd.grad(outputs, args, [upstream(y) for y in outputs])), expected)


@each_op
def test_each_input_alone_can_need_a_gradient(target, op):
    function, args, options = on(target, *example(op, long=3))
    _, expected = evaluate(function, args, options)
    for index, want in enumerate(expected):
        alone = [x.detach().requires_grad_(i == index) for i, x in enumerate(args)]
        outputs = tree_leaves(function(*alone, **options))
        torch.testing.assert_close(torch.autograd.grad(outputs, alone[index], [upstream(y) for y in outputs])[0], want)


@each_op
def test_backward_can_run_twice_and_keeps_forwards_backend(target, op):
    function, args, options = on(target, *example(op))
    loss = sum(y.square().sum() for y in tree_leaves(function(*[x.requires_grad_() for x in args], **options)))
    with fastmc.use_backend("reference"):
        assert_same_bits(torch.autograd.grad(loss, args, retain_graph=True), torch.autograd.grad(loss, args))
    assert target.launches[op, "backward"] == 2


@each_op
def test_second_derivatives(target, op):
    function, args, options = on(target, *example(op, long=4))

    def curvature():
        inputs = [x.detach().requires_grad_() for x in args]
        loss = sum(y.sin().sum() for y in tree_leaves(function(*inputs, **options)))
        slope = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(x.sin().sum() for x in slope), inputs, materialize_grads=True)

    got = curvature()
    with fastmc.use_backend("reference"):
        torch.testing.assert_close(got, curvature(), rtol=1e-3, atol=1e-3)


@each_op
def test_function_transforms_agree_with_the_fused_gradient(target, op):
    function, (first, *rest), options = on(target, *example(op, long=4))

    def loss(x):
        return sum(y.sin().sum() for y in tree_leaves(function(x, *rest, **options)))

    [fused] = torch.autograd.grad(loss(first.requires_grad_()), first)
    first = first.detach()
    torch.testing.assert_close(torch.func.grad(loss)(first), fused, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(torch.func.vmap(loss)(first[None])[0], loss(first), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(torch.func.jvp(loss, (first,), (fused,))[1], fused.square().sum(), rtol=1e-4, atol=1e-4)


@each_op
def test_inference_mode(target, op):
    function, args, options = on(target, *example(op))
    expected = function(*args, **options)
    with torch.inference_mode():
        assert_same_bits(function(*[x.clone() for x in args], **options), expected)


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_autocast_gives_the_regions_dtype(target, op, dtype):
    function, args, options = on(target, *example(op))
    with torch.autocast(target.device, dtype):
        outputs, grads = evaluate(function, args, options)
    assert all(y.dtype == dtype for y in outputs)
    for got, want in zip([*outputs, *grads], tree_leaves(evaluate(function, args, options)), strict=True):
        scale = max(1.0, float(want.abs().max()))
        torch.testing.assert_close(got.float(), want, rtol=0, atol=8 * torch.finfo(dtype).eps * scale)
    assert all(grad.dtype == torch.float32 for grad in grads)
