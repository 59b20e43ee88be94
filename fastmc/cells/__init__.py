"""The recurrent cells. Each is a record (`record.py`) whose one step is written once, in torch."""

from fastmc.cells import elman, gru, lstm
from fastmc.cells.record import Cell, CellWeights

__all__ = ["CELLS", "Cell", "CellWeights", "named"]

CELLS = {cell.name: cell for cell in (*gru.CELLS, *lstm.CELLS, *elman.CELLS)}


def named(name: str) -> Cell:
    if name not in CELLS:
        raise ValueError(f"there is no cell named {name!r}: choose from {', '.join(CELLS)}")
    return CELLS[name]
