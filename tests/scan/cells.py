"""Whole cells, each of which needs something else from the Triton generator."""

import torch
import torch.nn.functional as F
from torch import nn

import fastmc


class NormedLSTM(nn.Module):
    """Norms before the loop's product, after it, and on the state."""

    parts = 2

    def __init__(self, inputs, size):
        super().__init__()
        self.from_input, self.from_state = (
            nn.Sequential(nn.Linear(width, 4 * size, bias=False), nn.LayerNorm(4 * size)) for width in (inputs, size)
        )
        self.norm = nn.LayerNorm(size)

    def forward(self, x, state):
        gates = (self.from_input(x) + self.from_state(state[0])).chunk(4, 1)
        c = gates[1].sigmoid() * state[1] + gates[0].sigmoid() * gates[2].tanh()
        return gates[3].sigmoid() * self.norm(c).tanh(), c


class ChainedGRU(nn.Module):
    """Two products over `cat([x, h])`, of which the second waits for the first."""

    parts = 1

    def __init__(self, inputs, size):
        super().__init__()
        self.gates, self.candidate = nn.Linear(inputs + size, 2 * size), nn.Linear(inputs + size, size)

    def forward(self, x, state):
        [h] = state
        reset, update = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        return (h + update * (self.candidate(torch.cat([x, reset * h], 1)).tanh() - h),)


class Averages(nn.Module):
    """No product in the loop, and a state of three parts."""

    parts = 3

    def __init__(self, inputs, size):
        super().__init__()
        self.linear = nn.Linear(inputs, 2 * size)

    def forward(self, x, state):
        value, rate = self.linear(x).chunk(2, 1)
        decay = F.logsigmoid(rate).exp()
        total, count = decay * state[1] + value, decay * state[2].abs() + 1
        return total / count + state[0] / 2, total, count


class Heads(nn.Module):
    """A softmax within each of four heads, and one weight in two products."""

    parts = 1

    def __init__(self, inputs, size):
        super().__init__()
        self.from_input, self.shared = nn.Linear(inputs, size), nn.Linear(size, size)

    def forward(self, x, state):
        scores = (self.from_input(x) + self.shared(state[0])).unflatten(1, (4, -1))
        return (self.shared(scores.softmax(2).flatten(1)).tanh(),)


CELLS = {"normed": NormedLSTM, "chained": ChainedGRU, "averages": Averages, "heads": Heads}


class Scanned(nn.Module):
    """A cell as a layer, whose initial state comes after its input."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, *state, **options):
        return fastmc.scan(self.cell, x, state, **options)
