"""Launches `csrc/cpu/bi_attention/trilinear_similarity.cpp`. Backward needs only the inputs, so nothing is saved."""

from fastmc.backends.cpu import native_passes, nothing_saved

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = native_passes("trilinear_similarity")
