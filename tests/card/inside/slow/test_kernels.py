"""Triton's compiled kernels give the reference's results, with no race and no bad access, in any order of the warps."""

from unittest import mock

import pytest

from fastmc.backends.triton import replay
from tests.card import device
from tests.card.cases import CASES, PRECISIONS, error, results
from tests.ops.checking import assert_same_bits


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_a_call_is_right_when_direct_recorded_and_replayed(name, precision):
    """The third call has the values of the first at new addresses."""
    calls = []
    for seed, order in zip((0, 1, 0), device.ORDERS, strict=True):
        with mock.patch.object(replay, "launch", wraps=replay.launch) as unreplayed, device.watching(order) as log:
            calls.append(results(CASES[name], seed, precision, True, "triton"))
        assert log.triton
        assert not log.faults
        for result, expected in results(CASES[name], seed, precision, True, "reference").items():
            assert error(calls[-1][result], expected) <= PRECISIONS[precision][1], f"{result} in {order} order"
    assert not unreplayed.called
    assert_same_bits(calls[2], calls[0])
