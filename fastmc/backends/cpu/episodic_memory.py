"""Launches `csrc/cpu/kernels/episodic_memory*`. Backward recomputes every pass, so nothing is saved."""

from fastmc.backends.cpu import native_passes, nothing_saved

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = native_passes("episodic_memory")
