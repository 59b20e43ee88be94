"""Replaces each of torch's CUDA kernels by its CPU kernel on the same memory.

Dispatch, autocast, autograd's threads, DLPack and SDPA's choice of kernel remain torch's own.
"""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten, LIBRARY = torch.ops.aten, torch.library.Library("aten", "IMPL")
launched = []  # the names of the kernels that torch would have launched

# These launch nothing, so torch's own code serves.
UNCHANGED = {
    *("empty", "empty_strided", "as_strided", "as_strided_", "view", "_reshape_alias", "unfold", "set_", "resize_"),
    *("is_set_to", "record_stream", "_local_scalar_dense", "view_as_real", "view_as_complex", "_efficientzerotensor"),
    *("_fused_sdp_choice", "is_pinned", "_pin_memory", "_nested_view_from_buffer", "_nested_view_from_jagged"),
    "_nested_tensor_from_mask",
}
MIXES_DEVICES = {"copy_", "index", "_index_put_impl_", "index_put_", "_foreach_copy_"}


def on_host(x):
    """The same memory as a CPU tensor."""
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if isinstance(x, torch.Generator):
        return None
    if not isinstance(x, torch.Tensor) or not x.is_cuda:
        return x
    storage = x.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(storage, x.storage_offset(), x.shape, x.stride())


def on_card(x):
    copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
    on_host(copy).copy_(x)
    return copy


def from_cpu_kernel(op, function):
    name = op.overloadpacket.__name__
    written = [(i, x.name) for i, x in enumerate(op._schema.arguments) if x.alias_info and x.alias_info.is_write]

    def run(*args, **options):
        tensors = [x for x in tree_leaves((args, options)) if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors if x.is_cuda or x.dim()}
        if len(devices) > 1 and name not in MIXES_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")
        launched.append(name)
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), torch.no_grad():
            host_args, host_options = tree_map(on_host, (args, options))
            result, originals = function(*host_args, **host_options), {}
            for i, key in written:
                x, alias = (args[i], host_args[i]) if i < len(args) else (options.get(key), host_options.get(key))
                if isinstance(x, torch.Tensor) and x.is_cuda and x.shape != alias.shape:  # The kernel has resized it.
                    on_host(x.resize_(alias.shape)).copy_(alias)
                originals[id(alias)] = x

            def returned(y):
                return y if not isinstance(y, torch.Tensor) else originals[id(y)] if id(y) in originals else on_card(y)

            return tree_map(returned, result)

    return seeded(run) if torch.Tag.nondeterministic_seeded in op.tags else run


def seeded(run):
    """Make a kernel draw from the card's own generator, and leave the CPU's alone."""

    def run_seeded(*args, **options):
        generator, state = options.get("generator") or torch.cuda.default_generators[0], torch.get_rng_state()
        torch.default_generator.manual_seed((generator.initial_seed() * 1000003 + generator.get_offset()) % 2**32)
        generator.set_offset(generator.get_offset() + 4)
        try:
            return run(*args, **options)
        finally:
            torch.set_rng_state(state)

    return run_seeded


def dropout(x, p, train):
    p = 0 if train is False else p
    keep = torch.rand(x.shape) >= p
    return x * keep * (0 if p == 1 else 1 / (1 - p)), keep


# The kernels below have no counterpart on a CPU. Each is computed from other operators, which autograd differentiates,
# and its forward pass counts as one launch.


def attention(kind, op):
    names = [x.name for x in op._schema.arguments][3:]

    def run(query, key, value, *rest, scale=None, **options):
        options |= dict(zip(names, rest, strict=False))
        bias, is_causal, start = options.get("attn_bias"), options.get("is_causal", False), len(launched)
        with torch._C._DisableAutocast():
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
            arguments = query, key, value, bias, options.get("dropout_p", 0.0), is_causal
            output = aten._scaled_dot_product_attention_math(*arguments, scale=scale)[0]
        launched[start:] = [f"SDPA {kind}" + " causal" * is_causal + " masked" * (bias is not None)]
        return output, *(query.new_empty(0) if str(x.type) == "Tensor" else 0 for x in op._schema.returns[1:])

    return run


def recurrence(op):
    def run(*args):
        start = len(launched)
        if torch.is_autocast_enabled("cuda"):  # Torch gives cuDNN float16, whichever dtype was asked for.
            args = tree_map_only(torch.Tensor, lambda x: x.half() if x.is_floating_point() else x, args)
        result = op(*tree_map_only(torch.Tensor, lambda x: x.to("cpu"), args))
        result = tree_map(torch.Tensor.cuda, result)
        launched[start:] = ["cuDNN"]
        return result

    return run


def flatten_weights(weights, *_):
    launched.append("flatten weights")
    return weights[0].new_empty(0)


def cuda_operators():
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or name in UNCHANGED or name.startswith("_cudnn"):
            continue
        has_kernel = name == "copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if has_kernel and (op := getattr(getattr(aten, name, None), overload or "default", None)):
            yield name, op


def install():
    composed = {
        op: attention(kind, op)
        for kind in ("flash", "efficient", "cudnn")
        for op in [getattr(aten, f"_scaled_dot_product_{kind}_attention").default]
    }
    layers = aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu
    recurrent = *(x.input for x in layers), *(x.data for x in layers), aten.gru_cell.default, aten.lstm_cell.default
    composed |= {op: recurrence(op) for op in recurrent}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of each kernel that is overridden.
        for name, op in cuda_operators():
            # These may get a Python number for a tensor, which only another overload takes.
            function = op.overloadpacket if name.startswith(("bitwise", "remainder", "fmod")) else op
            kernel = from_cpu_kernel(op, dropout if op is aten.native_dropout.default else function)
            LIBRARY.impl(op, kernel, "CUDA", allow_override=True)
        for op, kernel in composed.items():
            for key in ("AutogradCUDA", "CUDA"):
                LIBRARY.impl(op, kernel, key, allow_override=True)
        LIBRARY.impl(aten._cudnn_rnn_flatten_weight.default, flatten_weights, "CUDA", allow_override=True)
