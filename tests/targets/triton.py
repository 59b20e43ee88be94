"""The Triton kernels in the interpreter, with extra checks. This module must be imported before Triton is."""

import os
import sys

from tests.targets import Target

assert "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1", "Triton was imported too early"
os.environ["TRITON_INTERPRET"] = "1"


def targets():
    from tests.targets import triton_interpreter

    triton_interpreter.harden()
    return [Target("triton", "triton")]
