"""Writes the source of a traced cell's kernels: the time loop, around the statements of one step.

A program takes one sample through all its steps, as in `kernels/scan_resident.py`, and loads each step's inputs a
step ahead. Forward saves a record for each kept step: the state before it, the results of its products, and whether the
state was reset. Backward computes the rest of the step again from those.
"""

import functools
from typing import NamedTuple

from fastmc.backends.triton.generated.splitting import split
from fastmc.backends.triton.generated.statements import Step, columns
from fastmc.backends.triton.generated.tiling import Tiling, padded
from fastmc.cells.traced.graph import Slice

_TEMPLATE = """\
import triton
import triton.language as tl

from fastmc._kernels import row_maths as maths
from fastmc._kernels.row_products import held_product, read_block, streamed_product
from fastmc._kernels.scan_steps import at_step, clear_padding, is_kept_step, load_gating, nth_step, one_sample
from fastmc._kernels.scan_traced import read, read_vector, restart_of, write
from fastmc._kernels.sequences import column_tile, with_valid


@triton.jit(do_not_specialize=["reverse", "length"])
def {name}(scan, io, reverse, length, META: tl.constexpr):
    sample = one_sample(scan.mask, length, reverse != 0)
    ends = at_step(sample, 0)
    {before}
    first = nth_step(sample, {first})
    gating = load_gating(scan, first, length)
    {first_fetches}
    for count in tl.range(0, sample.end, num_stages=1):
        rows, ahead = nth_step(sample, {this}), nth_step(sample, {next})
        next_gating = load_gating(scan, ahead, length)
        {next_fetches}
        kept = is_kept_step(gating, rows)
        kept_rows = with_valid(rows, kept)
        {body}
        gating = next_gating
        {handover}
    {after}
"""
_FORWARD_ORDER = {"first": "0", "this": "count", "next": "count + 1"}
_BACKWARD_ORDER = {"first": "sample.end - 1", "this": "sample.end - 1 - count", "next": "sample.end - 2 - count"}


class Source(NamedTuple):
    name: str
    text: str
    scratch_width: int


class Target(NamedTuple):
    """A tensor that backward writes, for the gradient of the loop's operand `operand`."""

    kind: str  # "input" or "vector"; or for a weight, a product's "left" operand and then its "result_grad"
    operand: int
    value: Slice


