"""Torch's multi-head attention module on the fused op, with an optional cache for decoding."""

from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import private, tracing
from fastmc.nn import torch_masks
from fastmc.nn.kv_cache import KVCache
from fastmc.ops.masked_attention import masked_attention
from fastmc.ops.self_attention import is_small, self_attention
from fastmc.runtime.arguments import Arguments, autocast_dtype

_NAME = "MultiheadAttention"


class _Weights(NamedTuple):
    """The module's parameters for one call.

    Each is read exactly once and in torch's order, because a parametrization may be random, as weight dropout is.
    """

    in_weight: Tensor | None  # the projections of the query, key and value in one matrix
    in_bias: Tensor | None
    bias_k: Tensor | None
    bias_v: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    separate: tuple[Tensor, ...]  # the three projections, if their input widths differ and `in_weight` is None


def keep_off_the_shortcut(module: torch.nn.Module, args: Any) -> None:
    """A hook that does nothing. Pickled modules refer to it by name.

    In inference, torch's encoder layer reads the weights of its attention module and never calls it, which would lose
    `is_causal` and any float mask. It does not take that shortcut if one of its parts has a hook.
    """


def update_shortcut_hook(module: torch.nn.Module) -> None:
    """Give `module` that hook if it is our attention, and otherwise take the hook away."""
    private.set_hook(module, "fastmc", keep_off_the_shortcut if isinstance(module, MultiheadAttention) else None)


