"""The code behind `fastmc train`, `evaluate` and `predict`, and behind `fastmc.load`.

A recipe (`recipe.py`) connects one model to its data: it reads files, turns text into ids, and defines the loss and
the scores. `start.py` sets a run up, `training.py` trains it, and `checkpoint.py` stores it. Only the commands, their
files and the `Predictor` class are public.
"""
