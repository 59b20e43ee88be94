"""`ReCoSa`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import nn, private, tracing
from fastmc.models import decoding
from fastmc.models.ids import check_ids, check_sizes
from fastmc.unpadded import RowAttention, Rows, attention_obstacle, can_gather, dropped, multihead, with_zero_padding

Caches = tuple[nn.KVCache, nn.KVCache]  # of the response, and of the context


class ReCoSa(torch.nn.Module):
    """Relevant contexts with self-attention (Zhang et al. 2019): a dialogue's next turn.

    Ids are below `vocab_size`, and 0 pads on the right. A response ends with `end_id`. `head_size`
    is by default `hidden_size / heads`, rounded up.

    With `skip_padding`, the layers run on the real turns and tokens alone, and the logits after a response's last
    token are zeros. Shapes inside the model then depend on the ids, so it runs padded when compiled or exported.
    """

    skip_padding = False  # for models that were pickled without the attribute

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
        self.embedding.weight.detach().mul_(hidden_size**-0.5)  # scaled back in `_embed`, so that Adam moves it faster

    def forward(self, context: Tensor, response: Tensor) -> Tensor:
        """Logits [B,L,vocab_size] for each token of `response` [B,L], given those before it.

        `context` is [B,turns,words], the oldest turn first.
        """
        tokens = self._shifted(context, response)
        kept = _up_to_the_last_token(response) if self.skip_padding else None
        if kept is not None and self._can_skip_padding(context, response):
            return self._logits_on_rows(context, tokens, Rows(kept))
        logits: Tensor = self.output(self._respond(tokens, *self._read(context))[0])
        return logits if kept is None else with_zero_padding(logits, kept)

    def relevance(self, context: Tensor, response: Tensor) -> Tensor:
        """Each turn's share [B,turns] of the response's attention, averaged over blocks, heads and tokens."""
        tokens = self._shifted(context, response)
        weights = torch.stack(self._respond(tokens, *self._read(context), need_weights=True)[1]).mean(0)
        real = (response != 0)[:, :, None]
        return (weights * real).sum(1) / real.sum(1).clamp(min=1)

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
        """Responses [B,L], padded after `end_id`: greedy, sampled at a `temperature`, or by beam search.

        The ids in `exclude` are never chosen. Without the `cache`, each step reads the whole response again.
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
        turns, padding = (x.repeat_interleave(beams, 0) for x in self._read(context))
        caches = [(nn.KVCache(max_length), nn.KVCache(turns.shape[1])) for _ in self.response_blocks] if cache else None
        never = torch.tensor([0, *exclude], device=context.device)

        def step(tokens: Tensor) -> Tensor:
            offset = tokens.shape[1] - 1 if cache else 0
            logits: Tensor = self.output(self._respond(tokens[:, offset:], turns, padding, offset, caches)[0][:, -1])
            return logits.index_fill_(1, never, -torch.inf)

        def reorder(parents: Tensor) -> None:
            for response_cache, _ in caches or ():  # a sample's beams share one context
                response_cache.reorder(parents)

        start = torch.full((len(turns), 1), self.end_id, device=context.device)
        if beams > 1:
            return decoding.beam_search(step, reorder, start, self.end_id, max_length, beams)
        return decoding.sample(step, start, self.end_id, max_length, temperature, generator)

    def _embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.embedding.weight, 0) * math.sqrt(self.embedding.embedding_dim)

    def _summaries(self, turns: Tensor) -> Tensor:
        """A vector for each row of ids."""
        summaries: Tensor = self.turn_rnn(self._embed(turns), mask=turns != 0)[1][0][0]
        return summaries

    def _read(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """A vector for each turn, and which turns are padding."""
        real = (context != 0).any(2)
        turns = self._summaries(context.flatten(0, 1)).view(*context.shape[:2], self.embedding.embedding_dim)
        turns, padding = self.turn_norm(turns) + _sinusoids(_ages(real), turns), ~real
        for block in self.context_blocks:
            turns = block(turns, {"key_padding_mask": padding})[0]
        return self.context_norm(turns), padding

    def _shifted(self, context: Tensor, response: Tensor) -> Tensor:
        """The token before each one of the response, once both arguments have been checked."""
        check_ids("ReCoSa", context=(context, "[B,turns,words]"), response=(response, "[B,L]"))
        return F.pad(response[:, :-1], (1, 0), value=self.end_id)

    def _respond(
        self,
        tokens: Tensor,
        turns: Tensor,
        padding: Tensor,
        offset: int = 0,
        caches: Sequence[Caches] | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        length, x, weights = tokens.shape[1], self._embed(tokens), []
        x = x + _sinusoids(torch.arange(offset, offset + length, device=x.device), x)
        for index, block in enumerate(self.response_blocks):
            own: dict[str, Any] = {"is_causal": True}
            other: dict[str, Any] = {"key_padding_mask": None if offset else padding, "need_weights": need_weights}
            if caches:
                own["cache"], other["cache"] = caches[index]
            else:  # torch's own layer, if swapped in, needs the mask too
                own["attn_mask"] = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
            x, attended = block(x, own, turns, other)
            weights.append(attended)
        return self.response_norm(x), weights

    def _can_skip_padding(self, *ids: Tensor) -> bool:
        """A hook on a layer expects that layer to be called, and with padded tensors."""
        if not all(map(can_gather, ids)):
            return False
        layers = [layer for layer in private.all_modules(self) if layer is not self]
        if any(private.has_call_hooks(layer) or "forward" in vars(layer) for layer in layers):
            return False
        return not any(attention_obstacle(layer.attention) for layer in layers if isinstance(layer, Attention))

    def _logits_on_rows(self, context: Tensor, tokens: Tensor, token_rows: Rows) -> Tensor:
        """What `_read`, `_respond` and `output` give, from the real turns and the kept tokens alone."""
        turn_rows = Rows((context != 0).any(2))
        turns = self._summaries(turn_rows.gather(context))
        turns = self.turn_norm(turns) + _sinusoids(turn_rows.gather(_ages(turn_rows.kept)), turns)
        block: Any
        for block in self.context_blocks:
            turns = block.on_rows(turns, RowAttention(turn_rows, turn_rows))
        turns, x = self.context_norm(turns), self._embed(token_rows.gather(tokens))
        x = x + _sinusoids(token_rows.gather(token_rows.kept.cumsum(1) - 1), x)
        own, other = RowAttention(token_rows, token_rows, is_causal=True), RowAttention(token_rows, turn_rows)
        for block in self.response_blocks:
            x = block.on_rows(x, own, turns, other)
        return token_rows.scatter(self.output(self.response_norm(x)))


class Attention(torch.nn.Module):
    """A residual attention layer, whose heads together may be wider or narrower than the model."""

    def __init__(self, size: int, heads: int, head_size: int, dropout: float, *, cross: bool) -> None:
        super().__init__()
        inner, keys = heads * head_size, size if cross else None
        self.norm, self.dropout = torch.nn.LayerNorm(size), torch.nn.Dropout(dropout)
        self.attention = nn.MultiheadAttention(inner, heads, dropout, kdim=keys, vdim=keys, batch_first=True)
        self.into = torch.nn.Identity() if inner == size else torch.nn.Linear(size, inner, bias=False)
        self.out_of = torch.nn.Identity() if inner == size else torch.nn.Linear(inner, size, bias=False)

    def forward(
        self, x: Tensor, source: Tensor | None = None, need_weights: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        query = self.into(self.norm(x))
        if source is None:
            source = query
        elif "cache" in options and options["cache"].steps:
            source = None  # projected at the first step
        attended, weights = self.attention(query, source, source, need_weights=need_weights, **options)
        return x + self.dropout(self.out_of(attended)), weights

    def on_rows(self, x: Tensor, attention: RowAttention, source: Tensor | None = None) -> Tensor:
        attended = multihead(self.attention, attention, self.into(self.norm(x)), source)
        return dropped(self.dropout, self.out_of(attended), residual=x)


class Block(torch.nn.Module):
    """Self-attention, then attention to the context if it reads one, then a feed-forward layer."""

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
        self, x: Tensor, own: dict[str, Any], context: Tensor | None = None, other: dict[str, Any] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`own` and `other` are the options of the two attention layers. The weights are the second's."""
        x, weights = self.self_attention(x, **own)
        if self.context_attention is not None:
            x, weights = self.context_attention(x, context, **other or {})
        return x + self.feed_forward(x), weights

    def on_rows(
        self, x: Tensor, own: RowAttention, context: Tensor | None = None, other: RowAttention | None = None
    ) -> Tensor:
        x = self.self_attention.on_rows(x, own)
        if self.context_attention is not None and other is not None:
            x = self.context_attention.on_rows(x, other, context)
        *layers, dropout = self.feed_forward
        change = x
        for layer in layers:
            change = layer(change)
        return dropped(dropout, change, residual=x)


def _ages(real: Tensor) -> Tensor:
    """Each turn's position, where the latest is at 0 however many there are."""
    return real.sum(1, keepdim=True) - real.long().cumsum(1)


def _up_to_the_last_token(ids: Tensor) -> Tensor:
    """The positions before a row's trailing zeros. A zero between tokens stays, since later tokens attend to it."""
    return (ids != 0).long().flip(1).cumsum(1).flip(1) > 0


def _sinusoids(positions: Tensor, like: Tensor) -> Tensor:
    size = like.shape[-1]
    feature = torch.arange(size, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32))
    angles = positions[..., None] * 1e4 ** (-(feature - feature % 2) / size)
    return (angles + feature % 2 * (math.pi / 2)).sin().to(like.dtype)
