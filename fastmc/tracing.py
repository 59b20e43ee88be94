"""Whether a call is being recorded into a graph that will run at other sizes, and by which exporter.

A recorded graph keeps the branches that Python took for the example. So code that may be recorded must not branch on
a batch size, a length, a stride, a tensor's values or the gradient mode, nor turn a length into a Python number.
"""

import warnings
from typing import Literal

import torch
from torch import Tensor

from fastmc import private

Exporter = Literal["jit", "onnx"]


def ignore_warnings_from_checks() -> None:
    """`torch.jit.trace` warns of each comparison of sizes, and so of every check of an argument.

    No result depends on those in the modules named here. Torch silences its own modules in the same way.
    """
    modules = r"backends|exporting|nn|ops|reference|tracing"
    modules += r"|adapters\.(adapter|dynamic_gru|shapes)|models\.(bidaf|dmn|ids)"
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=rf"fastmc\.({modules})")  # type: ignore[attr-defined]


ignore_warnings_from_checks()


def exporter() -> Exporter | None:
    """What is recording this call for a file that runs without fastmc, if anything is.

    "jit" is `torch.jit.trace`, which `torch.onnx.export(dynamo=False)` uses too. "onnx" is the default ONNX exporter.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "jit"
    if not torch.compiler.is_exporting() or not _is_in_onnx_export():
        return None
    # Those flags are set for the whole process, but another thread's calls are not being recorded.
    return "onnx" if torch.compiler.is_dynamo_compiling() or private.is_intercepted() else None


def is_recording() -> bool:
    """Whether an `exporter` or `torch.export` is at work. Unlike `torch.compile`, they cannot record again."""
    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())  # type: ignore[attr-defined]


def larger(first: int, second: int) -> int:
    """`max` of two lengths, which a graph works out afresh on every run."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return torch.maximum(first, second)  # type: ignore[arg-type, return-value]  # a traced size is a tensor
    return torch.sym_max(first, second)  # type: ignore[return-value]


def is_always(condition: bool) -> bool:
    """Whether a comparison of sizes holds at every size. Unlike `bool`, asking does not tie a graph to the answer."""
    if not torch.compiler.is_exporting():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # this imports SymPy, which is slow

    return statically_known_true(condition)


def dense(x: Tensor) -> Tensor:
    """`x.contiguous()`. That looks at the sizes, so the default ONNX exporter would fix those that are 1."""
    return x.clone(memory_format=torch.contiguous_format) if exporter() == "onnx" else x.contiguous()


@private.constant_while_compiling
def _is_in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()  # if Dynamo traced this, it would always answer False
