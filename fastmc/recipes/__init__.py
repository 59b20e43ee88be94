"""What the `train`, `evaluate` and `predict` commands run. Only the commands and their files are public."""
