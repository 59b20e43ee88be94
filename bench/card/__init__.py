"""The benchmark that settles the routing tables: `python -m bench.card`. `scripts/test-gpu` runs it."""
