"""Turns a cell that a user has written into a graph that the kernels can run.

1. `recording.py` runs one step, and lists the aten operators that touch the samples' rows. It does so on every call.
2. For a list that it has not seen, `lowering.py` translates each operator into the few operations of `graph.py`.
   `symbols.py` tracks which element of which value each tensor holds, so views need no rules of their own.
3. `gradients.py` derives the graph's backward pass, and `evaluating.py` runs it in plain PyTorch.

`tracer.py` joins the first two, and caches the graphs.
"""
