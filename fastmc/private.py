"""Every use of a private torch or Triton API, so that an upgrade of either has one place to check.

Where a public API can do the same job more slowly, it is the fallback when the private name is missing.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import is_, itemgetter
from typing import Any, TypeVar

import torch
import torch.utils._python_dispatch as python_dispatch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module, RNNBase, TransformerDecoderLayer, TransformerEncoderLayer
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only

# Torch's own documentation uses these names to extend it, although their modules are marked private.
__all__ = ["DispatchMode", "TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C


def _has(owner: object, *paths: str) -> bool:
    """Whether `owner` has an attribute at each of the dotted paths."""
    for path in paths:
        found = owner
        for name in path.split("."):
            if (found := getattr(found, name, None)) is None:
                return False
    return True


# Detecting the modes and transforms that intercept torch's operators.

_SEES_MODES = _has(_C, "_len_torch_dispatch_stack", "_is_tracing")
_SEES_TRANSFORMS = _has(_C, "_are_functorch_transforms_active") and hasattr(forward_ad, "_current_level")
_SEES_BATCHED = _has(_C, "_functorch.is_legacy_batchedtensor")
_SEES_LAZY_ZEROS = _has(Tensor, "_is_zerotensor")


def is_intercepted() -> bool:
    """Whether a dispatch mode, `torch.jit.trace`, `torch.func` or forward-mode differentiation may be active."""
    if not (_SEES_MODES and _SEES_TRANSFORMS):
        return True  # This is the safe answer, since every call then goes through the dispatcher.
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_transformed(values: Iterable[object]) -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work on a call with these values."""
    if _SEES_TRANSFORMS:
        return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return any(
        torch.func.debug_unwrap(x) is not x or forward_ad.unpack_dual(x).tangent is not None
        for x in values
        if isinstance(x, Tensor)
    )


def is_making_a_graph() -> bool:
    """Whether `make_fx` is recording torch's operators, or a fake tensor mode is active."""
    if not _has(_C, "_get_dispatch_mode", "_TorchDispatchModeKey.PROXY", "_TorchDispatchModeKey.FAKE"):
        return is_intercepted()
    keys = _C._TorchDispatchModeKey
    return _C._get_dispatch_mode(keys.PROXY) is not None or _C._get_dispatch_mode(keys.FAKE) is not None


def is_batched(gradient: Tensor) -> bool:
    """Whether a gradient comes from `autograd.grad(is_grads_batched=True)`."""
    if _SEES_BATCHED:
        return bool(_C._functorch.is_legacy_batchedtensor(gradient))
    try:
        gradient.untyped_storage()
    except NotImplementedError:
        return True
    return False


def is_lazy_zero(x: Tensor) -> bool:
    """Whether `x` stands for zeros and has no memory, as some of autograd's gradients do."""
    if _SEES_LAZY_ZEROS:
        return bool(x._is_zerotensor())
    return type(x) is Tensor and not x.is_meta and x.numel() > 0 and x.data_ptr() == 0


# If torch cannot say whether a profiler is running, we assume that one is, and label every call.
is_profiling: Callable[[], bool] = (
    _C._autograd._profiler_enabled if _has(_C, "_autograd._profiler_enabled") else lambda: True
)


_UNLABELLED = nullcontext()


def profiled(label: str) -> AbstractContextManager[Any]:
    """Label a region for the profiler. That takes microseconds, so it is done only while a profiler is running."""
    return torch.profiler.record_function(label) if is_profiling() else _UNLABELLED


