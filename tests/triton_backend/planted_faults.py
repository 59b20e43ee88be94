"""The hardened interpreter must catch what a GPU would get wrong. `test_interpreted.py` runs this file."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from tests.targets import triton_memory


@triton.jit
def copy(source, target, count, FAULT: tl.constexpr):
    lanes = tl.arange(0, 16)
    inside = lanes < count
    values = tl.load(source + lanes, lanes < count + (FAULT == "load"), other=0.0)
    if FAULT == "no other":
        values += tl.sum(tl.load(source + lanes, inside), 0)
    if FAULT == "overflow":
        values += count * 2**30
    if FAULT == "atomic":
        tl.atomic_add(target + lanes, values, inside)
    tl.store(target + lanes, values, lanes < count + (FAULT == "store"))
    if FAULT == "barrier":
        tl.debug_barrier()
    if FAULT == "barrier" or FAULT == "no barrier":
        tl.load(target + lanes, inside, other=0.0)


@triton.jit
def neighbours(data, READER: tl.constexpr):
    if tl.program_id(0) == READER:
        tl.load(data)
    else:
        tl.store(data, 1.0)


@triton.jit
def square(source, target):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(source + places)
    tl.store(target + places, tl.dot(tile * tile, tile))


@pytest.mark.parametrize("fault", ["none", "barrier"])
def test_sound_kernel_passes_and_its_bytes_are_counted(fault):
    source, target = torch.randn(10), torch.zeros(10)
    copy[(1,)](source, target, 10, fault)
    assert torch.equal(source, target)
    assert triton_memory.traffic[-1].total() == (120 if fault == "barrier" else 80)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("load", "loaded out of bounds"),
        ("store", "stored out of bounds"),
        ("overflow", "overflow"),
        ("atomic", "atomic"),
        ("no barrier", "no barrier"),
    ],
)
def test_fault_is_caught(fault, message):
    with pytest.raises(InterpreterError, match=message):
        copy[(1,)](torch.randn(10), torch.zeros(10), 10, fault)


def test_gaps_in_a_view_are_out_of_bounds():
    with pytest.raises(InterpreterError, match="between the elements"):
        copy[(1,)](torch.randn(20)[::2], torch.zeros(10), 10, "none")


def test_masked_lanes_without_a_value_are_nan():
    target = torch.zeros(10)
    copy[(1,)](torch.randn(10), target, 10, "no other")
    assert target.isnan().all()


@pytest.mark.parametrize("reader", [0, 1, None])
def test_race_between_programs_is_caught(reader):
    with pytest.raises(InterpreterError, match="another program"):
        neighbours[(2,)](torch.zeros(1), -1 if reader is None else reader)


def test_second_grid_axis_is_limited():
    with pytest.raises(triton_memory.KernelFault, match="grid"):
        neighbours[(1, 65536)](torch.zeros(1), 0)


def test_bfloat16_rounds_as_torch_does():
    source = torch.randint(-40, 40, (16, 16)).bfloat16()
    target = torch.empty_like(source)
    square[(1,)](source, target)
    assert torch.equal(target, ((source * source).float() @ source.float()).bfloat16())
