"""Turns generated source into a Triton kernel. With `FASTMC_PRINT_TRITON=1`, it prints each new source."""

import functools
import hashlib
import linecache
import os
import sys
from typing import Any

from fastmc.backends.triton.generated.kernels import Source


@functools.cache
def kernel_of(source: Source) -> Any:
    if os.environ.get("FASTMC_PRINT_TRITON", "0") not in ("", "0"):
        print(source.text, file=sys.stderr)
    module = f"fastmc_generated_{hashlib.sha256(source.text.encode()).hexdigest()[:16]}"
    file = f"{module}.py"
    # Triton reads a kernel's source with `inspect`, which looks here first. An entry with no time never expires.
    linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file
    names: dict[str, Any] = {"__name__": module}
    exec(compile(source.text, file, "exec"), names)
    return names[source.name]