class DispatchMode(python_dispatch.TorchDispatchMode):
    """A dispatch mode whose first use does not spend a second on importing Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def writes_an_argument(operator: Any) -> bool:
    """Whether an aten operator works in place, or into `out`."""
    if _has(operator, "_schema.is_mutable"):
        return bool(operator._schema.is_mutable)
    return str(operator.overloadpacket).endswith("_") or "out" in operator.name().partition(".")[2].lower()


def constant_while_compiling(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without the second that it takes to import Dynamo.

    The compiler calls a marked function instead of tracing it, so imports and warnings work inside.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return never_compiled_alone(function)


def never_compiled_alone(function: _Function) -> _Function:
    """After a graph break, Dynamo traces each function that is called by itself. This exempts one, and all it calls."""
    if _has(_C, "_dynamo.eval_frame._FrameExecStrategy"):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def may_have_compiled() -> bool:
    """Whether anything in this process may have been compiled. If not, a caller can skip importing Dynamo."""
    return "torch._dynamo" in sys.modules


def teach_flop_counters(formulas: Mapping[Any, Callable[..., int]]) -> None:
    """Give the active `FlopCounterMode`s a formula for each op.

    The public `register_flop_formula` must run before a counter is made, and importing its module imports Triton.
    """
    if (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    if _has(python_dispatch, "_get_current_dispatch_mode_stack"):
        for mode in python_dispatch._get_current_dispatch_mode_stack():
            if isinstance(counter := getattr(mode, "counter", None), module.FlopCounterMode):
                for op, formula in formulas.items():
                    counter.flop_registry.setdefault(op, formula)
    else:  # The public function affects only the counters that are made from now on.
        for op in formulas.keys() - module.flop_registry.keys():
            module.register_flop_formula(op, get_raw=True)(formulas[op])


# Tensor subclasses, and recording a cell.

_Subclass = TypeVar("_Subclass", bound=Tensor)


def parameter_without_memory(cls: type[_Subclass], shape: Sequence[int], dtype: torch.dtype) -> _Subclass:
    """Make a CPU tensor of a subclass that has `__torch_dispatch__`. It counts as a `Parameter`."""
    with torch.inference_mode(False):
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
    tensor._is_param = True
    return tensor


# `Module.to` asks this whether it may assign a converted tensor to a parameter's `data`.
can_assign_data = torch._has_compatible_shallow_copy_type
without_subclass_functions: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
# As the `__torch_function__` of a subclass, this lets it run at the speed of a plain tensor.
no_torch_function: Any = _C._disabled_torch_function_impl


@contextmanager
def outside_all_modes() -> Iterator[None]:
    """Hide the operators in a `with` block from dispatch modes and tracers."""
    with python_dispatch._disable_current_modes(), tracing_paused() if _C._is_tracing() else nullcontext():
        yield


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """Return the function with which torch breaks an aten operator into simpler ones, if it has one."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    has_one = _C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return partial(operator._op_dk, key) if has_one else None


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all the arguments of an aten operator in the order of its schema, with the defaults filled in."""
    return {
        x.name: args[index] if index < len(args) else kwargs.get(x.name, x.default_value)
        for index, x in enumerate(operator._schema.arguments)
    }


def returns_a_view(operator: Any) -> bool:
    return bool(operator.is_view)


@constant_while_compiling
def forbids_graph_breaks() -> bool:
    """Whether Dynamo is tracing for `fullgraph=True` or for an exporter."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


# Exporting.

_HAS_SCAN = _has(torch.ops.higher_order, "scan")


def scan(
    body: Callable[..., list[Tensor]], state: Tensor, sequences: Sequence[Tensor], constants: Sequence[Tensor]
) -> list[Tensor]:
    """Loop over the sequences' first dimension, in a form that `torch.export` keeps as a loop and ONNX gets as `Scan`.

    `body(state, *steps, *constants)` returns the next state and any other outputs. The result is the last state,
    followed by those outputs, stacked. Torch's own wrapper of this operator would spend seconds in Dynamo.
    """
    if _HAS_SCAN:
        return list(torch.ops.higher_order.scan(body, [state], list(sequences), tuple(constants)))
    history = []  # An exporter unrolls this fallback, and so refuses a dynamic length.
    for steps in zip(*sequences, strict=True):
        state, *outputs = body(state, *steps, *constants)
        history.append(outputs)
    return [state, *(torch.stack(parts) for parts in zip(*history, strict=True))]


