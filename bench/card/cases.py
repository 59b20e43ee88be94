"""The cases to time.

Among a case's contenders, "fastmc" is the automatic choice of backend, "kernel" and "torch" force one, and all the
others are forms of stock PyTorch.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn as flash_varlen_attn

import fastmc
from bench.card.timing import AUTOMATIC, Case, Contest
from fastmc.benchmarks import measure, peers, workloads
from fastmc.benchmarks.workloads import WORKLOADS, Call, Setting, Workload
from fastmc.runtime.timing import Timed

FORCED = ("kernel", "torch")
HEADS = 8
WINDOW = 64  # the keys that a query sees on each side


def _with_backward(calls: dict[str, Call], leaves: tuple[Tensor, ...], training: bool) -> dict[str, Timed]:
    """Add a backward pass to each call, if `training`."""
    if not training:
        return dict(calls)
    upstream = torch.randn_like(calls[AUTOMATIC]())
    return {
        name: lambda call=call: torch.autograd.grad(call(), leaves, upstream, allow_unused=True)  # type: ignore[misc]
        for name, call in calls.items()
    }


def _forced(call: Call, at: Setting, gpu_backend: str) -> dict[str, Call]:
    """Return the contenders that force `call` onto our kernel and onto the "torch" backend."""

    def on(backend: str) -> Tensor:
        with fastmc.use_backend(backend):
            return call()

    return {"kernel": partial(on, "cpu" if at.device == "cpu" else gpu_backend), "torch": partial(on, "torch")}


def published(at: Setting, name: str, training: bool, compile: bool) -> Contest:
    """A workload of `fastmc bench`, beside all its peers."""
    torch.manual_seed(0)
    work = WORKLOADS[name].build(at)
    calls = {AUTOMATIC: work.ours, **work.peers, **(work.compiled() if compile else {})}
    graphed = [x for x in calls if x in (AUTOMATIC, "compile", "eager", "loop", "padded") or x.startswith("sdpa")]
    return Contest(_with_backward(calls, work.leaves, training), graphed, {"error": measure.error(work, training)})


def attention(at: Setting, kind: str, width: int, length: int, training: bool, compile: bool) -> Contest:
    """Self-attention over about 16,000 tokens, or one query over such caches. Half of a padded batch is padding."""
    batch, rows = min(32, max(2, 16384 // length)), 1 if kind == "decode" else length
    leaves = tuple(at.leaf(batch, count, HEADS, width) for count in (rows, length, length))
    operands = [x.transpose(1, 2) for x in leaves]
    keep = at.mask(torch.linspace(length, 1, batch + 2)[:batch].long())
    causal, dropout, allowed = "causal" in kind, 0.1 if kind == "dropout" else 0.0, keep[:, None, None]
    if kind in ("plain", "causal", "dropout"):
        options: dict[str, Any] = {"is_causal": causal, "dropout_p": dropout}
        ours, mask = options, None
    elif kind in ("key bias", "full bias"):
        bias = at.leaf(1, 1, rows if kind == "full bias" else 1, length).detach()
        mask = bias if kind == "full bias" else torch.where(allowed, bias, -torch.inf)
        ours = options = {"attn_mask": mask}
    elif kind == "window":
        mask = torch.ones(length, length, dtype=torch.bool, device=at.device).tril(WINDOW).triu(-WINDOW)
        ours, options = {"window_size": (WINDOW, WINDOW)}, {"attn_mask": mask}
    else:
        mask = allowed.expand(-1, -1, rows, -1).tril() if causal else allowed
        ours, options = {"key_mask": keep, "is_causal": causal}, {"attn_mask": mask}
    call, sdpa = (
        partial(fastmc.masked_attention, *operands, **ours),
        partial(F.scaled_dot_product_attention, *operands, **options),
    )
    calls = {AUTOMATIC: call, **_forced(call, at, "cuda"), "sdpa": sdpa}
    calls |= workloads.sdpa_backends(sdpa) if at.device == "cuda" else {}
    if compile and mask is not None:
        calls["compile"] = partial(torch.compile(peers.attention, dynamic=False), *operands, mask, dropout)
    return Contest(_with_backward(calls, leaves, training), [name for name in calls if name != AUTOMATIC])


def variable_lengths(at: Setting, length: int, training: bool) -> Contest:
    """The real rows of `attention`'s padded batch. SDPA has to pad them first, and to gather its result."""
    batch = min(32, max(2, 16384 // length))
    lengths = torch.linspace(length, 1, batch + 2)[:batch].long()
    keep, offsets = at.mask(lengths), F.pad(lengths.cumsum(0), (1, 0)).to(at.device, torch.int32)
    leaves = query, key, value = tuple(at.leaf(int(lengths.sum()), HEADS, 64) for _ in range(3))
    places = keep.nonzero(as_tuple=True)

    def padded() -> Tensor:
        q, k, v = (x.new_zeros(batch, length, HEADS, 64).index_put_(places, x).transpose(1, 2) for x in leaves)
        return F.scaled_dot_product_attention(q, k, v, keep[:, None, None]).transpose(1, 2)[places]

    args = query, key, value, offsets, offsets, length, length
    call = partial(fastmc.varlen_attn, *args)
    calls: dict[str, Any] = {AUTOMATIC: call, **_forced(call, at, "cuda"), "sdpa padded": padded}
    if at.device == "cuda" and at.dtype != torch.float32:
        calls["varlen flash"] = partial(flash_varlen_attn, *args)
    return Contest(_with_backward(calls, leaves, training), [name for name in calls if name != AUTOMATIC])


def recurrence(at: Setting, build: Callable[..., Workload], size: int, training: bool) -> Contest:
    torch.manual_seed(0)
    work = build(at, size=size)
    calls = {AUTOMATIC: work.ours, **_forced(work.ours, at, "triton")}
    calls |= {
        name: call for name, call in work.peers.items() if name in ("packed", "packed loop", "cuDNN", "eager loop")
    }
    return Contest(_with_backward(calls, work.leaves, training))


def unmasked(at: Setting, batch: int, size: int) -> Workload:
    """An LSTM over 100 steps with no padding."""
    options: dict[str, Any] = {"batch_first": True, "device": at.device, "dtype": at.dtype}
    stock, ours, input = (
        torch.nn.LSTM(size, size, **options),
        fastmc.nn.LSTM(size, size, **options),
        at.leaf(batch, 100, size),
    )
    leaves = input, *stock.parameters(), *ours.parameters()
    return Workload(lambda: ours(input)[0], {"cuDNN": lambda: stock(input)[0]}, leaves, 0, 0)


def layer_norm_lstm(at: Setting, batch: int, size: int) -> Workload:
    """A cell for `scan` over 100 steps, beside the Python loop that it replaces."""
    options: dict[str, Any] = {"device": at.device, "dtype": at.dtype}
    linears = [torch.nn.Linear(size, 4 * size, bias=False, **options) for _ in range(2)]
    norms = [torch.nn.LayerNorm(width, **options) for width in (4 * size, 4 * size, size)]
    input, zeros = at.leaf(batch, 100, size), torch.zeros(batch, size, **options)

    def cell(x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        gates = norms[0](linears[0](x)) + norms[1](linears[1](state[0]))
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        c = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * norms[2](c).tanh(), c

    def loop() -> Tensor:
        state, outputs = (zeros, zeros), []
        for x in input.unbind(1):
            state = cell(x, state)
            outputs.append(state[0])
        return torch.stack(outputs, 1)

    leaves = input, *(x for module in (*linears, *norms) for x in module.parameters())
    return Workload(lambda: fastmc.scan(cell, input, (zeros, zeros))[0], {"eager loop": loop}, leaves, 0, 0)


def transformer(at: Setting, decoder: bool, length: int, training: bool, compile: bool) -> Contest:
    """Two padded layers of width 512, stock and after `patch`. Training is forward and backward, with dropout."""
    batch = min(32, max(2, 16384 // length))
    options: dict[str, Any] = {"batch_first": True, "device": at.device, "dtype": at.dtype}
    x, hidden = at.leaf(batch, length, 512), ~at.mask(torch.linspace(length, 1, batch + 2)[:batch].long())
    stock: torch.nn.Module
    if decoder:
        stock = torch.nn.TransformerDecoder(torch.nn.TransformerDecoderLayer(512, HEADS, **options), 2)
        future = torch.ones(length, length, dtype=torch.bool, device=at.device).triu(1)
        inputs, masks = (x, x), {"tgt_mask": future, "tgt_is_causal": True, "memory_key_padding_mask": hidden}
    else:
        stock = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, HEADS, **options), 2)
        inputs, masks = (x,), {"src_key_padding_mask": hidden}  # type: ignore[assignment]
    patched = copy.deepcopy(stock.train(training))
    fastmc.patch(patched)
    models = {AUTOMATIC: patched, "stock": stock} | ({"compile": torch.compile(stock)} if compile else {})
    calls: dict[str, Call] = {name: partial(model, *inputs, **masks) for name, model in models.items()}
    syncs = not decoder and not training  # torch's encoder then copies from the device, so no graph can capture it
    return Contest(
        _with_backward(calls, (x, *stock.parameters(), *patched.parameters()), training), [] if syncs else list(calls)
    )


# (kind of mask, head width)
ATTENTION = [
    *(
        (kind, 64)
        for kind in ("plain", "causal", "padded", "padded causal", "key bias", "full bias", "dropout", "decode")
    ),
    *((kind, width) for width in (32, 128) for kind in ("plain", "padded")),
    ("window", 64),
]
FLOAT32_ATTENTION = [(kind, 64) for kind in ("plain", "causal", "padded", "padded causal", "key bias", "decode")]
RECURRENCES = {
    "masked BiLSTM, batch 60": partial(workloads.encoder, batch=60, kind="LSTM"),
    "unmasked LSTM, batch 32": partial(unmasked, batch=32),
    "gated GRU, batch 128": partial(workloads.gated_gru, batch=128, mode="dmn", steps=workloads.STORIES),
    "episodic memory, batch 128": partial(workloads.episodic_memory, batch=128),
    "layer-norm LSTM with scan, batch 32": partial(layer_norm_lstm, batch=32),
}


def cases(device: str, quick: bool) -> Iterator[Case]:
    """Yield every case or, with `quick`, a few small cases of each suite without `torch.compile`."""
    for dtype in (torch.float32,) if quick else (torch.bfloat16, torch.float32):
        at, label, half = Setting(device, dtype), str(dtype).removeprefix("torch."), dtype != torch.float32
        for training in (False, True):
            for name in ["context"] if quick else workloads.names_for(device):
                if ("training" if training else "forward") in WORKLOADS[name].passes and (half or "long" not in name):
                    build = partial(published, at, name, training, half)
                    yield Case("ops", f"{name}, {label}", 0, training, build)
            lengths = (16, 32) if quick else (32, 128, 256, 512, 1024, 4096 if half else 2048)
            for kind, width in ATTENTION if half or quick else FLOAT32_ATTENTION:
                for length in lengths:
                    if not (training and kind == "decode"):
                        compile = half and (kind, width) == ("padded causal", 64) and length in (32, 512)
                        build = partial(attention, at, kind, width, length, training, compile)
                        yield Case("attention", f"{kind}, width {width}, {label}", length, training, build)
            for length in lengths:
                build = partial(variable_lengths, at, length, training)
                yield Case("attention", f"variable lengths, width 64, {label}", length, training, build)
            for name, workload in RECURRENCES.items():
                for size in (8,) if quick else (128, 256, 512, 1024):
                    build = partial(recurrence, at, workload, size, training)
                    yield Case("recurrent", f"{name}, {label}", size, training, build)
            for decoder in (False, True):
                for length in (4,) if quick else (32, 128, 512, 2048):
                    build = partial(transformer, at, decoder, length, training, half and not decoder and length == 128)
                    yield Case("steps", f"{'decoder' if decoder else 'encoder'}, {label}", length, training, build)
