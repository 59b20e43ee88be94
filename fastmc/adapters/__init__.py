"""`patch`, and an adapter for each family of modules that it swaps. No outside package is imported."""

from fastmc.adapters.patching import patch, unpatch
from fastmc.adapters.report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]