def as_constant(function: Callable[[list[Tensor]], Tensor], weights: list[Tensor]) -> Tensor:
    """Compute `function(weights)` so that an exported graph holds the result, and not the operators that make it.

    That needs the values behind the exporter's fake weights. If one has none, because it is itself computed in the
    graph, the operators are recorded as usual.
    """
    real = [] if torch.compiler.is_dynamo_compiling() else [_real_weight(x) for x in weights]
    if not real or any(x is None for x in real):
        return function(weights)
    with python_dispatch._disable_current_modes(), _C.DisableTorchFunction():
        return function([x.detach() for x in real])


def _real_weight(fake: Any) -> Any:
    """Find the parameter from which an exporter has made this fake tensor, or return None."""
    if not _has(fake, "fake_mode.fake_tensor_converter.meta_converter.describer.lookup_tensor"):
        return None
    converter = fake.fake_mode.fake_tensor_converter.meta_converter
    for real, key in converter.describer.lookup_tensor.items():
        if (
            isinstance(real, torch.nn.Parameter)
            and type(real) is not type(fake)
            and converter.tensor_memo.get(key) is fake
        ):
            return real
    return None


@contextmanager
def tracing_paused() -> Iterator[None]:
    """Hide the operators in a `with` block from `torch.jit.trace`."""
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


# Cheaper forms of public calls.


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only `torch.func` needs."""
    native = vars(_C._FunctionBase).get("apply") if _has(_C, "_FunctionBase") else None
    return function.apply if native is None else native.__get__(None, function)  # type: ignore[no-any-return]


# A faster `torch.empty_strided` for a CPU, whose sizes and strides must be plain tuples. It skips the dispatcher, so
# deterministic mode does not fill the new tensor.
empty_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = (
    _C._dynamo.guards._empty_strided_cpu
    if _has(_C, "_dynamo.guards._empty_strided_cpu")
    else lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")
)

is_deterministic: Callable[[], bool] = getattr(
    _C, "_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)

# A quick test for autocast. If it returns False, autocast is certainly off on the CPU.
may_autocast: Callable[[], bool] = getattr(_C, "_is_any_autocast_enabled", lambda: True)


# Functions whose results change with each mode that can send a call another way. They are torch's own native ones where
# it has them, since a frozen step calls them all.
MODE_READERS: tuple[Callable[[], Any], ...] = (
    *(is_profiling, is_deterministic, may_autocast, _C._is_torch_function_mode_enabled),
    *(
        (_C._len_torch_dispatch_stack, _C._is_tracing, _C._are_functorch_transforms_active)
        if _SEES_MODES and _SEES_TRANSFORMS
        else ()
    ),
    partial(getattr, forward_ad, "_current_level") if _SEES_MODES and _SEES_TRANSFORMS else is_intercepted,
)


def autocast_off(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context manager that switches autocast off, more cheaply than `torch.autocast` where it can."""
    if _has(_C, "_DisableAutocast") and not torch.compiler.is_compiling():
        return _C._DisableAutocast()  # type: ignore[no-any-return]
    return torch.autocast(device.type, enabled=False)


@contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """Let autograd record again in the implementation of a registered op, which the dispatcher runs beneath it."""
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


# This maps a GPU's index to the handle of its current stream, without the cost of a `Stream` object.
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def allows_tf32() -> bool:
    """Whether torch's settings let float32 matrix products on a GPU use TF32."""
    if hasattr(_C, "_get_fp32_precision_getter"):
        return bool(_C._get_fp32_precision_getter("cuda", "matmul") == "tf32")
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


