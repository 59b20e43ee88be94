"""Three published models for reading comprehension and dialogue, built from the layers in `fastmc.nn`."""

from fastmc.models.bidaf import BiDAF
from fastmc.models.dmn import DMN
from fastmc.models.recosa import ReCoSa

__all__ = ["DMN", "BiDAF", "ReCoSa"]
