"""Launches `csrc/cpu/kernels/masked_attention*`. Backward recomputes the softmax, so nothing is saved."""

from fastmc.backends.cpu import native_passes, nothing_saved

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = native_passes("masked_attention")
