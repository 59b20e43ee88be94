"""Whether a call is being recorded into a graph that will run at other sizes, and by which exporter.

A recorded graph keeps the branches that Python took for the example. So code that may be recorded must not branch on
a batch size, a length, a stride, a tensor's values or the gradient mode, nor turn a length into a Python number.
"""

import warnings
from typing import Literal

import torch

from fastmc import private

Exporter = Literal["jit", "onnx"]

# `torch.jit.trace` warns of each comparison of sizes, and so of every check of an argument, though no result depends
# on those. Torch silences its own modules in the same way.
warnings.filterwarnings(
    "ignore",
    category=torch.jit.TracerWarning,  # type: ignore[attr-defined]
    module=r"fastmc\.(adapters\.shapes|backends|exporting|models\.(bidaf|dmn|ids)|nn|ops|reference)",
)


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


@private.constant_while_compiling
def _is_in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()  # if Dynamo traced this, it would always answer False
