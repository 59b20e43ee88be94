"""Whole training steps of the three models, at their published sizes, and the same on stock layers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc import models, nn
from fastmc.benchmarks import measure, peers, workloads
from fastmc.benchmarks.workloads import Lengths, Setting

Loss = Callable[[Any], Tensor]
VOCABULARY = 10_000


class StockRecurrent(torch.nn.Module):
    def __init__(self, fused: nn.GRU | nn.LSTM, packing: bool) -> None:
        super().__init__()
        kind, self.packing = getattr(torch.nn, fused.mode), packing
        self.layer = kind(fused.input_size, fused.hidden_size, batch_first=True, bidirectional=fused.bidirectional)
        self.layer.load_state_dict(fused.state_dict())

    def forward(self, input: Tensor, mask: Tensor) -> Any:
        return (
            peers.packed_layer(self.layer, input, mask.sum(1).clamp(min=1).cpu()) if self.packing else self.layer(input)
        )


class StockMemory(torch.nn.Module):
    def __init__(self, fused: nn.EpisodicMemory) -> None:
        super().__init__()
        self.holder = fused  # It holds the parameters, and is never called.

    def forward(self, facts: Tensor, question: Tensor, mask: Tensor, return_memories: bool) -> tuple[Tensor, Tensor]:
        memories = peers.episodic_memory(self.holder, facts, question, mask.sum(1).cpu())
        return memories, facts.new_zeros(len(facts), self.holder.passes, facts.shape[1])  # the loss reads no gate


class StockFlow(torch.nn.Module):
    def __init__(self, fused: nn.BiAttention) -> None:
        super().__init__()
        self.weight = fused.weight

    def forward(self, context: Tensor, query: Tensor, rows: Tensor, columns: Tensor, need_weights: bool) -> Tensor:
        return peers.bi_attention(context, query, self.weight, rows, columns, "max")


def on_stock_layers(module: torch.nn.Module, packing: bool) -> torch.nn.Module:
    """Replace fastmc's layers in `module` with stock ones, in place.

    Without `packing`, the recurrent layers read the padding. That changes the results, but people accept it for speed.
    """
    if isinstance(module, (nn.GRU, nn.LSTM)):
        return StockRecurrent(module, packing)
    if isinstance(module, nn.EpisodicMemory):
        return StockMemory(module)
    if isinstance(module, nn.BiAttention):
        return StockFlow(module)
    if isinstance(module, nn.MultiheadAttention):
        stock = torch.nn.MultiheadAttention(
            module.embed_dim, module.num_heads, module.dropout, kdim=module.kdim, vdim=module.vdim, batch_first=True
        )
        stock.load_state_dict(module.state_dict())
        return stock
    if isinstance(module, models.ReCoSa):
        module.skip_padding = False
    for name, child in module.named_children():
        setattr(module, name, on_stock_layers(child, packing))
    return module


def words(at: Setting, batch: int, lengths: Lengths | range, vocabulary: int) -> Tensor:
    mask = at.mask(at.lengths(batch, lengths))
    return torch.randint(3, vocabulary, mask.shape, device=at.device) * mask


def sentences(at: Setting, batch: int, counts: Lengths, lengths: Lengths | range, vocabulary: int) -> Tensor:
    mask = at.mask(at.lengths(batch, counts))
    return words(at, mask.numel(), lengths, vocabulary).unflatten(0, mask.shape) * mask.unsqueeze(2)


def dmn(at: Setting) -> tuple[torch.nn.Module, Loss]:
    story, question = sentences(at, 128, workloads.STORIES, range(4, 8), 40), words(at, 128, range(4, 6), 40)
    answer = torch.randint(6, (128,), device=at.device)
    return models.DMN(40, 6), lambda model: F.cross_entropy(model(story, question).answer_logits[:, 0], answer)


def bidaf(at: Setting) -> tuple[torch.nn.Module, Loss]:
    texts = [words(at, 60, lengths, VOCABULARY) for lengths in (workloads.PASSAGES, workloads.QUESTIONS)]
    spellings = words(at, VOCABULARY, Lengths(4.5, 0.5, 16), 100)
    spellings[0] = 0
    chars, first = [spellings[text] for text in texts], torch.randint(10, (60,), device=at.device)

    def loss(model: Any) -> Tensor:
        start, end, _ = model(*texts, *chars)
        return F.nll_loss(start, first) + F.nll_loss(end, first + 2)

    return models.BiDAF(VOCABULARY, 100), loss


def recosa(at: Setting) -> tuple[torch.nn.Module, Loss]:
    context = sentences(at, 32, workloads.TURNS, workloads.RESPONSES, VOCABULARY)
    response = words(at, 32, workloads.RESPONSES, VOCABULARY)
    return models.ReCoSa(VOCABULARY, skip_padding=True), lambda model: F.cross_entropy(
        model(context, response).flatten(0, 1), response.flatten(), ignore_index=0
    )


MODELS = {"DMN+": dmn, "BiDAF": bidaf, "ReCoSa": recosa}


def training_steps(name: str, at: Setting) -> dict[str, Callable[[], None]]:
    """Forward, backward and Adam on one batch: with fastmc's layers, and with stock ones in two forms."""
    fused, loss = MODELS[name](at)
    fused = fused.to(at.device, at.dtype)
    packed, padded = (
        on_stock_layers(copy.deepcopy(fused), packing).to(at.device, at.dtype) for packing in (True, False)
    )
    with torch.no_grad():
        tolerance = 100 * torch.finfo(at.dtype).eps
        torch.testing.assert_close(loss(packed.eval()), loss(fused.eval()), rtol=tolerance, atol=0)

    def stepper(model: torch.nn.Module) -> Callable[[], None]:
        # The rate is tiny so that the model does not learn its one batch by heart while it is timed.
        optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-6)

        def step() -> None:
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()

        return step

    return {measure.OURS: stepper(fused), "stock, packed": stepper(packed), "stock, padded": stepper(padded)}
