"""A replayed call hands the compiled kernels what an ordinary run of the launcher would."""

from types import SimpleNamespace

import pytest
import torch

from fastmc.runtime import choosing
from tests.ops.checking import assert_same_bits


@pytest.fixture
def replay():
    from fastmc.backends.triton import replay

    choosing.forget_choices()
    return replay


def launcher_of(replay, forward):
    runs = []

    def counted(*args):
        runs.append(1)
        forward(*args)

    module = SimpleNamespace(NEEDS_OUTPUTS=False, allocate_saved=None, forward=counted)
    return replay.ReplayingLauncher(module), runs


def test_compiled_kernels_get_this_call_s_addresses_and_one_workspace(replay):
    launches = []
    compiled = SimpleNamespace(function=1, packed_metadata=2, run=lambda *args: launches.append((args[0], args[9:])))

    def forward(call, outputs, saved):
        first, second = call[0].new_empty(100), call[0].new_empty(3, dtype=torch.int64)
        args = (call[0][1:], (outputs[0], 7), None), (first[4:], second, call[1], first[:0]), "meta"
        replay.launch(lambda *_: compiled, args, 5)

    launcher, runs = launcher_of(replay, forward)
    for shared in (True, True, False):
        x, y, output = torch.zeros(3, 4), torch.zeros(3, 4), torch.zeros(2)
        launcher.forward((x, x if shared else y), [output], [])
    [(programs, (arguments, (first, second, other, empty), meta))] = launches
    assert (len(runs), programs, meta, empty) == (2, 5, "meta", 0)
    assert (arguments, other) == ((x.data_ptr() + 16, (output.data_ptr(), 7), None), y.data_ptr())
    assert second - (first - 16) == 512  # 400 bytes, rounded up for alignment


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torch_ops_are_replayed_on_views_of_this_call_s_tensors(replay, mode):
    def forward(call, outputs, saved):
        x, weight = call
        product = torch.nn.functional.linear(x[:, 1:].contiguous(), weight.to(x.dtype))
        scratch = x.new_zeros(len(x), 2)
        scratch[:, 1:].add_(product.sum(1, keepdim=True))
        torch.add(scratch, product[:, :2], out=outputs[0])

    launcher, runs = launcher_of(replay, forward)
    with mode():
        for _ in range(4):
            call, got, expected = (
                (torch.randn(7, 4)[4:], torch.randn(5, 3).double()),
                torch.empty(3, 2),
                torch.empty(3, 2),
            )
            launcher.forward(call, [got], [])
            forward(call, [expected], [])
            assert_same_bits(got, expected)
    assert len(runs) == 2


OUTSIDE = torch.ones(2)


@pytest.mark.parametrize(
    "forward",
    [
        lambda call, outputs, _: outputs[0].fill_(call[0].sum().item()),
        lambda call, outputs, _: outputs[0].copy_(OUTSIDE),
    ],
    ids=["reads a value", "caches a tensor"],
)
def test_a_launcher_that_a_tape_cannot_repeat_is_run_every_time(replay, forward):
    launcher, runs = launcher_of(replay, forward)
    for _ in range(4):
        launcher.forward((torch.randn(2),), [torch.empty(2)], [])
    assert len(runs) == 4
