"""The timed calls, at the papers' sizes. Lengths are drawn to resemble the real data sets'."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastmc
from fastmc.benchmarks import peers

Call = Callable[[], Tensor]


class Lengths(NamedTuple):
    """A log-normal distribution, cut off at `longest`."""

    typical: float
    spread: float
    longest: int


# Fitted to SQuAD 1.1 dev, bAbI 10k task 2 and DailyDialog's validation set.
PASSAGES, QUESTIONS = Lengths(135, 0.41, 400), Lengths(11.1, 0.33, 35)
STORIES = Lengths(13.6, 0.56, 68)
RESPONSES, TURNS = Lengths(12.9, 0.61, 50), Lengths(3.9, 0.77, 15)


def exactly(length: int) -> Lengths:
    return Lengths(length, 0, length)


@dataclass(frozen=True)
class Setting:
    """Where a workload runs, and how its tensors are made."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    stretch: int = 1  # multiplies every length

    def lengths(self, batch: int, spec: Lengths | range) -> Tensor:
        """Random lengths on the CPU. A `range` gives uniform ones."""
        if isinstance(spec, range):
            return torch.randint(spec.start, spec.stop, (batch,)) * self.stretch
        drawn = (torch.randn(batch) * spec.spread + math.log(spec.typical)).exp()
        return drawn.round().clamp(1, spec.longest).long() * self.stretch

    def mask(self, lengths: Tensor) -> Tensor:
        return (torch.arange(int(lengths.max())) < lengths.unsqueeze(1)).to(self.device)

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape) * scale).to(self.device, self.dtype).requires_grad_()


@dataclass
class Workload:
    """One call of an op, and the PyTorch forms that compute the same result."""

    ours: Call
    peers: dict[str, Call]  # the fastest is the baseline; the first gives the expected result
    leaves: tuple[Tensor, ...]  # the tensors whose gradients training computes
    flops: float  # of the forward pass's products, padding left out
    read_bytes: int  # of the inputs, padding left out
    compiled: Callable[[], dict[str, Call]] = dict  # more peers, slow to build
    graphed: str | None = None  # a peer to time inside a CUDA graph as well
    extras: dict[str, Call] = field(default_factory=dict)  # shown for scale, never the baseline
    random: bool = False  # dropout makes the peers' results differ


def _compiled(function: Callable[..., Tensor], *args: Any) -> Callable[[], dict[str, Call]]:
    return lambda: {"compile": partial(torch.compile(function, dynamic=False), *args)}