class Loop:
    """All that follows from a cell's graph. This raises `Unfusable` if the kernels cannot run it."""

    def __init__(self, program: str, operand_count: int) -> None:
        self._split = split(program, operand_count)
        self._tiling, graph = Tiling(self._split), self._split.graph
        self.projections, self.output_width = self._split.projections, graph.output_width
        self.weights = sorted({node.detail for node in graph.nodes if node.operation == "product"})
        self.inputs = {node.detail for node in graph.nodes if node.operation == "input"}
        self.vectors = {node.detail for node in graph.nodes if node.operation == "vector"}
        # Without products, a thread takes one column of a tile. With them, more threads can hold more weights.
        self.warps = min(max(padded(self._tiling.widest) // (16 if self.weights else 32), 1), 8)
        self._saved, self._flag = dict[int, int](), 0  # the columns of a record
        for index, node in enumerate(graph.nodes):
            if node.operation in ("state", "product"):
                self._saved[index], self._flag = self._flag, self._flag + node.width
        self.record_width = self._flag + 1
        self.forward = self._forward()
        self._backward_sources: dict[tuple[Target, ...], Source] = {}
        self.backward(self.targets([True] * (operand_count + len(self.projections))))

    def targets(self, wanted: list[bool]) -> tuple[Target, ...]:
        """What backward must write for the gradients of the loop's `wanted` operands."""
        grads = self._split.grads
        targets = [Target("vector" if index in self.vectors else "input", index, x) for index, x in grads.rows]
        for index, left, result_grad in grads.weights:
            targets += [Target("left", index, left), Target("result_grad", index, result_grad)]
        return tuple(x for x in targets if wanted[x.operand])

    def _forward(self) -> Source:
        graph, state = self._split.graph, self._split.state
        step = Step(self._split, self._tiling, self.warps, saved={})
        step.compute([graph.next_state, state])
        before, after = self._carry(step, state)
        before += [f"clear_padding(io.outputs, sample, {graph.output_width}, META)", "pending = tl.zeros((), tl.int1)"]
        body = ["restart, pending = restart_of(gating, kept, pending, sample)"]
        body += [f"{name} = tl.where(restart, 0.0, carried_{start})" for start, _, name in step.tiles(state)]
        body += step.body
        for index, column in self._saved.items():
            body += _writes(step, Slice(index, 0, graph.nodes[index].width), "scan.activations, kept_rows", column)
        body.append(f"write(scan.activations, kept_rows, {columns(self._flag, 1)}, tl.where(restart, 1.0, 0.0))")
        output = graph.next_state._replace(width=graph.output_width)
        body += _writes(step, output, "io.outputs, rows", form="tl.where(kept, {}, 0.0)")
        body += self._updates(step, state, graph.next_state, "{}")
        return _source("traced_forward", _FORWARD_ORDER, step, before, body, after)

    def backward(self, targets: tuple[Target, ...]) -> Source:
        if targets not in self._backward_sources:
            self._backward_sources[targets] = self._backward(targets)
        return self._backward_sources[targets]

    def _backward(self, targets: tuple[Target, ...]) -> Source:
        state_grad, previous_grad = self._split.state_grad, self._split.grads.state
        step = Step(self._split, self._tiling, self.warps, self._saved)
        step.compute([state_grad, previous_grad, *(x.value for x in targets)])
        step.fetches.append(("restart", f"read(scan.activations, {{rows}}, {columns(self._flag, 1)})"))
        before, after = self._carry(step, state_grad)
        body = [*(f"{name} = carried_{start}" for start, _, name in step.tiles(state_grad)), *step.body]
        for position, (kind, _, value) in enumerate(targets):
            target = f"io.targets[{position}]"
            if kind == "vector":
                for start, width, name in step.tiles(value):
                    total = f"total{position}_{start}"
                    before.append(f"{total} = tl.zeros((1, {padded(width)}), tl.float32)")
                    body.append(f"{total} += tl.where(kept, {name}, 0.0)")
                    after.append(f"write({target}, ends, {columns(start, width)}, {total})")
            elif kind == "input":
                before.append(f"clear_padding({target}, sample, {value.width}, META)")
                body += _writes(step, value, f"{target}, rows", form="tl.where(kept, {}, 0.0)")
            else:
                body += _writes(step, value, f"{target}, kept_rows")
        body += self._updates(step, state_grad, previous_grad, "tl.where(restart != 0, 0.0, {})")
        return _source("traced_backward", _BACKWARD_ORDER, step, before, body, after)

    def _carry(self, step: Step, carried: Slice) -> tuple[list[str], list[str]]:
        """The statements that load what passes from step to step before the loop, and store it afterwards."""
        tiles = [(f"carried_{start}", columns(start, width)) for start, width, _ in step.tiles(carried)]
        loads = [f"{name} = read(io.first, ends, {place}).to(tl.float32)" for name, place in tiles]
        return loads, [f"write(io.last, ends, {place}, {name})" for name, place in tiles]

    def _updates(self, step: Step, carried: Slice, new: Slice, form: str) -> list[str]:
        """A padded step is computed like any other, and then discarded."""
        values = [
            (start, step.name(Slice(new.node, new.start + start, width))) for start, width, _ in step.tiles(carried)
        ]
        return [f"carried_{start} = tl.where(kept, {form.format(x)}, carried_{start})" for start, x in values]


loop_for = functools.lru_cache(maxsize=256)(Loop)


def _writes(step: Step, x: Slice, where: str, first: int = 0, form: str = "{}") -> list[str]:
    return [f"write({where}, {columns(first + start, width)}, {form.format(y)})" for start, width, y in step.tiles(x)]


def _source(
    name: str, order: dict[str, str], step: Step, before: list[str], body: list[str], after: list[str]
) -> Source:
    outside, inside = "\n    ".join, "\n        ".join
    barrier = ["tl.debug_barrier()  # The next step overwrites the scratch row."] if step.scratch_width else []
    text = _TEMPLATE.format(
        name=name,
        before=outside([*step.before, *before]),
        first_fetches=outside(f"{x} = {load.format(rows='first')}" for x, load in step.fetches),
        next_fetches=inside(f"next_{x} = {load.format(rows='ahead')}" for x, load in step.fetches),
        body=inside([*body, *barrier]),
        handover=inside(f"{x} = next_{x}" for x, _ in step.fetches),
        after=outside(after),
        **order,
    )
    return Source(name, text, step.scratch_width)
