"""Rules for every module: it reads each weight once per call, and in-place methods work on its results."""

from collections import Counter

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

import fastmc
from fastmc import nn
from tests.adapters import look_alikes as outside
from tests.adapters.patching import patched_copy


def sequences(batch=2):
    return torch.randn(batch, 3, 4)


MODULES = {
    "similarity": lambda: (nn.TrilinearSimilarity(4), sequences(), sequences()),
    "bi-attention": lambda: (nn.BiAttention(4), sequences(), sequences()),
    "gated GRU": lambda: (nn.GatedGRU(4, 4), sequences(), torch.rand(2, 3)),
    "DMN": lambda: (nn.EpisodicMemory(4, 1), sequences(1), torch.randn(1, 4)),
    "DMN+": lambda: (nn.EpisodicMemory(4, 2, "dmn+"), sequences(), torch.randn(2, 4)),
    "GRU": lambda: (nn.GRU(4, 4, 2, bidirectional=True), sequences()),
    "LSTM": lambda: (nn.LSTM(4, 4), sequences()),
    "batch-first LSTM": lambda: (nn.LSTM(4, 4, batch_first=True), sequences()),
    "attention": lambda: (nn.MultiheadAttention(4, 2, add_bias_kv=True), *[sequences()] * 3),
    "cross attention": lambda: (nn.MultiheadAttention(4, 2, vdim=2), sequences(), sequences(), sequences()[..., :2]),
    "patched coattention": lambda: (patched_copy(layer := outside.BiDAFAttention(0.0)), *layer.example()),
    "patched AttentionGRU": lambda: (patched_copy(layer := outside.AttentionGRU()), *layer.example()),
}


class Counted(torch.nn.Module):
    """A parametrization that counts how often its weight is read."""

    def __init__(self, reads, name):
        super().__init__()
        self.reads, self.name = reads, name

    def forward(self, weight):
        self.reads[self.name] += 1
        return weight


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_each_weight_is_read_once(kind, backend):
    (module, *args), reads = MODULES[kind](), Counter()
    names = [name for name, _ in module.named_parameters()]
    for name in names:
        owner, _, attribute = name.rpartition(".")
        parametrize.register_parametrization(module.get_submodule(owner), attribute, Counted(reads, name))
    for _ in range(2):
        reads.clear()
        with fastmc.use_backend(backend):
            module(*args)
        assert reads == dict.fromkeys(names, 1)


@pytest.mark.parametrize("kind", [kind for kind in MODULES if "attention" not in kind or kind == "bi-attention"])
def test_results_can_be_detached_in_place(kind):
    module, *args = MODULES[kind]()
    assert not any(y.detach_().requires_grad for y in tree_leaves(module(*args)))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_attention_with_one_head_takes_in_place_methods_as_sdpa_does(backend):
    def gradient(attend):
        return torch.autograd.grad(attend(x, x, x).mul_(2).relu_().sum(), x)

    x = torch.randn(2, 5, 8, requires_grad=True)
    with fastmc.use_backend(backend):
        got = gradient(fastmc.masked_attention)
        assert not fastmc.masked_attention(x, x, x).detach_().requires_grad
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, gradient(torch.nn.functional.scaled_dot_product_attention))


@pytest.mark.parametrize("floating", [False, True])
def test_an_attention_mask_may_be_changed_after_the_call_where_torch_allows_it(floating):
    x, gradients = torch.randn(16, 1, 2, requires_grad=True), []
    stock = torch.nn.MultiheadAttention(2, 2)
    for layer in (stock, patched_copy(stock)):
        mask = torch.ones(16, 16).triu(3) if floating else torch.ones(16, 16).triu(3).bool()
        output = layer(x, x, x, attn_mask=mask)[0]
        mask.zero_()
        gradients.append(torch.autograd.grad(output.square().sum(), x))
    torch.testing.assert_close(*gradients)
