"""A large module is probed on a narrow copy."""

import pytest
import torch
from torch import nn

import fastmc
from fastmc.adapters.probe import probe
from tests.adapters import look_alikes as outside
from tests.adapters.patching import reason_for_leaving


@pytest.fixture
def copies(monkeypatch):
    """How many values each copy that the probe makes holds."""
    counts, random_copy = [], probe.random_copy

    def counted(*args):
        copy = random_copy(*args)
        counts.append(sum(x.numel() for x in copy.parameters()))
        return copy

    monkeypatch.setattr(probe, "random_copy", counted)
    return counts


class Wide(outside.AttentionGRU):
    def __init__(self, size=4096):
        super().__init__()
        self.size = size
        self.AGRUCell = nn.ModuleDict({name: nn.Linear(size, size) for name in self.AGRUCell})

    def start(self, facts):
        return facts.new_zeros(len(facts), self.size)

    def forward(self, facts, G):
        h = self.start(facts)
        for index in range(facts.shape[1]):
            h = self.step(index, facts[:, index], h, G[:, index, None])
        return h


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.MultiheadAttention(4096, 64),
        lambda: nn.MultiheadAttention(1536, 12, kdim=1000, vdim=12, add_bias_kv=True),
        lambda: nn.GRU(768, 1024, 2, bidirectional=True),
        lambda: nn.LSTM(7, 2000),
        lambda: nn.LSTM(50_000, 5),
        Wide,
    ],
)
def test_a_large_module_on_the_meta_device_is_swapped(copies, build):
    with torch.device("meta"):
        module = build()
    assert fastmc.patch(module).swapped
    assert 0 < max(copies) < 20_000


def test_an_edit_shows_on_the_narrow_copy(copies):
    class Halved(Wide):
        def candidate(self, x, h):
            return super().candidate(x, h) / 2

    with torch.device("meta"):
        assert "outputs differ" in reason_for_leaving(Halved())
    assert max(copies) < 20_000


def test_a_class_that_hard_codes_its_size_is_probed_at_that_size(copies):
    class Fixed(Wide):
        def start(self, facts):
            return facts.new_zeros(len(facts), 256)

    assert fastmc.patch(Fixed(256)).swapped
    assert max(copies) == 4 * 257 * 256
