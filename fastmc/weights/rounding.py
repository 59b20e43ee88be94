"""Rounds a weight to one of the formats of `freeze`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# These are in the order of WeightFormat in csrc/common/frozen_weight.h.
FORMATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "int8": torch.int8}
MAX_INT8_COLUMNS = 2**16  # The kernels' 32-bit sums could overflow beyond this.
_BAND_VALUES = 2**16


class Rounded(NamedTuple):
    """A weight [rows,columns] as `row_scales[:, None] * values * column_scales`. Only int8 has the scales."""

    values: Tensor
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None

    def as_float(self) -> Tensor:
        if self.row_scales is None or self.column_scales is None:
            return self.values.float()
        return self.values * self.row_scales.unsqueeze(1) * self.column_scales


def rounded_bands(weight: Tensor, format: str, name: str) -> Iterator[Rounded]:
    """Round `weight`, which an error calls `name`, in bands of a multiple of 16 rows.

    Temporary copies of whole weights, between the packed ones that stay, would leave the heap full of holes.
    """
    bands = weight.split(16 * max(1, _BAND_VALUES // 16 // weight.shape[1]))
    largest = torch.stack([x.abs().max() for x in bands]).max().float()
    if not largest.isfinite():
        raise ValueError(f"freeze: {name} holds NaN or infinity, but a frozen weight must be finite")
    if format != "int8":
        if not largest.to(FORMATS[format]).isfinite():
            raise ValueError(f"freeze: {name} holds {float(largest):g}, which is too large for {format}")
        yield from (Rounded(x.to(FORMATS[format])) for x in bands)
        return
    # A trained weight is large in the columns whose inputs are small. The kernels multiply an input by the column
    # scales before they round it, so those scales even out both sides. As powers of two, they add no rounding error.
    sizes = torch.stack([(x.float() / largest.clamp(min=1e-30)).square().sum(0) for x in bands]).sum(0).sqrt()
    typical = sizes[sizes > 0].median().nan_to_num(1.0)
    column_scales = (sizes / typical).log2().round().clamp(-30, 30).exp2()
    for band in bands:
        evened = band / column_scales
        row_scales = (evened.abs().amax(1) / 127).clamp(min=1e-37)
        yield Rounded(evened.div_(row_scales.unsqueeze(1)).round_().to(torch.int8), row_scales, column_scales)
