"""A DIEN recommender, first in plain PyTorch and then on fastmc's fused recurrences.

DIEN (Deep Interest Evolution Network) predicts whether a user will click an item, from the items that the user
clicked before. A GRU turns that history into a sequence of interests. Attention scores each interest against the
item on offer, and a second GRU (the "AUGRU") scales its update gate by those scores. The paper's auxiliary loss is
left out here.

    python examples/dien.py
"""

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastmc

ITEMS, WIDTH, BATCH, STEPS = 20, 32, 64, 30


class DIEN(nn.Module):
    """The model in plain PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ITEMS, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.cell = nn.GRUCell(WIDTH, WIDTH)  # This only holds the AUGRU's weights.
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, history: Tensor, lengths: Tensor, item: Tensor) -> Tensor:
        """The logit [B] of a click on `item` [B], after the first `lengths` [B] clicks of `history` [B,T]."""
        offer = self.embedding(item)
        interests = self.extract_interests(self.embedding(history), lengths)
        padding = torch.arange(history.shape[1]) >= lengths[:, None]
        scores = torch.einsum("btw,bw->bt", interests, offer).masked_fill(padding, -torch.inf).softmax(1)
        interest = self.evolve_interests(interests, scores, lengths)
        return self.head(torch.cat([interest, offer, interest * offer], 1)).squeeze(1)

    def extract_interests(self, clicks: Tensor, lengths: Tensor) -> Tensor:
        return self.gru(clicks)[0]

    def evolve_interests(self, interests: Tensor, scores: Tensor, lengths: Tensor) -> Tensor:
        """The AUGRU's last state. The scores are zero in the padding, so the state does not change there."""
        cell, state = self.cell, interests.new_zeros(len(interests), WIDTH)
        for interest, score in zip(interests.unbind(1), scores.unbind(1), strict=True):
            input_reset, input_update, input_new = F.linear(interest, cell.weight_ih, cell.bias_ih).chunk(3, 1)
            state_reset, state_update, state_new = F.linear(state, cell.weight_hh, cell.bias_hh).chunk(3, 1)
            reset_gate = torch.sigmoid(input_reset + state_reset)
            update_gate = torch.sigmoid(input_update + state_update) * score[:, None]
            candidate = torch.tanh(input_new + reset_gate * state_new)
            state = state + update_gate * (candidate - state)
        return state


class FusedDIEN(DIEN):
    """The same model with the same parameters. Each recurrence is now one call, which skips the padding."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = fastmc.nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.cell = fastmc.nn.GatedGRU(WIDTH, WIDTH, mode="augru")

    def extract_interests(self, clicks: Tensor, lengths: Tensor) -> Tensor:
        return self.gru(clicks, mask=lengths)[0]

    def evolve_interests(self, interests: Tensor, scores: Tensor, lengths: Tensor) -> Tensor:
        return self.cell(interests, scores, mask=lengths)


def train(model: DIEN, batch: tuple[Tensor, Tensor, Tensor], clicked: Tensor) -> Tensor:
    """Take 20 training steps on one batch, and return the loss at each."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9), []
    start = time.perf_counter()
    for _ in range(20):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(*batch), clicked)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start
    print(f"{type(model).__name__}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {seconds:.2f} s")
    return torch.tensor(losses)


def main() -> None:
    torch.manual_seed(0)
    stock, fused = DIEN(), FusedDIEN()
    fused.load_state_dict(stock.state_dict())  # The parameters have the same names and shapes.

    # These made-up users click an item if they have clicked it before.
    history, item = torch.randint(ITEMS, (BATCH, STEPS)), torch.randint(ITEMS, (BATCH,))
    lengths = torch.randint(1, STEPS + 1, (BATCH,))
    clicked = ((history == item[:, None]) & (torch.arange(STEPS) < lengths[:, None])).any(1).float()
    batch = history, lengths, item

    torch.testing.assert_close(fused(*batch), stock(*batch))
    stock_losses, fused_losses = train(stock, batch, clicked), train(fused, batch, clicked)
    torch.testing.assert_close(fused_losses, stock_losses, rtol=1e-4, atol=1e-4)
    print("the predictions and the loss curve agree with stock torch")


if __name__ == "__main__":
    main()
