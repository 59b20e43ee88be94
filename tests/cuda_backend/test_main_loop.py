"""Limits the instructions that masks and dropout add to the forward kernel's main loop. main_loop.py counts them."""

import functools

import pytest

from tests.cuda_backend import main_loop
from tests.cuda_backend.test_binary import architectures, module  # noqa: F401

RELEASE_0_1_PLAIN = {"regular": 1142, "tall": 858}
each_tiling = pytest.mark.parametrize("tiles", RELEASE_0_1_PLAIN)


@pytest.fixture(autouse=True)
def counted_build(module, toolkit):  # noqa: F811
    if 90 not in architectures(module) or module.RUNTIME_VERSION != 13000:
        pytest.skip("the counts are those of nvcc 13.0 for sm_90")


@functools.cache
def count(call, tiles):
    return main_loop.count(main_loop.OPTIONS[call], tiles)


@each_tiling
def test_the_plain_tile_has_not_grown(tiles):
    assert main_loop.TILE_PRODUCTS < count("plain", tiles) <= RELEASE_0_1_PLAIN[tiles]


@each_tiling
@pytest.mark.parametrize(
    ("call", "limit"), [("per-key bool mask", 1.6), ("per-key bias and key_mask", 1.6), ("dropout", 1.9)]
)
def test_an_option_adds_little(call, limit, tiles):
    assert 1 < count(call, tiles) / count("plain", tiles) <= limit
