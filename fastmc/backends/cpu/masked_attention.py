"""Launches `csrc/cpu/kernels/masked_attention*`."""

from fastmc.backends.cpu import nothing_saved, passes

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = passes("masked_attention")
