"""An ordinary call of each op, at any size."""

from typing import NamedTuple

import torch
from torch import randn

import fastmc
from fastmc.cells import CellWeights
from fastmc.ops.episodic_memory import Linear, episodic_memory
from fastmc.ops.recurrent import recurrent
from tests.ops.checking import holes


class Example(NamedTuple):
    function: object
    args: list
    options: dict


def cell_weights(inputs, size, blocks=3):
    shapes = (blocks * size, inputs), (blocks * size, size), (blocks * size,), (blocks * size,)
    return [(torch.rand(shape) * 2 - 1) * max(inputs, size) ** -0.5 for shape in shapes]


def flow_operands(batch, long, short, width):
    """The context, query and weight of the similarity or bi-attention."""
    return [randn(batch, long, width), randn(batch, short, width), randn(3 * width) * width**-0.5]


def memory_weights(size, variant="dmn", passes=2):
    """The episodic memory's parameters, in the order that `remember` takes them."""
    features = 7 * size + 2 if variant == "dmn" else 4 * size
    gate = [randn(size, features) * features**-0.5, randn(size), randn(1, size) * size**-0.5, randn(1)]
    if variant == "dmn":
        return [*gate, randn(size, size) / size, *cell_weights(size, size), *cell_weights(size, size)]
    update = randn(passes * size, 3 * size) * (3 * size) ** -0.5, randn(passes * size)
    return [*gate, *cell_weights(size, size, 2), *update]


def remember(facts, question, *weights, mask=None, passes=2):
    """Run the episodic memory. Returns the memories, and the logits with the padding's -1e4 replaced by 0."""
    layers = {"gate_hidden": Linear(*weights[:2]), "gate_out": Linear(*weights[2:4])}
    if len(weights) == 10:
        layers |= {"variant": "dmn+", "episode": CellWeights(*weights[4:8]), "update": Linear(*weights[8:])}
    else:
        layers |= {
            "variant": "dmn",
            "bilinear": weights[4],
            "episode": CellWeights(*weights[5:9]),
            "update": CellWeights(*weights[9:]),
        }
    memories, logits = episodic_memory(facts, question, mask, passes=passes, **layers)
    return memories, logits.masked_fill(logits < -9000, 0)


def run_layer(input, *weights, cell="lstm", mask=None, h0=None, c0=None, reset=None):
    """Run one GRU or LSTM layer, which has four weights for each direction."""
    given, bidirectional = tuple(x for x in weights if x is not None), len(weights) == 8
    module = cell.upper(), weights[0].shape[1], weights[1].shape[1], 0, 1, bidirectional, weights[2] is not None
    return recurrent(input, mask, reset, None, h0, c0, 0, given, False, *module, 0.0, True, True)


def attend_in_samples(query, key, value, **options):
    """`varlen_attn` on samples of about five queries. The second has no keys, and the third has twice its share."""
    samples = query.shape[0] // 5 + 3
    cuts = torch.arange(samples + 1, device=query.device)
    cu_seq_q, cu_seq_k = cuts * query.shape[0] // samples, (cuts - (cuts == 2).long()) * key.shape[0] // samples
    return fastmc.varlen_attn(
        query, key, value, cu_seq_q, cu_seq_k.int(), 5, 2 * key.shape[0] // samples + 1, **options
    )


def example(op, batch=3, long=7, short=5, width=12):
    """A call of `op`. `long` is the main sequence's length, and `short` that of bi-attention's query or of the keys.

    `args[0]` has the batch first, or the rows of all its samples, and the width last.
    """
    if op == "trilinear_similarity":
        return Example(fastmc.trilinear_similarity, [*flow_operands(batch, long, short, width), randn(1)], {})
    if op == "bi_attention":
        masks = {"context_mask": holes(batch, long), "query_mask": holes(batch, short)}
        masks["query_mask"][1:] = masks["query_mask"][1:].roll(1, 0)  # another sample has the empty query
        return Example(fastmc.bi_attention, flow_operands(batch, long, short, width), masks)
    if op == "gated_gru":
        args = [randn(batch, long, width + 3), torch.rand(batch, long), *cell_weights(width + 3, width)]
        return Example(fastmc.gated_gru, args, {"mask": holes(batch, long)})
    if op == "recurrent":
        weights = [*cell_weights(width + 3, width, 4), *cell_weights(width + 3, width, 4)]
        return Example(run_layer, [randn(batch, long, width + 3), *weights], {"mask": holes(batch, long)})
    if op == "episodic_memory":
        args = [randn(batch, long, width), randn(batch, width), *memory_weights(width)]
        return Example(remember, args, {"mask": holes(batch, long)})
    if op == "varlen_attn":
        return Example(attend_in_samples, [randn(batch * length, 2, width) for length in (long, short, short)], {})
    assert op == "masked_attention"
    args = [randn(batch, 2, length, width) for length in (long, short, short)]
    return Example(fastmc.masked_attention, args, {"key_mask": holes(batch, short)})


OPS = [
    "trilinear_similarity",
    "bi_attention",
    "gated_gru",
    "recurrent",
    "episodic_memory",
    "masked_attention",
    "varlen_attn",
]
MASKED_OPS = OPS[1:-1]
