"""Launches `csrc/cpu/kernels/dropout.cpp`."""

from fastmc.backends.cpu import nothing_saved, passes

NEEDS_OUTPUTS = False
allocate_saved = nothing_saved
forward, backward = passes("dropout")
