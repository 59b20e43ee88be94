"""An exported program must accept sizes that happen to be equal, though they differed in the example."""

import pytest
import torch
from torch.testing import assert_close

import fastmc


class Masked(torch.nn.Module):
    def forward(self, x, mask):
        return fastmc.masked_attention(x, x, x, attn_mask=mask)


@pytest.mark.parametrize("leading", [(), (1,), (1, 1)], ids=["2-D", "3-D", "4-D"])
def test_a_shared_mask_allows_a_batch_as_large_as_the_length(leading):
    def inputs(batch, length):
        return torch.randn(batch, 2, length, 8), torch.randn(*leading, length, length)

    free = torch.export.Dim.DYNAMIC
    shapes = {0: free, 2: free}, {len(leading): free, len(leading) + 1: free}
    program = torch.export.export(Masked(), inputs(3, 4), dynamic_shapes=shapes).module()
    assert "torch.ops.fastmc.masked_attention" in program.code
    for size in (2, 5):
        x, mask = inputs(size, size)
        assert_close(program(x, mask), torch.nn.functional.scaled_dot_product_attention(x, x, x, mask))
