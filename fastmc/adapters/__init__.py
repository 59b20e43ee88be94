"""`patch`, `unpatch` and `freeze`, and an adapter for each family of modules that `patch` can swap.

A *family* is one kind of module, such as `torch.nn.GRU` or QANet's `CQAttention`, with all its pasted copies. A *swap*
changes a module's class to a generated subclass whose `forward` uses the fused ops. `patch` works in three stages:

1. The adapters recognise modules by their class or their parameters, so no third-party package has to be imported.
   `adapter.py` defines their interface, and `patching.py` lists them.
2. The *probe* (`probe/`) compares each recognised module with its replacement, on a copy with random parameters.
3. If the user gave an example, the *trial* (`trial/`) compares and times each swap on the module's real inputs.
"""

from fastmc.adapters.freezing import freeze
from fastmc.adapters.patching import patch, unpatch
from fastmc.adapters.report import PatchReport

__all__ = ["PatchReport", "freeze", "patch", "unpatch"]
