"""The trial on first use: each verdict is reached, stored and reused, and a trial leaves no trace."""

import os
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import fastmc
from fastmc import backends
from fastmc.cli import main
from fastmc.runtime import choosing
from fastmc.runtime.first_use import steps, verdicts
from fastmc.runtime.first_use.store import Store
from tests.card import device
from tests.card.inside.conftest import our_warnings
from tests.emulator import device as emulated
from tests.ops.checking import assert_same_bits, evaluate

BACKENDS = {"trilinear_similarity": "triton", "masked_attention": "cuda"}
each_backend = pytest.mark.parametrize("op", BACKENDS)
pytestmark = pytest.mark.usefixtures("clock")


def example(op, length=9, **options):
    if op == "trilinear_similarity":
        return fastmc.trilinear_similarity, [torch.randn(2, length, 16), torch.randn(2, 5, 16), torch.randn(48)], {}
    return (
        fastmc.masked_attention,
        list(torch.randn(3, 2, 1, length, 16)),
        {"key_mask": torch.tensor([5, 2]), **options},
    )


def on_card(*values):
    return tree_map(lambda x: x.cuda() if torch.is_tensor(x) else x, values)


def serves(op, wrap=lambda function: function, **how):
    """Check a training call against the CPU, and return whether our kernels served it, once its trial is over."""
    function, args, options = example(op, **how)
    expected, function = evaluate(function, args, options), wrap(function)
    for _ in range(2):
        with device.watching() as log:
            got = evaluate(function, *on_card(args, options))
        assert_close(got, expected, rtol=1e-4, atol=1e-4, check_device=False)
        assert not log.faults
    return bool(log.triton or log.cuda)


def store(op):
    return Store(BACKENDS[op], torch.device("cuda", 0))


def stored(op):
    return sorted(outcome.result for _, outcome in store(op).entries())


def serves_in_a_new_process(op):
    """Like `serves`, but with nothing remembered. It fails if anything is compared or timed again."""
    choosing.forget_choices()
    with mock.patch.object(steps, "is_right") as is_right, mock.patch.object(steps, "is_faster") as is_faster:
        is_ours = serves(op)
    assert not is_right.called
    assert not is_faster.called
    return is_ours


@each_backend
@pytest.mark.parametrize(("cost", "result"), [(0.5, "faster"), (1000, "slower")])
def test_right_kernels_serve_where_they_are_faster(clock, capsys, op, cost, result):
    clock.our_cost = cost
    with our_warnings() as messages:
        assert serves(op) == (result == "faster")
        assert stored(op) == sorted(["right", result])
        clock.our_cost = 500 / cost  # A new timing would go the other way.
        assert serves_in_a_new_process(op) == (result == "faster")
    assert not messages
    main(["info"])
    assert f"{result}    {op} [" in capsys.readouterr().out


@each_backend
@pytest.mark.parametrize("fault", ["slightly off", "unwritten"])
def test_kernels_that_are_wrong_only_in_backward_never_train(monkeypatch, op, fault):
    launcher = backends.launcher(BACKENDS[op], op)
    backward = launcher.backward
    faulty = (lambda *args: (backward(*args), args[-1][1].mul_(1.001))) if fault == "slightly off" else lambda *_: None
    monkeypatch.setattr(launcher, "backward", faulty)
    with our_warnings() as messages:
        assert not serves(op)
        assert not serves(op, length=14)
    [message] = messages
    assert "gave wrong results in backward" in message
    assert stored(op) == ["wrong"]
    with pytest.warns(RuntimeWarning, match="wrong results in backward"):
        assert not serves_in_a_new_process(op)


@pytest.fixture
def broken_launches(monkeypatch):
    """A function that makes every launch of our kernels fail from then on."""
    emulator, error = emulated.load(), device.variable("launch_error")
    reset = emulator.reset

    def break_them():
        backends.cuda.why_unusable(torch.device("cuda", 0))  # The card passes the backend's own probe.
        monkeypatch.setattr(emulator, "reset", lambda **settings: reset(**settings, error=200))
        emulator.settings.error = error.value = 200

    yield break_them
    emulator.settings.error = error.value = 0


@each_backend
def test_kernels_that_fail_to_launch_give_one_warning_unless_they_are_forced(broken_launches, op):
    broken_launches()
    with our_warnings() as messages:
        assert not serves(op)
    [message] = messages
    assert "error 200" in message
    assert stored(op) == ["failed"]
    with pytest.warns(RuntimeWarning, match="error 200"):
        assert not serves_in_a_new_process(op)
    function, args, options = on_card(*example(op))
    with fastmc.use_backend(BACKENDS[op]), pytest.raises(RuntimeError, match="error 200"):
        function(*args, **options)


def test_kernels_that_passed_elsewhere_but_do_not_launch_here_fall_back(broken_launches):
    op = "trilinear_similarity"
    assert serves(op)
    broken_launches()
    with pytest.warns(RuntimeWarning, match="error 200"):
        assert not serves_in_a_new_process(op)
    assert stored(op) == ["faster", "right"]


def test_each_bucket_is_timed_once_and_its_verdict_never_changes(clock):
    op = "masked_attention"
    assert serves(op, length=9)
    clock.our_cost = 1000
    for path in store(op).folder.iterdir():
        path.unlink()
    assert [serves(op, length=length) for length in (16, 17, 9)] == [True, False, True]


def test_a_damaged_or_unwritable_store_costs_only_a_trial(monkeypatch, tmp_path):
    op = "masked_attention"
    assert serves(op)
    for path, junk in zip(store(op).folder.glob("*.json"), [b"\xff{", b'{"result": 3}'], strict=True):
        path.write_bytes(junk)
    choosing.forget_choices()
    assert serves(op)
    assert stored(op) == ["faster", "right"]
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    choosing.forget_choices()
    assert serves(op)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("deaths", [1, 2])
