"""Benchmarks, run with `pytest bench`. docs/performance.md describes them."""
