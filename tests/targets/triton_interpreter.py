"""Repairs to Triton's interpreter, speed-ups for it, and checks that make it stricter than a GPU."""

import dataclasses
import functools
import warnings

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from fastmc.backends.triton import launch
from tests.targets.triton_memory import KernelFault, Memory

_GRID_LIMITS = (2**31 - 1, 65535, 65535)


def wraps(owner, name):
    """Replace `owner.name` by a function that gets the original as its first argument."""

    def install(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: function(original, *args, **options))

    return install


def bfloat16_as_float32(handle):
    """Convert bfloat16 to float32. The interpreter stores it as bits, and would do integer arithmetic on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def to_bfloat16(data):
    values = np.array(data, np.float32)
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def repair_arithmetic():
    @wraps(InterpreterBuilder, "cast_impl")
    def _(original, self, source, kind):
        source = bfloat16_as_float32(source)
        return to_bfloat16(source.data) if kind.scalar == tl.bfloat16 else original(self, source, kind)

    @wraps(InterpreterBuilder, "binary_op")
    def _(original, self, left, right, op):
        result = original(self, bfloat16_as_float32(left), bfloat16_as_float32(right), op)
        if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool:
            return to_bfloat16(result.data)
        can_overflow = op in (np.add, np.multiply) and result.data.dtype == np.int32
        if can_overflow and (op(left.data.astype(np.int64), right.data) != result.data).any():
            raise KernelFault("32-bit integer overflow")
        return result

    @wraps(InterpreterBuilder, "create_dot")
    def _(original, self, left, right, *rest):
        return original(self, bfloat16_as_float32(left), bfloat16_as_float32(right), *rest)

    InterpreterBuilder.get_bf16 = lambda self, value: to_bfloat16([value])
    launch.BFLOAT16_WORKS = True

    @wraps(interpreter, "_patch_lang_tensor")
    def _(original, tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # for Triton 3.6


def watch_memory():
    memory = None

    @wraps(GridExecutor, "_init_args_hst")
    def _(original, self, args, options):
        nonlocal memory
        if any(size > limit for size, limit in zip(self.grid, _GRID_LIMITS, strict=False)):
            raise KernelFault(f"the grid {self.grid} is too large")
        memory = Memory(filter(torch.is_tensor, tree_leaves((args, options))))
        return args, options  # the tensors are on the host already

    GridExecutor._restore_args_dev = lambda *_: None

    @wraps(InterpreterBuilder, "set_grid_idx")
    def _(original, self, *index):
        memory.next_program()
        original(self, *index)

    InterpreterBuilder.create_barrier = lambda self: memory.barrier()

    @wraps(InterpreterBuilder, "create_masked_load")
    def _(original, self, addresses, mask, other, *rest):
        memory.access(addresses.data[mask.data.astype(bool)], "loaded")
        if other is None:  # a GPU leaves whatever the register held
            kind = addresses.get_element_ty()
            junk = np.full(addresses.data.shape, np.nan if kind.is_floating() else 99, np.float32)
            other = self.cast_impl(TensorHandle(junk, tl.float32), kind)
        return original(self, addresses, mask, other, *rest)

    @wraps(InterpreterBuilder, "create_masked_store")
    def _(original, self, addresses, values, mask, *rest):
        memory.access(addresses.data[mask.data.astype(bool)], "stored")
        return original(self, addresses, values, mask, *rest)

    @wraps(InterpreterBuilder, "create_atomic_rmw")
    def _(*_):
        raise KernelFault("an atomic makes the order of a sum vary")


def cache_promotions():
    """Cache the common type of each pair of operands, since finding it takes most of the interpreter's time."""
    semantic, cached = interpreter.interpreter_semantic, {}

    def signature(x):
        return x.type.name if isinstance(x, tl.tensor) else (type(x), repr(x))

    def promote_like(x, example):
        if not isinstance(x, tl.tensor):
            return example
        if x.type.name == example.type.name:
            return x
        handle = x.handle if x.dtype.name == example.dtype.name else semantic.builder.cast_impl(x.handle, example.dtype)
        promoted = object.__new__(tl.tensor)
        vars(promoted).update(vars(example))
        promoted.handle = TensorHandle(np.broadcast_to(handle.data, example.handle.data.shape), handle.dtype)
        return promoted

    @wraps(semantic, "binary_op_type_checking_impl")
    def _(original, left, right, *flags, **options):
        key = signature(left), signature(right), flags, *options.items()
        if key not in cached:
            cached[key] = original(left, right, *flags, **options)
            return cached[key]
        return promote_like(left, cached[key][0]), promote_like(right, cached[key][1])


def cache_types():
    """Cache the type objects that the interpreter would otherwise build again for every value."""
    block_types, tensors, numpy_dtypes = {}, {}, {}
    new_block_type, new_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype

    def block_type(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in block_types:
            new_block_type(self, element_ty, shape)
            block_types[key] = dict(vars(self))
        vars(self).update(block_types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def cached_dtype(kind):
        if kind.name not in numpy_dtypes:
            numpy_dtypes[kind.name] = numpy_dtype(kind)
        return numpy_dtypes[kind.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, cached_dtype


def speed_up():
    cache_promotions()
    cache_types()
    # `binary_op` above checks for overflow at a fraction of the cost.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # The interpreter would patch the whole language again at every call of a helper.
    InterpretedFunction.__call__ = lambda self, *args, **options: self.rewrite()(*args, **options)

    @wraps(GridExecutor, "__call__")
    def _(original, self, *args, **options):
        core = interpreter._patch_lang(tl.standard.sigmoid.fn)  # Triton's own helpers reach it by another name
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "All-NaN")
                return original(self, *args, **options)
        finally:
            core.restore()


@functools.cache
def harden():
    repair_arithmetic()
    watch_memory()
    speed_up()
