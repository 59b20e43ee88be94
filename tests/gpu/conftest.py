import pytest

from fastmc import backends
from tests.targets import Target, gpu


@pytest.fixture
def card(op):
    """Force the GPU backend of the test's `op`, and fail unless it ran. These tests ignore `--target`."""
    [backend] = [name for name in gpu.BACKENDS if op in backends.KERNELS[name].OPS]
    if reason := gpu.obstacle(backend):
        pytest.skip(reason)
    with Target(backend, backend, device="cuda").active() as active:
        yield active
    assert active.launches[op, "forward"], f"{backend} never ran"
