"""`python -m bench.card` times the automatic choice of backend against stock torch. `scripts/test-gpu` runs it."""
