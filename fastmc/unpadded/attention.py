"""Multi-head attention whose queries, keys and values are gathered rows."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import user_code
from fastmc.ops.masked_attention import masked_attention
from fastmc.ops.varlen_attn import varlen_attn
from fastmc.unpadded.rows import Rows


@dataclass(frozen=True)
class RowAttention:
    """Attention from the rows `queries` to the rows `keys`. All the layers of a stack share one of these.

    `mask` and `is_causal` mean what they do in `masked_attention`, and refer to positions in the padded batch.
    """

    queries: Rows
    keys: Rows
    mask: Tensor | None = None
    is_causal: bool = False

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None = None
    ) -> Tensor:
        """Attend with `query`, `key` and `value` [rows,heads,d], and return [query rows,heads*d]."""
        queries, keys = self.queries, self.keys
        # Gathering preserves the order within a sample, so causal self-attention does not need the padded positions.
        if self.mask is None and (queries is keys or not self.is_causal):
            sizes = queries.offsets, keys.offsets, queries.longest, keys.longest
            window = (-1, 0 if self.is_causal else -1)
            attended = varlen_attn(query, key, value, *sizes, scale=scale, window_size=window, dropout_p=dropout_p)
            return attended.flatten(1)
        # Any other mask does need them. So the rows are scattered back, and the kernel skips the padding.
        attended = masked_attention(
            _by_head(queries, query),
            _by_head(keys, key),
            _by_head(keys, value),
            self.mask,
            dropout_p,
            self.is_causal,
            scale=scale,
            key_mask=keys.kept,
            query_mask=queries.kept,
        )
        return queries.gather(attended.permute((0, 2, 1, 3) if queries.batch_first else (2, 0, 1, 3))).flatten(1)


def _by_head(rows: Rows, x: Tensor) -> Tensor:
    """Scatter [rows,heads,d] to [B,heads,T,d]."""
    return rows.scatter(x).permute((0, 2, 1, 3) if rows.batch_first else (1, 2, 0, 3))


def attention_obstacle(module: Any) -> str | None:
    """The reason why `multihead` cannot replace a call of `module`, or None."""
    if reason := user_code.other_code(module, torch.nn.MultiheadAttention):
        return f"has other code than torch.nn.MultiheadAttention: {reason}"
    if module.bias_k is not None or module.add_zero_attn:
        return "has add_bias_kv or add_zero_attn"
    return None


def multihead(module: Any, attention: RowAttention, x: Tensor, memory: Tensor | None = None) -> Tensor:
    """The output of the `MultiheadAttention` `module` for the rows `x`, which attend to `memory` or to themselves."""
    # Each parameter is read once, and in torch's order, since a parametrized one may be random.
    in_proj_weight, bias, size = module.in_proj_weight, module.in_proj_bias, module.embed_dim
    out_weight, out_bias = module.out_proj.weight, module.out_proj.bias
    # Projections that share an input and a weight tensor are computed as one product.
    if in_proj_weight is None:
        inputs, widths = [x, *[x if memory is None else memory] * 2], [size] * 3
        weights = [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight]
    elif memory is None:
        inputs, widths, weights = [x], [3 * size], [in_proj_weight]
    else:
        inputs, widths = [x, memory], [size, 2 * size]
        weights = in_proj_weight.split(widths)
    biases = [bias] * len(widths) if bias is None or len(widths) == 1 else bias.split(widths)
    query, key, value = (
        part.unflatten(1, (module.num_heads, module.head_dim))
        for product in map(F.linear, inputs, weights, biases)
        for part in (product.split(size, 1) if product.shape[1] > size else [product])
    )
    return F.linear(attention(query, key, value, module.dropout if module.training else 0.0), out_weight, out_bias)
