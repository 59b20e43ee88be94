"""Launches `csrc/cpu/kernels/masked_attention*`, on samples that lie end to end."""

from fastmc.backends.cpu import nothing_saved, passes

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = passes("varlen_attn")
