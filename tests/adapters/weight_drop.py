"""The common ways to apply dropout to an LSTM's recurrent weights. Each model takes an input [T,B,4]."""

from functools import partial

import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

NAME = "weight_hh_l0"


def set_aside(lstm):
    lstm.raw = getattr(lstm, NAME)
    delattr(lstm, NAME)
    return lstm


def drop(lstm):
    setattr(lstm, NAME, F.dropout(lstm.raw, 0.5, lstm.training).clone())


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = set_aside(nn.LSTM(4, 6))
        self.module.flatten_parameters = self.do_nothing

    def do_nothing(self):
        pass

    def forward(self, x):
        drop(self.module)
        return self.module.forward(x)


class WrapperThatEditsTheTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.LSTM(4, 6)
        self.raw = nn.Parameter(getattr(self.module, NAME).detach().clone())
        self.module._parameters[NAME] = None

    def forward(self, x):
        self.module._parameters[NAME] = F.dropout(self.raw, 0.5, self.training)
        return self.module(x)


class Subclass(nn.LSTM):
    def __init__(self):
        super().__init__(4, 6)
        set_aside(self)

    def forward(self, x):
        drop(self)
        return super().forward(x)


class SubclassThatRelists(Subclass):
    def forward(self, x):
        drop(self)
        self._flat_weights = [getattr(self, name) for name in self._flat_weights_names]
        return super(Subclass, self).forward(x)


class SubclassThatEditsData(nn.LSTM):
    def forward(self, x):
        self.weight_hh_l0.data = F.dropout(self.weight_hh_l0.data, 0.5, self.training)
        return super().forward(x)


def with_closure(lstm=None):
    lstm = set_aside(lstm or nn.LSTM(4, 6))
    inner = lstm.forward

    def forward(x):
        drop(lstm)
        return inner(x)

    lstm.forward = forward
    return lstm


def with_hook():
    lstm = set_aside(nn.LSTM(4, 6))
    lstm.register_forward_pre_hook(lambda lstm, _: drop(lstm))
    return lstm


def with_parametrization():
    return parametrize.register_parametrization(nn.LSTM(4, 6), NAME, nn.Dropout(0.5))


FORMS = [
    Wrapper,
    WrapperThatEditsTheTable,
    Subclass,
    SubclassThatRelists,
    partial(SubclassThatEditsData, 4, 6),
    with_closure,
    with_hook,
    with_parametrization,
]
