"""ReCoSa, which writes the next turn of a dialogue."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import nn, private, tracing, user_code
from fastmc.models import decoding
from fastmc.models.ids import check_ids, check_sizes
from fastmc.unpadded import RowAttention, Rows, attention_obstacle, dropped, multihead, with_zero_padding

# How a layer attends: on gathered rows, or with these options for `MultiheadAttention`.
Route = RowAttention | dict[str, Any]


class BlockCaches(NamedTuple):
    """The cached keys and values of one response block's two attention layers."""

    response: nn.KVCache
    context: nn.KVCache


class ReCoSa(torch.nn.Module):
    """Relevant contexts with self-attention (Zhang et al. 2019), which writes the next turn of a dialogue.

    An LSTM encodes each turn as one vector, a Transformer encoder relates the turns, and a Transformer decoder
    writes the response. The model reads integer ids, padded on the right with 0.

    Args:
        vocab_size: The number of token ids, including the padding id and `end_id`.
        hidden_size: The model's width.
        heads: The number of attention heads, which need not divide `hidden_size`.
        head_size: The width of a head. The default is `hidden_size / heads`, rounded up.
        blocks: The number of Transformer blocks in the encoder, and also in the decoder.
        feedforward_size: The width inside each feed-forward layer.
        dropout: The probability of dropping an attention weight, or a feature of a residual branch.
        end_id: The id that ends a response. It is also the decoder's first input.
        skip_padding: Whether `forward` runs its layers only on the turns and tokens that are not padding. The
            logits after a response's last token are then zeros. Since the inner shapes depend on the ids, a
            compiled or exported model still computes on the padding, and gives the same result.

    Example:
        >>> import torch
        >>> from fastmc.models import ReCoSa
        >>> model = ReCoSa(30, hidden_size=8, heads=2, blocks=1, feedforward_size=16)
        >>> context, response = torch.randint(3, 30, (2, 4, 6)), torch.randint(3, 30, (2, 5))
        >>> model(context, response).shape
        torch.Size([2, 5, 30])
    """

    skip_padding = False  # Models pickled before this option existed have no such attribute.

    def __init__(
        self,
        vocab_size: int,
        *,
        hidden_size: int = 512,
        heads: int = 8,
        head_size: int | None = None,
        blocks: int = 6,
        feedforward_size: int = 2048,
        dropout: float = 0.1,
        end_id: int = 2,
        skip_padding: bool = False,
    ) -> None:
        super().__init__()
        check_sizes("ReCoSa", vocab_size=vocab_size, hidden_size=hidden_size, heads=heads, blocks=blocks)
        head_size = math.ceil(hidden_size / heads) if head_size is None else head_size
        check_sizes("ReCoSa", head_size=head_size, feedforward_size=feedforward_size)
        if not 0 < end_id < vocab_size:
            raise ValueError(f"ReCoSa: end_id is {end_id}, but must be above 0 and below vocab_size {vocab_size}")
        sizes = hidden_size, heads, head_size, feedforward_size, dropout
        self.end_id, self.skip_padding = end_id, skip_padding
        self.embedding = torch.nn.Embedding(vocab_size, hidden_size, padding_idx=0)
        self.turn_rnn = nn.LSTM(hidden_size, hidden_size, batch_first=True)
        self.context_blocks = torch.nn.ModuleList(Block(*sizes, reads_context=False) for _ in range(blocks))
        self.response_blocks = torch.nn.ModuleList(Block(*sizes, reads_context=True) for _ in range(blocks))
        self.turn_norm, self.context_norm, self.response_norm = (torch.nn.LayerNorm(hidden_size) for _ in range(3))
        self.output = torch.nn.Linear(hidden_size, vocab_size)
        # `_embed` scales these small weights back up, so that each of Adam's updates changes an embedding more.
        self.embedding.weight.detach().mul_(hidden_size**-0.5)

    def forward(self, context: Tensor, response: Tensor) -> Tensor:
        """Predict each token of a response from the context and the tokens before it.

        The model shifts `response` itself, so the same tensor is the target of the loss.

        Args:
            context: The ids `[B,turns,words]` of the dialogue so far, with the oldest turn first.
            response: The ids `[B,L]` of the response, ending with `end_id`.

        Returns:
            The logits `[B,L,vocab_size]`.

        Example:
            >>> import torch
            >>> import torch.nn.functional as F
            >>> from fastmc.models import ReCoSa
            >>> model = ReCoSa(30, hidden_size=8, heads=2, blocks=1, feedforward_size=16)
            >>> context, response = torch.tensor([[[5, 6], [7, 0]]]), torch.tensor([[8, 9, 2, 0]])
            >>> logits = model(context, response)
            >>> F.cross_entropy(logits.mT, response, ignore_index=0).backward()
            >>> logits.shape
            torch.Size([1, 4, 30])
        """
        tokens = self._decoder_input(context, response)
        kept = _up_to_the_last_token(response) if self.skip_padding else None
        rows = turn_rows = None
        if kept is not None and self._can_skip_padding(context, response):
            rows, turn_rows = Rows(kept), Rows((context != 0).any(2))
        turns, padding = self._encode_context(context, turn_rows)
        routes = (
            self._padded_routes(tokens, padding)
            if rows is None or turn_rows is None
            else [(RowAttention(rows, rows, is_causal=True), RowAttention(rows, turn_rows))] * len(self.response_blocks)
        )
        logits: Tensor = self.output(self._decode(tokens, turns, routes, rows=rows)[0])
        return rows.scatter(logits) if rows else logits if kept is None else with_zero_padding(logits, kept)

    def relevance(self, context: Tensor, response: Tensor) -> Tensor:
        """Measure how much a response attends to each turn of its context.

        Args:
            context: The ids `[B,turns,words]` of the dialogue so far, with the oldest turn first.
            response: The ids `[B,L]` of the response.

        Returns:
            The attention weights `[B,turns]`, averaged over the blocks, the heads and the response's tokens.
            In evaluation mode each row sums to 1. A turn that is padding gets 0.

        Example:
            >>> import torch
            >>> from fastmc.models import ReCoSa
            >>> model = ReCoSa(30, hidden_size=8, heads=2, blocks=1, feedforward_size=16).eval()
            >>> context = torch.tensor([[[5, 6], [7, 0], [0, 0]]])  # The third turn is padding.
            >>> (model.relevance(context, torch.tensor([[8, 2]])) > 0).tolist()
            [[True, True, False]]
        """
        tokens = self._decoder_input(context, response)
        turns, padding = self._encode_context(context)
        weights = torch.stack(
            self._decode(tokens, turns, self._padded_routes(tokens, padding, need_weights=True))[1]
        ).mean(0)
        kept = (response != 0)[:, :, None]
        return (weights * kept).sum(1) / kept.sum(1).clamp(min=1)

    @torch.no_grad()
    def generate(
        self,
        context: Tensor,
        *,
        max_length: int = 50,
        beams: int = 1,
        temperature: float = 0.0,
        exclude: Sequence[int] = (),
        cache: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Write a response to each context, greedily, by sampling or by beam search.

        Call `eval()` first, to turn dropout off. This method cannot be exported.

        Args:
            context: The ids `[B,turns,words]` of the dialogue so far, with the oldest turn first.
            max_length: The most tokens in a response.
            beams: The number of beams. More than 1 selects beam search.
            temperature: The temperature for sampling. It is 0 for greedy decoding, and must be 0 with beams.
            exclude: Ids never to choose, such as that of the unknown word.
            cache: Whether to cache keys and values. Without the cache, each step reads the whole response again.
            generator: The random number generator for sampling.

        Returns:
            The responses' ids `[B,L]`, with `L` at most `max_length`, padded with 0 after `end_id`.

        Example:
            >>> import torch
            >>> from fastmc.models import ReCoSa
            >>> model = ReCoSa(30, hidden_size=8, heads=2, blocks=1, feedforward_size=16).eval()
            >>> context = torch.randint(3, 30, (2, 4, 6))
            >>> model.generate(context, max_length=5, beams=3, exclude=[model.end_id]).shape
            torch.Size([2, 5])
        """
        if tracing.exporter():
            raise NotImplementedError(
                "ReCoSa: generate cannot be exported, since its number of steps depends on the tokens: "
                "export forward, and loop outside the file"
            )
        check_ids("ReCoSa", context=(context, "[B,turns,words]"))
        check_sizes("ReCoSa", max_length=max_length, beams=beams)
        if not 0 <= temperature < math.inf or (temperature and beams > 1):
            raise ValueError(f"ReCoSa: temperature is {temperature}, but must be 0 with beams, and else 0 or more")
        turns, padding = (x.repeat_interleave(beams, 0) for x in self._encode_context(context))
        blocks = self.response_blocks if cache else ()
        caches = [BlockCaches(response=nn.KVCache(max_length), context=nn.KVCache(turns.shape[1])) for _ in blocks]
        banned = torch.tensor([0, *exclude], device=context.device)

        def step(tokens: Tensor) -> Tensor:
            offset = tokens.shape[1] - 1 if cache else 0
            routes = self._padded_routes(tokens, None if offset else padding, caches)
            logits: Tensor = self.output(self._decode(tokens[:, offset:], turns, routes, offset)[0][:, -1])
            return logits.index_fill_(1, banned, -torch.inf)

        def reorder(parents: Tensor) -> None:
            for block_caches in caches:  # A sample's beams share one context, so its cache needs no reordering.
                block_caches.response.reorder(parents)

        start = torch.full((len(turns), 1), self.end_id, device=context.device)
        if beams > 1:
            return decoding.beam_search(step, reorder, start, self.end_id, max_length, beams)
        return decoding.sample(step, start, self.end_id, max_length, temperature, generator)

    def _embed(self, ids: Tensor) -> Tensor:
        embedded: Tensor = self.embedding(ids)
        return embedded * math.sqrt(self.embedding.embedding_dim)

    def _encode_context(self, context: Tensor, rows: Rows | None = None) -> tuple[Tensor, Tensor]:
        """Return the encoded turns [B,turns,hidden_size], or their `rows`, and a mask [B,turns] of the padding."""
        kept = (context != 0).any(2)
        ids, positions = context.flatten(0, 1), kept.sum(1, keepdim=True) - kept.long().cumsum(1)  # The latest is at 0.
        if rows:
            ids, positions = rows.gather(context), rows.gather(positions)
        _, (h_n, _) = self.turn_rnn(self._embed(ids), mask=ids != 0)
        turns = h_n[0].view(*positions.shape, self.embedding.embedding_dim)
        turns = self.turn_norm(turns) + _sinusoids(positions, turns)
        for block in self.context_blocks:
            turns = block(turns, RowAttention(rows, rows) if rows else {"key_padding_mask": ~kept})[0]
        return self.context_norm(turns), ~kept

    def _decoder_input(self, context: Tensor, response: Tensor) -> Tensor:
        """Check both arguments, and shift the response right by one token, with `end_id` in front."""
        check_ids("ReCoSa", context=(context, "[B,turns,words]"), response=(response, "[B,L]"))
        # Slicing first would make torch.export refuse two tokens, since it assumes that no dynamic size is 1.
        return F.pad(response, (1, 0), value=self.end_id)[:, :-1]

    def _padded_routes(
        self, tokens: Tensor, padding: Tensor | None, caches: Sequence[BlockCaches] = (), need_weights: bool = False
    ) -> list[tuple[Route, Route]]:
        """Return each response block's routes, to the response and to the context."""
        to_self, to_context = {"is_causal": True}, {"key_padding_mask": padding, "need_weights": need_weights}
        if caches:
            return [(to_self | {"cache": x.response}, to_context | {"cache": x.context}) for x in caches]
        # If a user swaps in torch's attention layer, it needs a mask beside `is_causal`.
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=tokens.device).triu(1)
        return [(to_self | {"attn_mask": future}, to_context)] * len(self.response_blocks)

    def _decode(
        self,
        tokens: Tensor,
        turns: Tensor,
        routes: Sequence[tuple[Route, Route]],
        offset: int = 0,
        rows: Rows | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the decoder's output for `tokens` or their `rows`, and each block's attention to the turns.

        With caches, `tokens` holds only the new tokens, and `offset` counts the earlier ones.
        """
        positions, weights = torch.arange(offset, offset + tokens.shape[1], device=tokens.device), []
        if rows:
            tokens, positions = rows.gather(tokens), rows.gather(positions.expand_as(tokens))
        x = self._embed(tokens)
        x = x + _sinusoids(positions, x)
        for block, (to_self, to_context) in zip(self.response_blocks, routes, strict=True):
            x, attended = block(x, to_self, turns, to_context)
            weights.append(attended)
        return self.response_norm(x), weights

    def _can_skip_padding(self, *ids: Tensor) -> bool:
        """Skipping bypasses the attention modules, and gives every layer other shapes, so all must be our own."""
        if not all(map(tracing.can_read_values, ids)):
            return False
        for layer in private.all_modules(self)[1:]:
            stock = next((cls for cls in type(layer).__mro__ if cls in _PARTS), None)
            if stock is None or user_code.skipped_code(layer, stock):
                return False
        return not any(attention_obstacle(x.attention) for x in private.all_modules(self) if isinstance(x, Attention))


class Attention(torch.nn.Module):
    """A pre-norm residual attention layer. Two extra projections let its heads total another width than the model."""

    def __init__(self, size: int, heads: int, head_size: int, dropout: float, *, cross: bool) -> None:
        super().__init__()
        inner, keys = heads * head_size, size if cross else None
        self.norm, self.dropout = torch.nn.LayerNorm(size), torch.nn.Dropout(dropout)
        self.attention = nn.MultiheadAttention(inner, heads, dropout, kdim=keys, vdim=keys, batch_first=True)
        self.into = torch.nn.Identity() if inner == size else torch.nn.Linear(size, inner, bias=False)
        self.out_of = torch.nn.Identity() if inner == size else torch.nn.Linear(inner, size, bias=False)

    def forward(self, x: Tensor, route: Route, source: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        query = self.into(self.norm(x))
        if isinstance(route, RowAttention):
            return dropped(self.dropout, self.out_of(multihead(self.attention, route, query, source)), residual=x), None
        is_cached = source is not None and "cache" in route and route["cache"].steps  # by the first step
        keys = None if is_cached else query if source is None else source
        attended, weights = self.attention(query, keys, keys, **{"need_weights": False, **route})
        return x + self.dropout(self.out_of(attended)), weights


class Block(torch.nn.Module):
    """A Transformer block: self-attention, then in the decoder attention to the context, then a feed-forward layer."""

    def __init__(
        self, size: int, heads: int, head_size: int, feedforward_size: int, dropout: float, *, reads_context: bool
    ) -> None:
        super().__init__()
        self.self_attention = Attention(size, heads, head_size, dropout, cross=False)
        self.context_attention = Attention(size, heads, head_size, dropout, cross=True) if reads_context else None
        self.feed_forward = torch.nn.Sequential(
            torch.nn.LayerNorm(size),
            torch.nn.Linear(size, feedforward_size),
            torch.nn.ReLU(),
            torch.nn.Linear(feedforward_size, size),
            torch.nn.Dropout(dropout),
        )

    def forward(
        self, x: Tensor, to_self: Route, context: Tensor | None = None, to_context: Route | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the block's output, and the weights of its last attention layer if that layer's route asks."""
        x, weights = self.self_attention(x, to_self)
        if self.context_attention is not None:
            x, weights = self.context_attention(x, to_context, context)
        if not isinstance(to_self, RowAttention):
            return x + self.feed_forward(x), weights
        return dropped(self.feed_forward[-1], self.feed_forward[:-1](x), residual=x), weights


_PARTS = {
    Attention,
    Block,
    nn.LSTM,
    torch.nn.MultiheadAttention,
    torch.nn.Embedding,
    torch.nn.Linear,
    torch.nn.LayerNorm,
}
_PARTS |= {torch.nn.Dropout, torch.nn.Identity, torch.nn.ModuleList, torch.nn.ReLU, torch.nn.Sequential}


def _up_to_the_last_token(ids: Tensor) -> Tensor:
    """Keep the positions before a row's trailing zeros. A zero between tokens is kept, as later tokens attend to it."""
    return (ids != 0).long().flip(1).cumsum(1).flip(1) > 0


def _sinusoids(positions: Tensor, like: Tensor) -> Tensor:
    """Return the Transformer's sinusoidal encodings of `positions`, with the width, dtype and device of `like`."""
    size = like.shape[-1]
    feature = torch.arange(size, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32))
    angles = positions[..., None] * 1e4 ** (-(feature - feature % 2) / size)
    return (angles + feature % 2 * (math.pi / 2)).sin().to(like.dtype)
