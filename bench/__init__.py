"""The benchmarks behind docs/performance.md. `python -m bench` runs them all and rewrites that page."""