class MultiheadAttention(torch.nn.MultiheadAttention):
    """A subclass of `torch.nn.MultiheadAttention` on `fastmc.masked_attention`, which can decode with a `KVCache`.

    The constructor and the `state_dict` are torch's. So is the meaning of the masks, which is the opposite of the rest
    of fastmc: True hides a position.

    Args:
        embed_dim: The width `E` of the query and of the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The probability of dropping each attention weight, in training.
        bias: Whether the projections have biases.
        add_bias_kv: Whether to append one learned key and value to every sequence.
        add_zero_attn: Whether to append a key and a value of zeros to every sequence.
        kdim: The width of the key. The default is `embed_dim`.
        vdim: The width of the value. The default is `embed_dim`.
        batch_first: Whether the inputs and the output are `[B,L,*]` instead of `[L,B,*]`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Example:
        >>> import torch
        >>> import fastmc
        >>> attention = fastmc.nn.MultiheadAttention(8, 2)
        >>> attention.load_state_dict(torch.nn.MultiheadAttention(8, 2).state_dict())
        <All keys matched successfully>
    """

    _stands_in_for_torch = False  # `patch` sets this, to get torch's strides and its treatment of the extra keys.

    if not TYPE_CHECKING:

        @wraps(torch.nn.MultiheadAttention.__init__)
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            update_shortcut_hook(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        update_shortcut_hook(self)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from the query to the keys. A query whose keys are all hidden attends to nothing, and gives no NaN.

        The shapes below are for `batch_first=True`. Otherwise the first two dimensions of `query`, `key`, `value` and
        the output are swapped. An unbatched call leaves `B` out of every shape.

        Args:
            query: The queries, `[B,L,E]`.
            key: The keys, `[B,S,kdim]`. With a `cache`, `key` and `value` may both be None, to attend to the cached
                steps without adding any.
            value: The values, `[B,S,vdim]`.
            key_padding_mask: A `[B,S]` mask. In a bool mask, True hides a key. A float mask is added to the scores.
            need_weights: Whether to return the attention weights. Passing False is faster.
            attn_mask: A mask of the same two kinds for each score, `[L,S]` or `[B*num_heads,L,S]`.
            average_attn_weights: Whether to average the returned weights over the heads.
            is_causal: Whether to hide later keys from each query. Unlike in torch, this needs no `attn_mask`. If
                there is one, both apply.
            cache: The keys and values of earlier steps. `key`, `value` and a bool `key_padding_mask` then describe only
                the new steps, which are appended to the cache. The query attends to all the steps so far, and
                `attn_mask` and the weights have a column for each of them.

        Returns:
            The pair `(output, weights)`. The output is `[B,L,E]`. The weights are `[B,L,S]`, or `[B,num_heads,L,S]` if
            they are not averaged, or None if they are not needed.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: An argument has the wrong shape or device, the cache is full, or a cache is given to a module
                with `add_bias_kv` or `add_zero_attn`. A call that raises leaves the cache unchanged.

        Example:
            >>> import torch
            >>> import fastmc
            >>> attention = fastmc.nn.MultiheadAttention(8, 2, batch_first=True)
            >>> x = torch.randn(2, 5, 8)
            >>> output, weights = attention(x, x, x, is_causal=True)
            >>> output.shape, weights.shape
            (torch.Size([2, 5, 8]), torch.Size([2, 5, 5]))
        """
        parameters = None
        # Small self-attention in inference runs as one op, with its projections.
        if (
            key is query
            and value is query
            and attn_mask is None
            and cache is None
            and self._is_small(query, key_padding_mask)
        ):
            parameters = self._read_weights()
            if parameters.in_weight is not None and parameters.bias_k is None:
                weights = parameters.in_weight, parameters.in_bias, parameters.out_weight, parameters.out_bias
                options = self.num_heads, self.batch_first, is_causal, need_weights, average_attn_weights
                outputs = self_attention(query, key_padding_mask, *weights, *options, self._stands_in_for_torch)
                return outputs[0], outputs[1] if need_weights else None
        check = Arguments(_NAME, "query", query)
        if query.is_nested and cache is None and key is not None and value is not None:
            # Torch's own encoder passes nested tensors in inference, and only torch's own kernel takes those.
            if is_causal and key is query and value is query and key_padding_mask is None and attn_mask is None:
                return self._attend_nested_causally(query, need_weights, average_attn_weights)
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        inputs, parameters = self._checked_inputs(check, query, key, value, cache), parameters or self._read_weights()
        attend_args = key_padding_mask, attn_mask, is_causal, need_weights, average_attn_weights
        if cache is None:
            return self._attend(check, inputs, parameters, None, *attend_args)
        if not isinstance(cache, KVCache):
            raise TypeError(f"{_NAME}: cache is a {type(cache).__name__}, but must be a KVCache")
        contents = cache._contents
        try:
            return self._attend(check, inputs, parameters, cache, *attend_args)
        except BaseException:
            cache._contents = contents  # a call that fails must not count as a step
            raise

    if TYPE_CHECKING:
        __call__ = forward  # torch declares `__call__` as returning Any

    def _attend_nested_causally(self, x: Tensor, need_weights: bool, average: bool) -> tuple[Tensor, Tensor | None]:
        """Torch's kernel would ignore `is_causal`. The flag also hides the padding that is added at the end."""
        padded = x.to_padded_tensor(0.0)
        output, weights = MultiheadAttention.forward(
            self, padded, padded, padded, None, need_weights, None, average, True
        )
        return torch.nested.as_nested_tensor(
            [y[: len(like)] for y, like in zip(output, x.unbind(), strict=True)]
        ), weights

    def _is_small(self, query: Tensor, padding: Tensor | None) -> bool:
        """Whether a call of self-attention suits the op of that name."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or private.is_intercepted():
            return False
        if self.add_zero_attn or (self.training and self.dropout > 0) or type(query) is not Tensor:
            return False
        if not query.is_cpu or query.is_nested or query.dim() != 3 or autocast_dtype(query):
            return False
        is_bool = padding is None or (isinstance(padding, Tensor) and padding.dtype == torch.bool)
        return is_bool and query.shape[2] == self.embed_dim and is_small(query)

    def _attend(
        self,
        check: Arguments,
        inputs: list[Tensor],
        parameters: _Weights,
        cache: KVCache | None,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        need_weights: bool,
        average_attn_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Run the general path, which projects the inputs, updates the cache, attends, and projects the result.

        `inputs` is the query, key and value, or the query alone if the call only reads the cache.
        """
        query = inputs[0]
        check.mixed("out_proj.weight", parameters.out_weight)
        has_extra_keys = parameters.bias_k is not None or self.add_zero_attn
        batch, rows = self._batch_and_length(query)
        new_steps = self._batch_and_length(inputs[1])[1] if len(inputs) == 3 else 0
        if cache is not None:
            self._check_cached_call(check, rows, new_steps, key_padding_mask, is_causal)
            if has_extra_keys:
                raise ValueError(f"{_NAME}: a cache cannot be used with add_bias_kv or add_zero_attn")
        columns = new_steps + (0 if cache is None else cache.steps)
        # The slice leaves the batch out of the mask's shape for unbatched input.
        key_mask, key_bias = _split_padding_mask(check, key_padding_mask, (batch, new_steps)[3 - query.dim() :])
        # Given a causal mask and the flag and no more, torch hides the extra keys too, since they come last.
        hides_extra_keys = self._stands_in_for_torch and is_causal and attn_mask is not None
        hides_extra_keys = hides_extra_keys and key_padding_mask is None and not need_weights
        if attn_mask is not None:
            _check_attn_mask(check, attn_mask, (batch, self.num_heads, rows, columns))
            if cache is None:
                attn_mask, is_causal = torch_masks.simplified(self, attn_mask, bool(is_causal))
        if is_causal and has_extra_keys and not hides_extra_keys:
            attn_mask, is_causal = torch_masks.with_future_hidden(attn_mask, rows, columns, query.device), False
        if attn_mask is not None:
            attn_mask = attn_mask if attn_mask.dim() == 2 else attn_mask.view(batch, self.num_heads, rows, columns)
            attn_mask = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask  # In the ops, True attends.
        if key_bias is not None:
            attn_mask = torch_masks.with_bias(attn_mask, key_bias)

        queries, *keys_and_values = self._project(inputs, parameters, key_mask)
        query_mask = None
        if cache is None:
            keys, values = keys_and_values
        elif keys_and_values:
            is_causal = is_causal and rows > 1  # a single new step sees all the steps so far
            query_mask = key_mask if is_causal else None
            keys, values, key_mask = cache.append(*keys_and_values, mask=key_mask)
        else:
            keys, values, key_mask = cache.read()
            if keys.shape[0] != batch:
                raise ValueError(f"{_NAME}: query has a batch of {batch}, but the cache has {keys.shape[0]} samples")
        if has_extra_keys:
            keys = self._with_extra_steps(keys, parameters.bias_k)
            values = self._with_extra_steps(values, parameters.bias_v)
            key_mask = _with_extra_columns(key_mask, keys.shape[2])
            attn_mask = _with_extra_columns(attn_mask, keys.shape[2])
        result: Any = masked_attention(
            queries,
            keys,
            values,
            attn_mask,
            self.dropout if self.training else 0.0,
            is_causal,
            key_mask=key_mask,
            query_mask=query_mask,
            align="top_left" if cache is None else "bottom_right",
            need_weights=need_weights,
        )
        attended, weights = result if need_weights else (result, None)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if query.dim() == 3 else weights.squeeze(0)
        if self.batch_first and self._stands_in_for_torch and query.dim() == 3:
            merged = tracing.dense(attended.permute(2, 0, 1, 3)).view(rows, batch, self.embed_dim)
            return F.linear(merged, parameters.out_weight, parameters.out_bias).transpose(0, 1), weights
        merged = tracing.dense(attended.permute((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))).view(query.shape)
        return F.linear(merged, parameters.out_weight, parameters.out_bias), weights

    def _batch_and_length(self, x: Tensor) -> tuple[int, int]:
        if x.dim() == 2:
            return 1, x.shape[0]
        return (x.shape[0], x.shape[1]) if self.batch_first else (x.shape[1], x.shape[0])

    def _read_weights(self) -> _Weights:
        in_weight, in_bias = private.read_attributes(self, ("in_proj_weight", "in_proj_bias"))
        bias_k, bias_v = self.bias_k, self.bias_v
        # Torch reads this layer's parameters without calling it, so its hooks do not run.
        out_weight, out_bias = private.read_attributes(self.out_proj, ("weight", "bias"))
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if in_weight is None else ()
        return _Weights(in_weight, in_bias, bias_k, bias_v, out_weight, out_bias, separate)

    def _checked_inputs(
        self, check: Arguments, query: Tensor, key: Tensor | None, value: Tensor | None, cache: KVCache | None
    ) -> list[Tensor]:
        check.tensor("query", query)
        if query.dim() not in (2, 3) or query.shape[-1] != self.embed_dim:
            raise ValueError(
                f"{_NAME}: query has shape {tuple(query.shape)}, but must have 2 or 3 dimensions, "
                f"the last of embed_dim {self.embed_dim}"
            )
        if key is None and value is None and cache is not None:
            return [query]
        if key is None or value is None:
            raise TypeError(f"{_NAME}: key or value is None, but both must be tensors, or both None beside a cache")
        if key is not query or value is not query or not self.kdim == self.vdim == self.embed_dim:
            check.mixed("key", key)
            check.mixed("value", value)
            if (
                key.dim() != query.dim()
                or key.shape[-1] != self.kdim
                or self._batch_and_length(key)[0] != self._batch_and_length(query)[0]
            ):
                raise check.wrong_shape("key", key, f"its own batch and a width of {self.kdim}", "the module's kdim")
            check.shaped("value", value, (*key.shape[:-1], self.vdim), "a value of width vdim for each key")
        return [query, key, value]

    def _check_cached_call(
        self, check: Arguments, rows: int, new_steps: int, padding: Tensor | None, is_causal: bool
    ) -> None:
        if is_causal and rows != new_steps:
            raise ValueError(f"{_NAME}: is_causal with a cache needs a new key per query: got {new_steps} for {rows}")
        if padding is not None:
            check.tensor("key_padding_mask", padding)
            if padding.dtype != torch.bool:
                raise TypeError(f"{_NAME}: key_padding_mask has dtype {padding.dtype}, but a cache needs bool")

    def _project(self, inputs: list[Tensor], parameters: _Weights, key_mask: Tensor | None) -> list[Tensor]:
        """Project each input to [B,heads,L,d]. Inputs that are the same tensor share one matrix product."""
        size, weight, bias = self.embed_dim, parameters.in_weight, parameters.in_bias
        query, *rest = inputs
        if weight is not None and rest and rest[0] is query and rest[1] is query:
            return self._split_heads(F.linear(query, weight, bias), 3)
        key_is_value = weight is not None and len(rest) == 2 and rest[0] is rest[1]
        rest, blocks = (rest[:1], [size, 2 * size]) if key_is_value else (rest, [size] * 3)
        if key_mask is not None and rest and (torch.is_grad_enabled() or tracing.is_recording()):
            # Zero the padding first. A weight's gradient multiplies it by zero, which would give NaN for NaN padding.
            flags = (key_mask[0] if rest[0].dim() == 2 else key_mask if self.batch_first else key_mask.T).unsqueeze(-1)
            rest = [torch.where(flags, x, 0) for x in rest]
        weights = parameters.separate if weight is None else weight.split(blocks)
        biases = [None] * 3 if bias is None else bias.split(blocks)
        projected = [F.linear(*operands) for operands in zip([query, *rest], weights, biases, strict=False)]
        if key_is_value:
            return [self._heads(projected[0]), *self._split_heads(projected[1], 2)]
        return [self._heads(x) for x in projected]

    def _heads(self, x: Tensor) -> Tensor:
        """Reshape one projection to [B,heads,L,d]."""
        # This uses `view`, because the tracing ONNX exporter translates `unflatten` wrongly.
        return self._heads_first(x.view(*x.shape[:-1], self.num_heads, self.head_dim))

    def _split_heads(self, x: Tensor, count: int) -> list[Tensor]:
        """Split `count` projections that are concatenated along the width, and reshape each to [B,heads,L,d]."""
        parts = x.view(*x.shape[:-1], count, self.num_heads, self.head_dim).unbind(-3)
        return [self._heads_first(part) for part in parts]

    def _heads_first(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            return x.transpose(0, 1).unsqueeze(0)
        return x.transpose(1, 2) if self.batch_first else x.permute(1, 2, 0, 3)

    def _with_extra_steps(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Append the steps of `add_bias_kv` and `add_zero_attn` to the keys or the values."""
        if learned is not None:
            x = torch.cat([x, self._heads(learned.to(x.dtype)).expand(x.shape[0], -1, -1, -1)], 2)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x


def _check_mask(check: Arguments, name: str, mask: Tensor) -> None:
    check.tensor(name, mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{_NAME}: {name} has dtype {mask.dtype}, but must be bool, where True hides, or floating")


def _split_padding_mask(
    check: Arguments, mask: Tensor | None, shape: tuple[int, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """Convert `key_padding_mask` to flags of the kept keys [B,S] and, if it is float, a score bias [B,1,1,S]."""
    if mask is None:
        return None, None
    _check_mask(check, "key_padding_mask", mask)
    check.shaped("key_padding_mask", mask, shape, "an entry for each key")
    mask = mask if mask.dim() == 2 else mask.unsqueeze(0)
    return (~mask, None) if mask.dtype == torch.bool else (mask != -torch.inf, mask[:, None, None])


def _check_attn_mask(check: Arguments, mask: Tensor, shape: tuple[int, int, int, int]) -> None:
    """Check `attn_mask` for scores of the given shape."""
    _check_mask(check, "attn_mask", mask)
    shared, separate = shape[2:], (shape[0] * shape[1], *shape[2:])
    if mask.shape != (shared if mask.dim() == 2 else separate):
        raise check.wrong_shape("attn_mask", mask, f"{shared} or {separate}", "an entry for each score")


def _with_extra_columns(mask: Tensor | None, columns: int) -> Tensor | None:
    """Extend `mask` to `columns` keys, where every query sees the added ones."""
    return None if mask is None else F.pad(mask, (0, columns - mask.shape[-1]), value=mask.dtype == torch.bool)
