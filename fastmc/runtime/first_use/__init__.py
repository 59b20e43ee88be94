"""The trial that a GPU kernel has on the user's own card before it first serves a call. `docs/gpu.md` has the rules.

Start with `verdicts.py`. It runs the steps in `steps.py` on calls from `inputs.py`, and keeps their outcomes in
`store.py`, under the descriptions from `describing.py`.
"""
