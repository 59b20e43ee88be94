"""Puts the emulated module behind the CUDA backend, so that it takes CPU tensors."""

import ctypes
import functools
import importlib.util
import itertools
import os
from contextlib import contextmanager, nullcontext
from unittest import mock

from fastmc.backends.cuda import runtime
from fastmc.runtime import choosing
from tests.emulator.build import build

SM_75 = {"architecture": 75, "shared_limit": 64 * 1024}


def _integers(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class Settings(ctypes.Structure):
    _fields_ = _integers("reverse architecture multiprocessors shared_limit device_count current_device error")


class Launch(ctypes.Structure):
    _fields_ = _integers("function blocks threads shared_bytes stream device mma_count bytes_copied")


class Emulator:
    def __init__(self, path):
        # The prefix keeps it apart from the real module, which may be loaded too.
        spec = importlib.util.spec_from_file_location("emulated._fastmc_cuda", path)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self.library = ctypes.CDLL(str(path))
        self.library.emulator_reset.restype = ctypes.POINTER(Settings)
        self.library.emulator_launch.restype = ctypes.POINTER(Launch)
        self._kernels = {address: (arithmetic, role) for arithmetic, role, *_, address in self.module.kernels()}
        self.reset()

    def reset(self, **settings):
        """Forget all launches, and restore the default `Settings` of machine.h, except for those given."""
        self.settings = self.library.emulator_reset().contents
        for name, value in settings.items():
            getattr(Settings, name).__set__(self.settings, value)

    def launches(self):
        pointers = (self.library.emulator_launch(ctypes.c_size_t(index)) for index in itertools.count())
        return [Launch.from_buffer_copy(pointer.contents) for pointer in itertools.takewhile(bool, pointers)]

    def kernels_run(self):
        """Return (arithmetic, role) for each launch since the last reset."""
        return [self._kernels.get(launch.function, ("any", "merge")) for launch in self.launches()]


@functools.cache
def load():
    return Emulator(build(sanitized=bool(os.environ.get("FASTMC_TEST_SANITIZED"))))


def forget_devices():
    runtime.probe.cache_clear()
    choosing.forget_choices()


@contextmanager
def emulated(**settings):
    """Make the CUDA backend run CPU tensors on an emulator with these `Settings`."""
    emulator = load()
    emulator.reset(**settings)
    replacements = {
        "DEVICE_TYPE": "cpu",
        "module": lambda: emulator.module,
        "device_count": lambda: emulator.settings.device_count,
        "index_of": lambda device: 0,
        "guard": lambda index: nullcontext(),
        "stream": lambda index: 0,
    }
    with mock.patch.multiple(runtime, **replacements):
        forget_devices()
        try:
            yield emulator
        finally:
            forget_devices()
