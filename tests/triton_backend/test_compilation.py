"""What the compiler makes of each kernel, through the real launch path.

FASTMC_ALL_KERNELS=1 takes every call on every architecture in every precision, and not a sample of the unusual ones.
"""

import math
import os
import re
from collections import Counter

import pytest
import torch

from fastmc.backends.triton.scan_tiles import loop_tiles
from tests.triton_backend.calls import (
    COATTENTION,
    DMN_PLUS,
    DTYPES,
    FLOAT32_WEIGHTS,
    GRU,
    LARGE_BATCH,
    MAX,
    ODD_INPUT,
    RESET,
    Call,
    other_calls,
    usual_calls,
)

ARCHITECTURES = (80, 86, 90)
WITHOUT_PRODUCTS = {"make_keys", "keys_backward", "merge_pools", "max_pool_backward", "sum_parts"}


def cases():
    if os.environ.get("FASTMC_ALL_KERNELS"):
        calls = [call for precision in DTYPES for call in (*usual_calls(precision), *other_calls(precision))]
        return [(call, arch) for call in calls for arch in ARCHITECTURES]
    usual = [(call, arch) for call in (*usual_calls("bfloat16"), *usual_calls("float32")) for arch in ARCHITECTURES]
    return [
        *usual,
        (Call("trilinear_similarity", 200, "float32", short=100), 90),
        (Call("bi_attention", 200, "bfloat16", COATTENTION, short=50), 80),
        (Call("bi_attention", 200, "bfloat16", COATTENTION, short=100), 86),
        (Call("bi_attention", 200, "float32", COATTENTION, short=100), 90),
        (Call("bi_attention", 128, "tf32", MAX), 90),
        (Call("gated_gru", 36, "tf32"), 86),
        (Call("gated_gru", 80, "float16", (("mode", "agru"), ("return_states", True))), 80),
        (Call("gated_gru", 80, "bfloat16", **LARGE_BATCH), 90),
        (Call("recurrent", 100, "bfloat16", (*GRU, *FLOAT32_WEIGHTS)), 90),
        (Call("recurrent", 100, "bfloat16", ODD_INPUT), 90),
        (Call("recurrent", 100, "bfloat16", RESET), 90),
        (Call("recurrent", 256, "bfloat16"), 86),
        (Call("episodic_memory", 80, "bfloat16", (*DMN_PLUS, *FLOAT32_WEIGHTS)), 90),
        (Call("episodic_memory", 256, "bfloat16"), 80),
    ]


def tile_loads(launch):
    """For each load of a tile that is large enough for vector loads, yield the contiguous bytes that a thread reads."""
    ir = launch.compiled.asm["ttgir"]
    layouts = dict(re.findall(r"^(#blocked\d*) = .*?sizePerThread = \[([\d, ]+)\]", ir, re.MULTILINE))
    pattern = r"(?:tt\.load|async_copy_global_to_local) .*?: tensor<([\dx]+)x!tt\.ptr<b?f(\d+)>, (#\w+)>"
    for shape, bits, layout in re.findall(pattern, ir):
        sizes = [int(size) for size in shape.split("x") if size != "1"]
        if len(sizes) > 1 and math.prod(sizes) >= 2 * 32 * launch.compiled.metadata.num_warps:
            yield max(map(int, layouts.get(layout, "1").split(","))) * int(bits) // 8


def check_vector_loads(launch, call):
    if call.width % 4 or ODD_INPUT[0] in call.options or launch.name == "sum_parts":  # that kernel takes any strides
        return
    assert re.search(r"ld\.global\S*\.v[24]\.|cp\.async\.c[ag]\S* .*, 0x(8|10)\b", launch.ptx), launch.name
    # Rows of [B,T,J] have no alignment, so that tensor alone is read by element.
    reads_pairs = launch.name == "similarity_backward" or ("need_weights", True) in call.options
    narrow = [size for size in tile_loads(launch) if size < 4 or (size == 4 and call.precision in ("float32", "tf32"))]
    assert len(narrow) <= reads_pairs, f"{launch.name} loads tiles by element"


def uses_tensor_cores(launch, call):
    if launch.name in WITHOUT_PRODUCTS or call.precision == "float32":
        return False
    if launch.name.startswith("scan_"):
        return launch.meta.loop.rows > 1 or launch.meta.projection is not None
    # The layers on the episodic memory's per-story vectors have so few rows that they stay in float32.
    takes_float32 = "f16>" not in launch.compiled.asm["ttir"]
    return call.precision == "tf32" or not (launch.name == "weight_gradient" and takes_float32)


