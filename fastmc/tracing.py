"""Detecting whether a call is being recorded into a graph that will run at other sizes, and by which exporter.

A recorded graph contains only the branches that Python took for the example input. So code that may be recorded must
not branch on a batch size, a length, a stride, a tensor's values or the gradient mode. Nor may it turn a length into a
Python number. The helpers here do such things safely.
"""

import warnings
from typing import Literal

import torch
from torch import Tensor

from fastmc import private

Exporter = Literal["jit", "onnx"]


def ignore_warnings_from_checks() -> None:
    """Silence the warnings that `torch.jit.trace` gives for each comparison of sizes in our argument checks.

    In the modules named here, no result depends on those comparisons. Torch silences its own modules in the same way.
    """
    modules = r"backends|cells|exporting|nn|ops|reference|runtime|tracing"
    modules += r"|adapters\.(adapter|families|transformers)|models\.(bidaf|dmn|ids)"
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=rf"fastmc\.({modules})")  # type: ignore[attr-defined]


ignore_warnings_from_checks()


def exporter() -> Exporter | None:
    """The exporter that is recording this call for a file that runs without fastmc, or None.

    "jit" is `torch.jit.trace`, which `torch.onnx.export(dynamo=False)` uses too. "onnx" is the default ONNX exporter.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "jit"
    if not torch.compiler.is_exporting() or not _is_in_onnx_export():
        return None
    # Those flags are set for the whole process, but another thread's calls are not being recorded.
    return "onnx" if torch.compiler.is_dynamo_compiling() or private.is_intercepted() else None


def is_recording() -> bool:
    """Whether an `exporter` or `torch.export` is recording. Unlike `torch.compile`, they cannot retrace later."""
    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())  # type: ignore[attr-defined]


def can_read_values(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`. In a recorded graph or under `torch.func` it may not."""
    if torch.compiler.is_compiling() or is_recording() or type(x) is not Tensor or x.is_meta:
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return not private.is_transformed([x]) and not private.is_making_a_graph()


def larger(first: int, second: int) -> int:
    """The larger of two lengths. Unlike `max`, it is recorded as an operation and not as the example's answer."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return torch.maximum(first, second)  # type: ignore[arg-type, return-value]  # Traced sizes are tensors.
    return torch.sym_max(first, second)  # type: ignore[return-value]


def is_always(condition: bool) -> bool:
    """Whether a comparison of sizes holds at every size. Unlike `bool`, it adds no guard that would fix a size."""
    if not torch.compiler.is_exporting():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # This imports SymPy, which is slow.

    return statically_known_true(condition)


def dense(x: Tensor) -> Tensor:
    """`x.contiguous()`, in a form that is safe to export.

    `contiguous` inspects the sizes, which would make the default ONNX exporter fix those that are 1 in the example.
    """
    return x.clone(memory_format=torch.contiguous_format) if exporter() == "onnx" else x.contiguous()


@private.constant_while_compiling
def _is_in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()  # If Dynamo traced this call, it would always return False.
