import pytest


@pytest.fixture(autouse=True)
def without_torch_s_warnings(recwarn):
    """The exporters warn that they are deprecated, and of their own internals."""
