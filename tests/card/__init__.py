"""A simulated card, on which a program runs with real `cuda` tensors and our real kernels. See `docs/gpu.md`.

| Part | Stands in for |
| --- | --- |
| `source/runtime.cpp` | The CUDA runtime. The card's memory is host memory. |
| `torch_kernels.py` | Torch's CUDA kernels, by its CPU kernels on that memory. |
| The rest of `source` | The driver, by a simulator of the PTX that Triton compiles. |
| `tests/emulator` | Our CUDA module, by the same source compiled for the host. |
"""
