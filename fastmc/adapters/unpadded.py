"""The swaps that `patch(model, skip_padding=True)` adds."""

from fastmc.adapters.adapter import Adapter

ADAPTERS: tuple[Adapter, ...] = ()