# This returns `torch.backends.mkldnn.matmul.fp32_precision`, several times sooner.
cpu_float32_precision: Callable[[], str] = (
    partial(_C._get_fp32_precision_getter, "mkldnn", "matmul")
    if hasattr(_C, "_get_fp32_precision_getter")
    else lambda: torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target. On a GPU that is one launch, if the tensors are dense and of one dtype."""
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def lerp_each(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(targets, ends, weight)
    else:
        for target, end in zip(targets, ends, strict=True):
            target.lerp_(end, weight)


def torch_library() -> str:
    """Return the path of a shared library through which torch's stable C functions can be found."""
    return str(_C.__file__)


def triton_launcher(compiled: Any, programs: int) -> Callable[[int, tuple[Any, ...]], None] | None:
    """Return a function `(stream, args)` that launches a compiled Triton kernel, with addresses in place of tensors.

    That function skips Triton's lookup of the kernel. If the result is None, as under the interpreter, the caller must
    launch through `kernel[grid]`.
    """
    if not _has(compiled, "run", "function", "packed_metadata"):
        return None
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    return lambda stream, args: run(programs, 1, 1, stream, function, metadata, None, None, None, *args)


# The internals of torch's modules, and of those from transformers.


def read_attributes(module: Module, names: tuple[str, ...]) -> tuple[Any, ...]:
    """Get two or more attributes. Plain parameters are fetched together, since `Module.__getattr__` is slow."""
    if torch.compiler.is_compiling():
        return tuple([getattr(module, name) for name in names])
    state = vars(module)
    if state.keys().isdisjoint(names):
        try:
            return itemgetter(*names)(state["_parameters"])  # type: ignore[no-any-return]
        except KeyError:  # Pruning and parametrizations remove a weight from `_parameters`.
            pass
    return tuple([getattr(module, name) for name in names])


def rnn_weights(module: RNNBase, names: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Return the weights that torch's own `forward` would compute with.

    Torch keeps them in a list, which it rebuilds, and flattens for cuDNN, when an attribute is no longer the tensor
    that it last saw. Weight dropout may also write into that list directly.
    """
    state = module.__dict__
    if "_flat_weight_refs" not in state:
        return read_attributes(module, names)
    try:
        now, seen = map(state["_parameters"].__getitem__, names), map(weakref.ref.__call__, state["_flat_weight_refs"])
        is_current = all(map(is_, now, seen))
    except (KeyError, TypeError):  # A weight is pruned, parametrized or missing.
        if "parametrizations" in state["_modules"]:
            return read_attributes(module, names)  # Torch's own rebuilding would compute each weight three times.
        is_current = False
    if not is_current:
        module._update_flat_weights()
    return tuple(state["_flat_weights"])


def exported_rnn_weights(module: RNNBase, names: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Like `rnn_weights`, while `torch.export` has replaced the parameters. The list is read, but never rebuilt."""
    weights = [getattr(module, name) for name in names]
    for index, (listed, seen) in enumerate(zip(module._flat_weights, module._flat_weight_refs, strict=False)):
        if seen is not None and listed is not seen() and not isinstance(listed, torch.nn.Parameter):
            weights[index] = listed
    return tuple(weights)


# The method with which `rnn_weights` rebuilds the list, as torch's `forward` does.
RNN_WEIGHT_METHODS = ("_init_flat_weights",)
# The attributes in which torch's recurrent modules cache their weights. Their `forward` computes with the first.
RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")


def relist_rnn_weights(module: RNNBase) -> None:
    """Make torch's own `forward` use the tensors that the module's attributes now hold."""
    getattr(module, "_init_flat_weights", module.flatten_parameters)()


ENCODER_HAS_BLOCKS = _has(TransformerEncoderLayer, "_sa_block", "_ff_block")


def encoder_blocks(layer: TransformerEncoderLayer) -> tuple[Callable[..., Tensor], Callable[[Tensor], Tensor]]:
    """Return the layer's attention block and its feed-forward block, which subclasses may override."""
    return layer._sa_block, layer._ff_block


LAYER_BLOCKS = ("_sa_block", "_ff_block")
FEED_FORWARD_BLOCK = ("_ff_block",)


def feed_forward_block(layer: TransformerEncoderLayer | TransformerDecoderLayer) -> Callable[[Tensor], Tensor]:
    return layer._ff_block


def causal_flag(mask: Tensor | None, is_causal: bool | None, length: int) -> bool:
    """Return the `is_causal` that torch's stacks pass to their layers."""
    return torch.nn.modules.transformer._detect_is_causal_mask(mask, is_causal, length)


def children(module: Module) -> dict[str, Any]:
    """Return a module's children by name. Looking one up here is much faster than `Module.__getattr__`."""
    return module._modules


def set_hook(module: Module, key: str, hook: Callable[..., None] | None) -> None:
    """Give `module` a forward pre-hook under a fixed key, or with None remove it. Neither needs a handle."""
    hooks: Any = module._forward_pre_hooks
    hooks.pop(key, None)
    if hook is not None:
        hooks[key] = hook


def attention_implementation(config: Any) -> str | None:
    """Return the name of the attention function that a transformers config selects, such as "sdpa"."""
    return getattr(config, "_attn_implementation", None)


def checkpointing_function(layer: Any) -> Callable[..., Tensor] | None:
    """Return a transformers layer's gradient checkpointing function, or None if this call is not checkpointed."""
    if not (getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled()):
        return None
    return getattr(layer, "_gradient_checkpointing_func", None)  # Without it, the activations are saved.


def is_replica(module: Module) -> bool:
    """Whether `DataParallel` has made this copy of a module for one call."""
    return bool(getattr(module, "_is_replica", False))


_EMPTY_MODULE = Module()
_TORCHS_ATTRIBUTES = frozenset([*vars(_EMPTY_MODULE), *RNN_WEIGHT_LISTS, "_flat_weights_names", "_all_weights"])
_HOOK_TABLES = [name for name, value in vars(_EMPTY_MODULE).items() if "hooks" in name and isinstance(value, dict)]


_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def call_hooks(module: Module) -> list[Callable[..., Any]]:
    """List the hooks that run when `module` is called, or in the backward pass of that call. Global ones count too."""
    hooks: list[Callable[..., Any]] = []
    for table in (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        *_GLOBAL_HOOKS,
    ):
        if table:
            hooks += table.values()
    return hooks


def own_forward_hooks(module: Module) -> list[Callable[..., Any]]:
    """List the hooks of `module` itself that run before or after its `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def function_modes() -> Sequence[Any]:
    """List the active `TorchFunctionMode`s."""
    return torch.overrides._get_current_function_mode_stack() if _C._is_torch_function_mode_enabled() else ()


def all_modules(module: Module) -> list[Module]:
    """List what `module.modules()` yields, in another order. That method builds names, and is several times slower."""
    if not hasattr(module, "_modules"):
        return list(module.modules())
    found, seen = [module], {id(module)}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def copied_state(module: Module, copied: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the `__dict__` for a copy of `module` that has no hooks, with `copied` applied to each attribute."""
    state = {name: copied(value) for name, value in vars(module).items() if name != "_compiled_call_impl"}
    for table in ("_parameters", "_buffers", "_modules"):
        state[table] = {name: copied(value) for name, value in state[table].items()}
    return state | {name: type(state[name])() for name in _HOOK_TABLES}


def replace_listed_tensors(module: Module, replacements: Mapping[int, Tensor]) -> None:
    """Replace tensors by their ids in a module's plain attributes, and in the lists, tuples and dicts among those."""
    state = vars(module)
    for name, value in state.items():
        if name not in vars(_EMPTY_MODULE) and any(id(x) in replacements for x in tree_leaves(value)):
            state[name] = tree_map(lambda x: replacements.get(id(x), x), value)


def tables_of_modules(modules: Sequence[Module]) -> list[Any]:
    """List the tables that hold the modules' attributes, weights and children, and the hooks of their calls."""
    names = "_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    own = [vars(module)[name] for module in modules for name in (*names, "_flat_weights") if name in vars(module)]
    return [*map(vars, modules), *own, *_GLOBAL_HOOKS]


def module_contents(module: Module) -> tuple[dict[str, Any], list[Any]]:
    """Return a module's buffers by name, and a list of its children, its forward hooks and its other attributes."""
    state = vars(module)
    added = [value for name, value in state.items() if name not in _TORCHS_ATTRIBUTES]
    return module._buffers, [*module._modules.values(), *own_forward_hooks(module), *added]


def edit_count(x: Tensor) -> int:
    """Return a number that changes when `x` is changed in place."""
    return x._version if hasattr(x, "_version") else hash(tuple(x.flatten().tolist()))
