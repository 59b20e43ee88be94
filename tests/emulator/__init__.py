"""Runs the CUDA sources on a CPU. `docs/cuda.md` says what that can and cannot show."""