@pytest.mark.parametrize(("call", "arch"), cases(), ids=str)
def test_kernels_fit_the_card_and_use_it_well(fake_gpu, call, arch):
    # The fake driver reports the GPU's shared memory, so Triton itself refuses a kernel that needs more.
    with fake_gpu(arch, tf32=call.precision == "tf32") as launches:
        call.train()
    assert len(launches) >= 2
    assert {launch.name: launch.resources.stack for launch in launches if launch.resources.stack} == {}
    for launch in launches:
        check_vector_loads(launch, call)
        # Reusing a kernel for the next length is only right if it assumes nothing about this one.
        assert not re.search(r"%(\w+_len|length|batch|spans?): i32 {tt.divisibility", launch.compiled.asm["ttir"])
        assert not re.search(r"\b(atom|red)\.", launch.ptx), launch.name
        products = set(re.findall(r"\bw?g?mma\.\S*?\.(bf16|f16|tf32)\b", launch.ptx))
        if not uses_tensor_cores(launch, call):
            assert not products, launch.name
        else:
            assert products == {{"bfloat16": "bf16", "float16": "f16", "tf32": "tf32"}[call.precision]}, launch.name


@pytest.mark.parametrize(
    "call",
    [
        Call("trilinear_similarity", 128, "bfloat16"),
        Call("bi_attention", 128, "bfloat16", MAX),
        Call("bi_attention", 128, "bfloat16", COATTENTION),
        Call("gated_gru", 36, "bfloat16"),
        Call("gated_gru", 512, "bfloat16"),
        Call("recurrent", 36, "float32"),
        Call("episodic_memory", 36, "bfloat16"),
        Call("episodic_memory", 36, "bfloat16", DMN_PLUS),
    ],
    ids=str,
)
def test_lengths_to_300_compile_each_kernel_at_most_four_times(fake_gpu, call):
    sizes = [(1 + length % 3, length, length * 7 % 300 + 1) for length in range(1, 301)]
    with fake_gpu(90) as launches:
        for batch, long, short in [(1, 1, 1), (16, 16, 16), *sizes]:
            call._replace(long=long, short=short, batch=batch).train()
    with fake_gpu(90) as one_call:
        call.train()
    compilations = Counter(name for name, _ in {(launch.name, launch.compiled.hash) for launch in launches})
    assert len(launches) >= 600
    if call.op in ("trilinear_similarity", "bi_attention"):
        assert max(compilations.values()) <= 4, compilations
    else:
        assert {launch.compiled.hash for launch in launches} == {launch.compiled.hash for launch in one_call}


@pytest.mark.parametrize(
    ("op", "size", "count"), [("gated_gru", 80, 6), ("recurrent", 100, 7), ("episodic_memory", 80, 11)]
)
def test_launches_do_not_grow_with_the_number_of_steps(fake_gpu, op, size, count):
    for length in (2, 200):
        with fake_gpu(90) as launches:
            Call(op, size, "bfloat16", long=length).train()
        assert len(launches) == count


@pytest.mark.parametrize("op", ["gated_gru", "episodic_memory"])
def test_a_batch_of_128_has_a_program_for_each_sample(fake_gpu, op):
    with fake_gpu(90) as launches:
        Call(op, 80, "bfloat16", long=2, batch=128).train()
    assert [launch.programs for launch in launches if launch.name.endswith(("forward", "backward"))] == [128, 128]


@pytest.mark.parametrize("shared_memory", [99, 163, 227])
@pytest.mark.parametrize("arithmetic", ["half", "tf32", "ieee"])
def test_the_papers_weights_stay_on_the_chip(shared_memory, arithmetic):
    for cell in ("gru", "lstm", "agru", "augru"):
        tiles = [loop_tiles(cell, size, arithmetic, shared_memory * 1024, 1, False) for size in (36, 80, 100, 129)]
        stay = [x.held > 0 for x in tiles]
        assert stay == [True, True, True, False], cell


def test_inference_kernels_compile(fake_gpu):
    calls = [Call("bi_attention", 128, "bfloat16", mode) for mode in (MAX, COATTENTION)]
    calls += [Call("gated_gru", 36, "float32"), Call("recurrent", 100, "bfloat16")]
    calls += [Call("episodic_memory", 80, "bfloat16")]
    with fake_gpu(90) as launches, torch.no_grad():
        for call in calls:
            call.forward()
    assert [launch.resources.stack for launch in launches] == [0] * 13
