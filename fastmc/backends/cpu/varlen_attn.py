"""Launches `csrc/cpu/kernels/masked_attention*`, on samples that lie end to end."""

from fastmc.backends.cpu import native_passes, nothing_saved

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = native_passes("varlen_attn")