def _flow_operands(at: Setting, batch: int, width: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    masks = at.mask(at.lengths(batch, PASSAGES)), at.mask(at.lengths(batch, QUESTIONS))
    return (*(at.leaf(*mask.shape, width) for mask in masks), at.leaf(3 * width, scale=width**-0.5)), masks


def similarity(at: Setting, batch: int, width: int) -> Workload:
    leaves, (rows, columns) = _flow_operands(at, batch, width)
    return Workload(
        partial(fastmc.trilinear_similarity, *leaves),
        {"eager": partial(peers.similarity, *leaves)},
        leaves,
        flops=2 * width * rows.numel() * columns.shape[1],
        read_bytes=sum(x.nbytes for x in leaves),
        compiled=_compiled(peers.similarity, *leaves),
        extras={"naive tiling": partial(peers.tiled_similarity, *leaves)},
    )


def bi_attention(at: Setting, batch: int, width: int, mode: str) -> Workload:
    leaves, (rows, columns) = _flow_operands(at, batch, width)
    args = leaves[0], leaves[1], leaves[2], rows, columns
    return Workload(
        partial(fastmc.bi_attention, *args, mode=mode),
        {"eager": partial(peers.bi_attention, *args, mode)},
        leaves,
        flops=(4 if mode == "max" else 8) * width * rows.shape[1] * int(columns.sum()),
        read_bytes=(rows.numel() + int(columns.sum())) * width * at.dtype.itemsize,
        compiled=_compiled(peers.bi_attention, *args, mode),
    )


def gated_gru(at: Setting, batch: int, size: int, mode: str, steps: Lengths | range) -> Workload:
    lengths = at.lengths(batch, steps)
    valid, cell = at.mask(lengths), torch.nn.GRUCell(size, size, device=at.device, dtype=at.dtype)
    input, gate = at.leaf(*valid.shape, size), torch.rand(valid.shape).to(at.device, at.dtype).requires_grad_()
    loop_args = input, gate, valid, cell, mode
    extras: dict[str, Call] = (
        {"naive GRUCell loop": partial(peers.grucell_loop, *loop_args[:4])} if mode == "dmn" else {}
    )
    if input.is_cuda:
        stock = torch.nn.GRU(size, size, batch_first=True, device=at.device, dtype=at.dtype)
        extras["cuDNN GRU, ungated"] = lambda: stock(input)[1][0]
    return Workload(
        partial(fastmc.gated_gru, input, gate, *cell.parameters(), mask=lengths.to(at.device), mode=mode),
        {
            "loop": partial(peers.padded_gru, peers.gru_step, *loop_args),
            "packed loop": partial(peers.packed_gru, input, gate, lengths, cell, mode),
        },
        (input, gate, *cell.parameters(), *(stock.parameters() if input.is_cuda else ())),
        flops=12 * size * size * int(lengths.sum()),
        read_bytes=size * int(lengths.sum()) * at.dtype.itemsize,
        compiled=lambda: {
            "compiled step": partial(peers.padded_gru, torch.compile(peers.gru_step, dynamic=False), *loop_args)
        },
        graphed="loop",
        extras=extras,
    )


def episodic_memory(at: Setting, batch: int, size: int) -> Workload:
    lengths = at.lengths(batch, STORIES)
    valid, module = at.mask(lengths), fastmc.nn.EpisodicMemory(size, device=at.device, dtype=at.dtype)
    facts, question = at.leaf(*valid.shape, size), at.leaf(batch, size)
    return Workload(
        lambda: module(facts, question, valid, return_memories=True)[0],
        {"packed loop": lambda: peers.episodic_memory(module, facts, question, lengths)},
        (facts, question, *module.parameters()),
        flops=42 * size * size * int(lengths.sum()),
        read_bytes=size * int(lengths.sum()) * at.dtype.itemsize,
    )


def attention(
    at: Setting,
    batch: int,
    rows: Lengths | int | None,
    keys: Lengths,
    causal: bool = False,
    dropout: float = 0.0,
    width: int = 64,
) -> Workload:
    """Attention with eight heads. `rows` gives the number of queries, and is None for self-attention."""
    lengths, heads = at.lengths(batch, keys), 8
    valid = at.mask(lengths)
    columns = valid.shape[1]
    length = columns if rows is None else rows if isinstance(rows, int) else int(at.lengths(batch, rows).max())
    leaves = tuple(at.leaf(batch, count, heads, width) for count in (length, columns, columns))
    query, key, value = (x.transpose(1, 2) for x in leaves)
    sdpa = partial(F.scaled_dot_product_attention, query, key, value, dropout_p=dropout)
    if valid.all():
        key_mask, pairs = None, batch * (length * (length + 1) // 2 if causal else length * columns)
        sdpa, others, compiled = partial(sdpa, is_causal=causal), {}, Workload.compiled
    else:
        allowed = valid[:, None, None].expand(-1, 1, length, -1)
        allowed = allowed.tril() if causal else allowed
        key_mask, pairs, sdpa = lengths.to(at.device), int(allowed.sum()), partial(sdpa, allowed)
        others = {"eager": partial(peers.attention, query, key, value, allowed, dropout)}
        compiled = _compiled(peers.attention, query, key, value, allowed, dropout)
    return Workload(
        partial(fastmc.masked_attention, query, key, value, None, dropout, causal, key_mask=key_mask),
        {"sdpa": sdpa, **others, **(sdpa_backends(sdpa) if query.is_cuda else {})},
        leaves,
        flops=4 * heads * width * pairs,
        read_bytes=(batch * length + 2 * int(lengths.sum())) * heads * width * at.dtype.itemsize,
        compiled=compiled,
        random=dropout > 0,
    )


def sdpa_backends(sdpa: Call) -> dict[str, Call]:
    """`sdpa` on each GPU backend that accepts it."""

    def on(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return sdpa()

    backends = {
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
    }
    calls: dict[str, Call] = {}
    for name, backend in backends.items():
        try:
            on(backend)
        except RuntimeError:
            continue
        calls[f"sdpa {name}"] = partial(on, backend)
    return calls


def encoder(at: Setting, batch: int, size: int, kind: str, steps: Lengths = PASSAGES) -> Workload:
    lengths = at.lengths(batch, steps)
    valid = at.mask(lengths)
    input = at.leaf(*valid.shape, 2 * size)
    options = {"batch_first": True, "bidirectional": True, "device": at.device, "dtype": at.dtype}
    stock, ours = (getattr(package.nn, kind)(2 * size, size, **options) for package in (torch, fastmc))
    ours.load_state_dict(stock.state_dict(keep_vars=True), assign=True)
    return Workload(
        lambda: ours(input, mask=valid)[0],
        # Without packing the reverse direction reads the padding. People accept that for its speed.
        {"packed": lambda: peers.packed_layer(stock, input, lengths)[0], "padded": lambda: stock(input)[0]},
        (input, *stock.parameters()),
        flops=4 * len(stock.weight_hh_l0) * 3 * size * int(lengths.sum()),
        read_bytes=2 * size * int(lengths.sum()) * at.dtype.itemsize,
    )


class Row(NamedTuple):
    """A workload as `fastmc bench` lists it."""

    build: Callable[[Setting], Workload]
    summary: str
    passes: tuple[str, ...] = ("forward", "training")
    gpu_only: bool = False


WORKLOADS = {
    "similarity": Row(partial(similarity, batch=60, width=200), "Similarity: 60 passages, width 200"),
    "bidaf": Row(partial(bi_attention, batch=60, width=200, mode="max"), "Bi-attention: 60 passages, width 200"),
    "bidaf-one": Row(partial(bi_attention, batch=1, width=200, mode="max"), "Bi-attention: one passage", ("forward",)),
    "coattention": Row(
        partial(bi_attention, batch=32, width=128, mode="coattention"), "Coattention: 32 passages, width 128"
    ),
    "episode": Row(
        partial(gated_gru, batch=128, size=80, mode="dmn", steps=STORIES), "Gated GRU: 128 stories, hidden 80"
    ),
    "episode-one": Row(
        partial(gated_gru, batch=1, size=80, mode="dmn", steps=exactly(70)), "Gated GRU: one story of 70"
    ),
    "augru": Row(
        partial(gated_gru, batch=256, size=36, mode="augru", steps=range(1, 101)),
        "AUGRU: 256 histories of 1 to 100, hidden 36",
    ),
    "memory": Row(partial(episodic_memory, batch=128, size=80), "Episodic memory, 3 passes: 128 stories, hidden 80"),
    "response": Row(
        partial(attention, batch=32, rows=None, keys=RESPONSES, causal=True),
        "Causal attention: 32 padded responses, 8 heads of 64",
    ),
    "response-dropout": Row(
        partial(attention, batch=32, rows=None, keys=RESPONSES, causal=True, dropout=0.1),
        "Causal attention: the same with dropout 0.1",
        ("training",),
    ),
    "context": Row(
        partial(attention, batch=32, rows=RESPONSES, keys=TURNS), "Cross-attention: 32 responses over up to 15 turns"
    ),
    "decode": Row(
        partial(attention, batch=32, rows=1, keys=RESPONSES),
        "Decoding: one query over each of 32 ragged caches",
        ("forward",),
    ),
    "long-causal": Row(
        partial(attention, batch=2, rows=None, keys=exactly(1024), causal=True),
        "Causal attention: 2 sequences of 1,024",
    ),
    "longer-causal": Row(
        partial(attention, batch=4, rows=None, keys=exactly(4096), causal=True),
        "Causal attention: 4 sequences of 4,096",
        gpu_only=True,
    ),
    "bigru": Row(partial(encoder, batch=60, size=100, kind="GRU"), "BiGRU: 60 passages, 200 to 2 x 100"),
    "bilstm": Row(partial(encoder, batch=60, size=100, kind="LSTM"), "BiLSTM: 60 passages, 200 to 2 x 100"),
}


def names_for(device: str) -> list[str]:
    return [name for name, row in WORKLOADS.items() if device != "cpu" or not row.gpu_only]
