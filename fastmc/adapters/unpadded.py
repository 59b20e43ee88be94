"""The adapters that `patch` adds when `skip_padding` is True."""

from fastmc.adapters import unpadded_bert, unpadded_torch
from fastmc.adapters.adapter import Adapter

ADAPTERS: tuple[Adapter, ...] = (*unpadded_torch.ADAPTERS, *unpadded_bert.ADAPTERS)
