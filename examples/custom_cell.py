"""A layer-norm LSTM with recurrent dropout, fused by `fastmc.scan`.

python examples/custom_cell.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import fastmc


class LayerNormLSTM(torch.nn.Module):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self.gates = size, torch.nn.Linear(inputs + size, 4 * size)
        self.norm, self.cell_norm = torch.nn.LayerNorm(4 * size), torch.nn.LayerNorm(size)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        zeros = x.new_zeros(len(x), self.size)
        keep = F.dropout(zeros + 1, 0.2, self.training)  # one mask for all the steps of a sequence

        def cell(x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            i, f, g, o = self.norm(self.gates(torch.cat([x, state[0] * keep], 1))).chunk(4, 1)
            c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            return o.sigmoid() * self.cell_norm(c).tanh(), c

        return fastmc.scan(cell, x, (zeros, zeros), mask=lengths)[0]


def main() -> None:
    torch.manual_seed(0)
    model, x, lengths = LayerNormLSTM(16, 32), torch.randn(8, 20, 16), torch.randint(1, 21, (8,))
    results = []
    for backend in ("cpu", "torch"):  # On "torch", `scan` is the plain Python loop.
        torch.manual_seed(1)
        with fastmc.use_backend(backend):
            outputs = model(x, lengths)
        results.append((outputs, torch.autograd.grad(outputs.square().mean(), list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    print("the outputs and gradients agree with the plain loop")


if __name__ == "__main__":
    main()
