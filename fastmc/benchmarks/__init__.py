"""The workloads that `fastmc bench` and `bench/` time, and the means of timing them."""
