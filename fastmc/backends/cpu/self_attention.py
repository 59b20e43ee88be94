"""Launches `csrc/cpu/attention/self_attention.cpp`, which has no backward pass."""

from fastmc.backends.cpu import module

forward = module().self_attention_forward
