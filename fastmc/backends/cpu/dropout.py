"""Launches `csrc/cpu/attention/dropout.cpp`. Backward recomputes the mask from the seed, so nothing is saved."""

from fastmc.backends.cpu import native_passes, nothing_saved

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = native_passes("dropout")
