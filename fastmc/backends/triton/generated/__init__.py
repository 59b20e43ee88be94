"""Generates the Triton time loop of a traced cell, forward and backward.

1. `splitting.py` takes the products of the inputs out of the loop, and adds the backward pass to what is left.
2. `tiling.py` cuts each value into tiles, so that `chunk` and `cat` cost nothing.
3. `statements.py` writes the arithmetic of a step, and `kernels.py` the time loop around it.
4. `loading.py` hands that source to Triton. Nothing else here needs Triton, so routing can ask what is possible.
"""
