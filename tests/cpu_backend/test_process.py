"""Tests how the CPU kernels affect the process around them: its threads, forks, memory and floating-point mode."""

import ctypes
import re
import resource
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastmc
from tests.ops.checking import agrees, assert_same_bits, evaluate
from tests.ops.examples import OPS, cell_weights, example

each_op = pytest.mark.parametrize("op", OPS)
pytestmark = pytest.mark.hardware
THREADED_SIZES = 12, 40, 20, 48  # sizes for `example` that give enough work for several threads


@pytest.fixture
def threads():
    """Yield a function that sets torch's thread count, and restore the count afterwards."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@each_op
@pytest.mark.parametrize("count", [1, 2, 7])
def test_any_number_of_threads(target, op, threads, count):
    threads(count)
    function, args, options = example(op, *THREADED_SIZES)
    agrees(target, function, *args, **options)


@pytest.mark.op("masked_attention")
def test_threads_share_one_long_head(target, threads):
    threads(3)
    query, key, value = torch.randn(1, 2, 300, 24), torch.randn(1, 1, 310, 24), torch.randn(1, 1, 310, 20)
    options = {"query_mask": torch.tensor([290]), "key_mask": torch.rand(1, 310) < 0.9, "need_weights": True}
    agrees(target, fastmc.masked_attention, query, key, value, torch.randn(300, 310), 0.1, True, **options)


@each_op
def test_thread_count_may_change_before_backward(target, op, threads):
    function, args, options = example(op, *THREADED_SIZES)
    threads(3)
    loss = sum(y.sin().sum() for y in tree_leaves(function(*[x.requires_grad_() for x in args], **options)))
    expected = torch.autograd.grad(loss, args, retain_graph=True)
    threads(1)
    for got, want in zip(torch.autograd.grad(loss, args), expected, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * float(want.abs().max()))


@each_op
@pytest.mark.once
def test_same_bits_on_each_of_100_runs_from_several_threads(target, op, threads):
    threads(2)
    function, args, options = example(op, *THREADED_SIZES)

    def run(_):
        with fastmc.use_backend(target.backend):
            return evaluate(function, args, options)

    with ThreadPoolExecutor(4) as pool:
        first, *rest = pool.map(run, range(100))
    for result in rest:
        assert_same_bits(result, first)


def run_script(source):
    root = Path(__file__).resolve().parents[2]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], cwd=root, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


def test_forked_children_run_the_kernels():
    run_script("""
        import os, signal, torch, fastmc
        torch.set_num_threads(2)
        x = torch.randn(8, 4, 100, 32)
        with fastmc.use_backend("cpu"):
            expected = fastmc.masked_attention(x, x, x)  # starts the pool

            def collate(_):
                return fastmc.masked_attention(x, x, x)

            torch.multiprocessing.set_start_method("fork")
            loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=collate)
            assert [torch.equal(y, expected) for y in loader] == [True, True]
            if os.fork() == 0:  # unlike a loader's worker, this child still asks for two threads
                signal.alarm(30)
                os._exit(collate(0).numpy().tobytes() != expected.numpy().tobytes())
            assert os.wait()[1] == 0
    """)


def test_a_weight_may_be_replaced_while_another_thread_runs_its_layer():
    run_script("""
        import threading, time, torch, fastmc
        model, x = fastmc.nn.GRU(512, 1024).requires_grad_(False), torch.randn(30, 1, 512)
        expected, results = model(x)[0], []
        server = threading.Thread(target=lambda: results.extend(model(x)[0] for _ in range(30)))
        server.start()
        while server.is_alive():
            for weight in model.parameters():
                weight.data = weight.data.clone()  # frees the memory that the kernel is reading
            other = torch.full((3072, 1024), 9.0)
            time.sleep(0.005)
        assert len(results) == 30 and all(y.equal(expected) for y in results)
    """)


def test_idle_threads_hold_no_scratch_memory():
    run_script("""
        import ctypes, os, sys, threading, torch, fastmc
        if hasattr(ctypes.CDLL(None), "__asan_init"):
            sys.exit()  # the sanitizer holds freed memory back
        torch.set_num_threads(1)
        model, x = fastmc.nn.LSTM(512, 512).requires_grad_(False), torch.randn(8, 16, 512)
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        model(x)
        before, turn = resident(), threading.Semaphore(0)
        for _ in range(40):
            serve = lambda: (model(x), turn.release(), threading.Event().wait())
            threading.Thread(target=serve, daemon=True).start()
            turn.acquire()
        assert resident() - before < 40e6, resident() - before  # the packed weights alone take 8 MB
    """)


@pytest.mark.once
@pytest.mark.op("masked_attention")
def test_size_that_cannot_be_allocated_raises_and_leaves_the_process_usable(target):
    query, huge = torch.randn(2, 2, 9, 8), torch.randn(1, 1, 1, 8).expand(2, 2, 2**44, 8)
    with pytest.raises(MemoryError):  # the kernel's own scratch, on a worker thread
        fastmc.masked_attention(query, huge, huge)
    with pytest.raises(RuntimeError, match="allocate"):  # the output
        fastmc.masked_attention(huge, query, query)
    agrees(target, fastmc.masked_attention, query, query.cos(), query.sin())


@each_op
@pytest.mark.once
def test_memory_is_flat_over_10000_calls(target, op):
    function, args, options = example(op, long=3, short=2)
    args[0].requires_grad_()

    def resident_after(calls):
        for _ in range(calls):
            result = tree_leaves(function(*args, **options))[0]
            torch.autograd.grad(result, args[0], result.detach())
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    if hasattr(ctypes.CDLL(None), "__asan_init"):
        pytest.skip("the sanitizer holds freed memory back")
    before = resident_after(500)
    assert resident_after(10_000) - before < 500_000  # 50 bytes a call


@pytest.mark.op("gated_gru")
@pytest.mark.parametrize("count", [1, 2])
def test_vanishing_gradients_never_turn_denormal_and_the_mode_is_restored(target, threads, count):
    threads(count)
    input = torch.randn(8, 1000, 16, requires_grad=True)
    fastmc.gated_gru(input, torch.ones(8, 1000), *cell_weights(16, 16)).sum().backward()
    size, smallest_normal = input.grad.abs(), torch.finfo(torch.float32).tiny
    assert size[size > 0].min() < 100 * smallest_normal, "the gradient did not vanish far enough to tell"
    assert not ((size > 0) & (size < smallest_normal)).any()
    assert (torch.full((1 << 18,), smallest_normal) / 4 > 0).all()  # on each of torch's threads


@pytest.mark.once
@pytest.mark.op("trilinear_similarity")
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages")
def test_very_large_output_asks_for_huge_pages(target):
    function, args, _ = example("trilinear_similarity", 1, 3000, 3000, 1)
    scores = function(*args)
    middle = scores[0, 1500].data_ptr()
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    [flags] = [flags for begin, end, flags in mappings if int(begin, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()


@pytest.mark.op("trilinear_similarity")
def test_callers_flush_mode_survives(target):
    function, args, _ = example("trilinear_similarity")
    assert torch.set_flush_denormal(True)
    try:
        function(*args)
        assert torch.tensor(torch.finfo(torch.float32).tiny) / 4 == 0
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.once
@pytest.mark.op("gated_gru")
@pytest.mark.parametrize(
    "alter", [torch.zeros_like, lambda x: x[:20], torch.Tensor.half], ids=["zeroed", "cut", "half"]
)
def test_records_altered_by_a_hook_are_refused(target, alter):
    function, (input, *rest), options = example("gated_gru")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: alter(x) if x.numel() > 1000 else x):
        last = function(input.requires_grad_(), *rest, **options)
    with pytest.raises(ValueError, match="has been altered"):
        last.sum().backward()
