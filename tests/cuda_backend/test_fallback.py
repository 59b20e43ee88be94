"""Where the kernels cannot run, the op falls back to the "torch" backend, and warns once with the reason."""

import sys
import types
import warnings
from unittest import mock

import pytest
import torch

import fastmc
from fastmc.backends import cuda
from fastmc.backends.cuda import runtime
from tests.cuda_backend.conftest import cuda_chosen_for_cpu_tensors
from tests.emulator import device
from tests.ops.checking import assert_same_bits, evaluate
from tests.ops.examples import example

INSUFFICIENT_DRIVER = 35  # a cudaError_t


@pytest.fixture(autouse=True)
def cpu_tensors_count_as_cuda():
    with cuda_chosen_for_cpu_tensors(), mock.patch.object(runtime, "DEVICE_TYPE", "cpu"):
        device.forget_devices()
        yield
    device.forget_devices()


def assert_falls_back(reason, width=12):
    call = example("masked_attention", width=width)
    with fastmc.use_backend("torch"):
        expected = evaluate(*call)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_bits(evaluate(*call), expected)
    [warning] = caught
    assert "plain PyTorch" in str(warning.message)
    assert reason in str(warning.message)
    with fastmc.use_backend("cuda"), pytest.raises(ValueError, match=reason):
        evaluate(*call)


@pytest.mark.parametrize(
    ("installed", "reason"),
    [(None, "is not built"), (types.SimpleNamespace(INTERFACE_VERSION=0, __file__="old.so"), "is a stale build")],
    ids=["missing", "stale"],
)
def test_without_the_extension(monkeypatch, installed, reason):
    monkeypatch.setitem(sys.modules, "_fastmc_cuda", installed)
    monkeypatch.setattr(runtime, "module", runtime.module.__wrapped__)
    assert_falls_back(reason)
    assert cuda.describe().startswith("unavailable")
    assert reason in cuda.describe()


@pytest.mark.usefixtures("toolkit")
class TestWithTheExtension:
    def test_too_old_a_driver(self):
        with device.emulated(error=INSUFFICIENT_DRIVER) as emulator:
            assert_falls_back("update the driver")
            assert f"emulated error {INSUFFICIENT_DRIVER}" in cuda.describe()
        assert not emulator.launches()

    def test_too_wide_a_head(self):
        with device.emulated() as emulator:
            assert_falls_back("widths up to 256", width=257)
        assert not emulator.launches()

    def test_no_device(self):
        with device.emulated(device_count=0):
            assert_falls_back("no CUDA device is present")

    @pytest.mark.filterwarnings("error")
    def test_a_working_device_is_chosen_in_silence(self):
        with device.emulated() as emulator:
            evaluate(*example("masked_attention"))
            assert cuda.describe().endswith("ready")
            assert "these are on meta" in cuda.why_unusable(torch.device("meta"))
        assert len(emulator.launches()) == 3
