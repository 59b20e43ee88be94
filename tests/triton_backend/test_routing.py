"""Where each recurrent call goes on a GPU, when fastmc is left to choose."""

from unittest import mock

import pytest
import torch

import fastmc
from fastmc import backends
from fastmc.runtime import choosing


class Chosen(Exception):
    pass


def route(module, *args, dtype=torch.bfloat16, **options):
    """The backend for a call, which is not run. CPU tensors stand for an H100's."""

    def choose(*args, real=choosing.choose, **_):
        raise Chosen(real(*args).backend)

    choosing.forget_choices()
    try:
        with (
            mock.patch.object(backends.triton, "DEVICE_TYPE", "cpu"),
            mock.patch.object(backends.cpu, "OPS", ()),
            mock.patch.object(backends.triton, "why_unusable", return_value=None),
            mock.patch.object(choosing, "choose", choose),
            pytest.raises(Chosen) as chosen,
        ):
            module.to(dtype)(*[x.to(dtype) for x in args], **options)
    finally:
        choosing.forget_choices()
    return chosen.value.args[0]


LENGTHS, FLAGS = torch.tensor([3, 1]), torch.ones(2, 3, dtype=torch.bool)


@pytest.mark.parametrize("kind", [fastmc.nn.GRU, fastmc.nn.LSTM])
def test_a_masked_layer_is_ours_where_its_weights_stay_on_the_chip(kind):
    def layer(size, **options):
        return route(kind(8, size, bidirectional=True), torch.ones(3, 2, 8), **options)

    assert [layer(size, mask=LENGTHS) for size in (80, 100, 512)] == ["triton", "triton", "torch"]
    assert [layer(100, reset=FLAGS), layer(100)] == ["triton", "torch"]
    with fastmc.use_backend("triton"):
        assert [layer(512, mask=LENGTHS), layer(100)] == ["triton", "triton"]


def test_a_wide_gated_gru_or_episodic_memory_goes_to_torch():
    gated = [route(fastmc.nn.GatedGRU(8, size), torch.ones(2, 3, 8), torch.ones(2, 3)) for size in (80, 1024)]
    memory = [route(fastmc.nn.EpisodicMemory(size), torch.ones(2, 3, size), torch.ones(2, size)) for size in (80, 1024)]
    assert gated == memory == ["triton", "torch"]
