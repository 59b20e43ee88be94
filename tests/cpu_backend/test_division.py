"""Tests each way of dividing an op among threads. csrc/cpu/runtime/division.h has the policy for the recurrent ops."""

import textwrap

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastmc
from fastmc.backends import cpu
from tests.cpu_backend.test_process import run_script, threads  # noqa: F401
from tests.ops.checking import agrees, assert_same_bits, evaluate, holes
from tests.ops.examples import example, memory_weights, remember, run_layer
from tests.ops.test_recurrent import layer

pytestmark = pytest.mark.hardware
# Each case is (batch, steps, input width, hidden size), the number of directions, and the division that two threads
# should get. A "team" shares each step's product by hidden units.
CASES = {
    "one wide stream": ((1, 9, 300, 264), 1, "team"),
    "one stream of odd sizes": ((1, 70, 37, 203), 1, "team"),
    "one step on a batch": ((19, 1, 260, 250), 1, "team"),
    "wide weights on a batch": ((9, 30, 40, 300), 2, "team"),
    "one narrow stream in both directions": ((1, 150, 40, 52), 2, "directions"),
    "a few in both directions": ((5, 90, 33, 40), 2, "directions"),
    "a batch": ((40, 20, 24, 40), 2, "samples"),
}
each_case = pytest.mark.parametrize("case", CASES)


def call_for(case, cell="lstm"):
    sizes, directions, _ = CASES[case]
    args, state = layer(cell, directions, *sizes)
    return run_layer, args, {"cell": cell, "mask": holes(*sizes[:2]) if sizes[1] > 1 else None, **state}


@each_case
def test_each_case_reaches_its_division(threads, case):  # noqa: F811
    threads(2)
    (batch, steps, width, size), directions, expected = CASES[case]
    parts, by_direction, team = cpu.module().divide_recurrence(
        batch, directions, batch * steps, steps, 4 * size, width, size
    )
    assert {"team": team == 2, "directions": by_direction, "samples": parts == 2}[expected]


@pytest.mark.op("recurrent")
@each_case
@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize(("count", "dtype"), [(2, torch.float32), (5, torch.float32), (2, torch.bfloat16)], ids=str)
def test_error_bound(target, threads, case, cell, count, dtype):  # noqa: F811
    threads(count)
    function, args, options = call_for(case, cell)
    agrees(target, function, *args, **options, dtype=dtype)


@pytest.mark.op("recurrent")
@pytest.mark.once
@each_case
def test_bits_repeat_and_outputs_do_not_depend_on_the_threads(target, threads, case):  # noqa: F811
    call = call_for(case)
    threads(1)
    alone = evaluate(*call)[0]
    threads(3)
    first = evaluate(*call)
    assert_same_bits(first[0], alone)
    for _ in range(10):
        assert_same_bits(evaluate(*call), first)


@pytest.mark.op("gated_gru")
def test_gated_gru_on_a_team(target, threads):  # noqa: F811
    threads(3)
    function, args, options = example("gated_gru", 1, 12, 0, 300)
    agrees(target, function, *args, **options, return_states=True)


@pytest.mark.op("episodic_memory")
@pytest.mark.parametrize("variant", ["dmn", "dmn+"])
def test_episodic_memory_on_a_team(target, threads, variant):  # noqa: F811
    threads(3)
    agrees(target, remember, torch.randn(1, 12, 280), torch.randn(1, 280), *memory_weights(280, variant))


def run_on_a_team(script):
    """Run `script` in a new process, after an LSTM that is large enough for a team has run there once."""
    start = """
        import os, signal, torch, fastmc
        signal.alarm(100)
        lstm, x = fastmc.nn.LSTM(256, 256), torch.randn(50, 1, 256)

        def run():
            with torch.no_grad():
                return lstm(x)[0].numpy().tobytes()

        torch.set_num_threads(2)
        expected = run()
    """
    run_script(textwrap.dedent(start) + textwrap.dedent(script))


def test_a_team_finishes_with_far_more_threads_than_cores():
    run_on_a_team("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        torch.set_num_threads(16)
        assert run() == expected
        lstm(x)[0].sum().backward()
    """)


def test_a_team_finishes_in_a_forked_child():
    run_on_a_team("""
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(run() != expected)
        assert os.wait()[1] == 0
    """)


def test_a_team_finishes_when_torch_gives_it_fewer_threads_than_it_asked_for(monkeypatch):
    """Torch does that inside a nested parallel region, where a barrier would deadlock."""
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    run_on_a_team("""
        torch.set_num_threads(4)
        assert run() == expected
        lstm(x)[0].sum().backward()
    """)


@pytest.mark.parametrize("kind", ["LSTM", "GatedGRU"])
def test_packed_input_takes_memory_for_its_rows_alone(kind):
    sizes = torch.tensor([300] * 2 + [1] * 298)  # padded, it would be a hundred times as large
    rows = torch.randn(int(sizes.sum()), 16, requires_grad=True)
    packed = torch.nn.utils.rnn.PackedSequence(rows, sizes)
    module = getattr(fastmc.nn, kind)(16, 16)
    gate = {"gate": packed._replace(data=rows[:, 0]), "return_states": True} if kind == "GatedGRU" else {}
    with torch.profiler.profile(profile_memory=True) as profile:
        tree_leaves(module(packed, **gate))[0].sum().backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < 12 * rows.nbytes


@pytest.mark.op("bi_attention")
@pytest.mark.once
@pytest.mark.parametrize("mode", ["max", "coattention"])
def test_threads_share_the_chunks_of_one_large_sample(target, threads, mode):  # noqa: F811
    function, (context, query, weight), _ = example("bi_attention", 1, 1000, 600, 6)
    args = context + 20, query, weight, torch.tensor([900])
    threads(1)
    alone = function(*args, mode=mode)
    threads(3)
    assert_same_bits(function(*args, mode=mode), alone)
    agrees(target, function, *args, mode=mode)
