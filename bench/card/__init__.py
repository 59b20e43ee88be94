"""`python -m bench.card` measures the crossovers that the GPU routing tables need. `scripts/test-gpu` runs it."""
