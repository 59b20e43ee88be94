"""Things that users do to a model, each of which a fast route could overlook.

A change takes a model and a `monkeypatch`, and is applied to the stock model and to the patched one alike.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

LAYERS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer


def parts(model, kinds):
    """List the name and the module of each part of these kinds. Torch never calls an attention's `out_proj`."""
    return [(name, x) for name, x in model.named_modules() if isinstance(x, kinds) and "out_proj" not in name]


class LowRank(nn.Module):
    """A LoRA wrapper that shows its base layer's weight and bias, as those of peft do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    weight, bias = property(lambda self: self.base.weight), property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class CentredGradient(nn.Module):
    """Changes no value, but mixes the gradients of all positions."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight, bias = LowRank.weight, LowRank.bias

    def forward(self, x):
        y = self.base(x)
        mean = y.flatten(0, -2).mean(0)
        return y - (mean - mean.detach())


def wrap_linears(wrapper):
    def change(model, monkeypatch):
        for name, linear in parts(model, nn.Linear)[-2:]:
            model.set_submodule(name, wrapper(linear).train(linear.training))

    return change


def hook_a_norm(model, monkeypatch):
    for _, norm in parts(model, nn.LayerNorm)[:1]:
        norm.register_forward_hook(lambda module, args, y: y * 0.5)


def prune_a_layer(model, monkeypatch):
    for _, layer in parts(model, (nn.Linear, nn.RNNBase))[:1]:
        prune.l1_unstructured(layer, "weight" if isinstance(layer, nn.Linear) else "weight_hh_l0", 0.5)


def parametrize_a_layer(model, monkeypatch):
    for _, layer in parts(model, (nn.Linear, nn.RNNBase))[:1]:
        parametrizations.weight_norm(layer, "weight" if isinstance(layer, nn.Linear) else "weight_ih_l0")


def write_into_the_list_of_weights(model, monkeypatch):
    for _, layer in parts(model, nn.RNNBase):
        layer._flat_weights[1] = layer.weight_hh_l0.detach() * 0.5


def change_the_activation(model, monkeypatch):
    for _, layer in parts(model, LAYERS):
        layer.activation = torch.tanh


def override_the_feed_forward_block(model, monkeypatch):
    for _, layer in parts(model, LAYERS)[:1]:
        layer._ff_block = lambda x, layer=layer: layer.linear2(layer.linear1(x).sigmoid())


def attend_by_the_flag_alone(model, monkeypatch):
    for _, layer in parts(model, LAYERS)[:1]:

        def block(x, mask, padding, is_causal=False, axis=int(layer.self_attn.batch_first)):
            return x.cumsum(axis) / 6 if is_causal else x.flip(-1)

        layer._sa_block = block


def scaled(function):
    def replacement(*args, **options):
        result = function(*args, **options)
        return (result[0] * 0.5, *result[1:]) if isinstance(result, tuple) else result * 0.5

    return replacement


def replace(owner, name):
    """Replace something that both models share. That is done once, for the stock model."""

    def change(model, monkeypatch):
        if not hasattr(monkeypatch, "is_done"):
            monkeypatch.is_done = True
            monkeypatch.setattr(owner, name, scaled(getattr(owner, name)))

    return change


def hook_every_module(model, monkeypatch):
    def halve(module, args, y):
        return y / 2 if isinstance(module, (nn.LayerNorm, *LAYERS)) else None

    monkeypatch.setitem(nn.modules.module._global_forward_hooks, "halve", halve)


CHANGES = {
    "nothing": lambda model, monkeypatch: None,
    "LoRA": wrap_linears(LowRank),
    "a rule for gradients": wrap_linears(CentredGradient),
    "a hook": hook_a_norm,
    "a global hook": hook_every_module,
    "pruning": prune_a_layer,
    "a parametrization": parametrize_a_layer,
    "the list of weights": write_into_the_list_of_weights,
    "the activation": change_the_activation,
    "the feed-forward block": override_the_feed_forward_block,
    "the attention block": attend_by_the_flag_alone,
    "F.linear": replace(F, "linear"),
    "F.dropout": replace(F, "dropout"),
    "F.layer_norm": replace(F, "layer_norm"),
    "F.scaled_dot_product_attention": replace(F, "scaled_dot_product_attention"),
    "LayerNorm.forward": replace(nn.LayerNorm, "forward"),
    "MultiheadAttention.forward": replace(nn.MultiheadAttention, "forward"),
    "TransformerEncoderLayer._ff_block": replace(nn.TransformerEncoderLayer, "_ff_block"),
    "TransformerDecoderLayer.forward": replace(nn.TransformerDecoderLayer, "forward"),
    "LSTM.forward": replace(nn.LSTM, "forward"),
}