def test_a_kernel_is_given_up_after_two_trials_whose_processes_died(deaths):
    op = "masked_attention"
    with mock.patch.object(Store, "attempt", autospec=True, side_effect=LookupError) as spy, pytest.raises(LookupError):
        serves(op)
    for _ in range(deaths):
        if not (child := os.fork()):
            with store(op).attempt(spy.call_args.args[1]):
                os._exit(1)
        os.waitpid(child, 0)
    with our_warnings() as messages:
        assert serves(op) == (deaths == 1)
    assert ["2 processes died" in message for message in messages] == [True] * (deaths - 1)


def test_ranks_in_one_trial_do_not_take_each_other_for_dead():
    ranks = [store("masked_attention").attempt("key") for _ in range(3)]
    with ranks[0] as first, ranks[1] as second, ranks[2] as third:
        assert (first, second, third) == (0, 0, 0)


@pytest.mark.parametrize(("step", "is_ours", "kept"), [("is_right", False, []), ("is_faster", True, ["right"])])
def test_a_trial_that_runs_out_of_memory_neither_raises_nor_is_stored(step, is_ours, kept):
    op = "masked_attention"
    with mock.patch.object(steps, step, side_effect=torch.OutOfMemoryError("full")), our_warnings() as messages:
        assert serves(op) == is_ours
    assert (stored(op), messages) == (kept, [])


def test_a_trial_leaves_no_trace():
    function, args, options = on_card(*example("masked_attention", dropout_p=0.3))
    args = [x.requires_grad_() for x in args]

    def run():
        torch.manual_seed(3)
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(1) or x, lambda x: x):
            output = function(*args, **options)
        return output, len(packed), torch.rand(3), torch.rand(3, device="cuda"), [x.clone() for x in args]

    with fastmc.use_backend("cuda"):
        expected = run()
    assert stored("masked_attention") == []
    assert_same_bits(run(), expected)
    assert stored("masked_attention") == ["faster", "right"]
    assert all(x.grad is None for x in args)


def test_a_first_batch_of_zeros_hides_no_fault(monkeypatch):
    launcher = backends.launcher("cuda", "masked_attention")
    monkeypatch.setattr(launcher, "forward", lambda call, outputs, saved: outputs[0].zero_())
    with pytest.warns(RuntimeWarning, match="wrong results in forward"):
        fastmc.masked_attention(*torch.zeros(3, 2, 1, 9, 16, device="cuda"))


@pytest.mark.parametrize("cost", [0.5, 1000], ids=["ours", "torch"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_checkpoint_runs_forward_twice_on_one_backend(clock, cost, dropout_p):
    clock.our_cost = cost
    function, args, options = on_card(*example("masked_attention", dropout_p=dropout_p))
    args, outputs = [x.requires_grad_() for x in args], []

    def forward(*args):
        outputs.append(function(*(x * 2 for x in args), **options))
        return outputs[-1]

    # Without dropout, the second pass has a trial of its own, which starts on autograd's thread.
    checkpoint(forward, *args, use_reentrant=True).sum().backward()
    assert_close(*outputs)
    assert len(stored("masked_attention")) == (2 if dropout_p else 4)


def test_a_capture_uses_a_verdict_that_exists_and_otherwise_torch():
    op = "masked_attention"
    assert serves(op)
    choosing.forget_choices()
    device.variable("capturing").value = 1
    try:
        assert [serves(op), serves(op, length=40)] == [True, False]
    finally:
        device.variable("capturing").value = 0
    assert stored(op) == ["faster", "right"]


def test_deterministic_mode_compares_but_does_not_time(clock):
    op = "masked_attention"
    clock.our_cost = 1000
    torch.use_deterministic_algorithms(True)
    try:
        assert serves(op)
    finally:
        torch.use_deterministic_algorithms(False)
    assert stored(op) == ["right"]


@each_backend
@pytest.mark.parametrize("cost", [0.5, 1000], ids=["ours", "torch"])
def test_a_compiled_graph_chooses_when_it_runs(clock, op, cost):
    clock.our_cost = cost
    torch.compiler.reset()
    assert serves(op, lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")) == (cost < 1)
    assert any("in a graph" in subject for subject, _ in store(op).entries())


def test_an_exported_graph_chooses_when_it_runs(clock):
    class Attend(torch.nn.Module):
        def forward(self, x, lengths):
            return fastmc.masked_attention(x, x, x, key_mask=lengths)

    args = torch.randn(2, 1, 9, 16), torch.tensor([5, 2])
    program = torch.export.export(Attend(), on_card(*args)).module()
    assert not clock.passes
    assert_close(program(*on_card(*args)).cpu(), Attend()(*args))
    assert stored("masked_attention") == ["faster", "right"]


def test_a_decoder_s_growing_cache_asks_for_a_verdict_once_in_each_bucket():
    query, cache = torch.randn(2, 1, 1, 16).cuda(), torch.randn(2, 1, 64, 16).cuda()
    with mock.patch.object(verdicts, "verdict", wraps=verdicts.verdict) as asked, device.watching() as log:
        for length in range(17, 65):
            fastmc.masked_attention(query, cache[:, :, :length], cache[:, :, :length])
        assert asked.call_count == 2
        fastmc.masked_attention(query[..., :12], cache[..., :12], cache[..., :12])  # A width is never rounded.
        assert asked.call_count == 3
    assert log.cuda.count("decode") >= 48
