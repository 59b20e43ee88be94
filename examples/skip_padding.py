"""Run a Transformer encoder on the real tokens of a padded batch, and not on its padding.

`fastmc.patch(model, skip_padding=True)` makes the encoder gather the tokens, run every layer on them alone, and
write zeros in the padding. The model's code does not change.

    python examples/skip_padding.py
"""

import copy
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastmc

WORDS, CLASSES, WIDTH, BATCH, LENGTH = 1000, 4, 64, 32, 48
PAD = 0  # The word id that marks padding.


class Classifier(nn.Module):
    """A text classifier in plain PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        # Dropout is off only so that the two versions can be compared, since fastmc draws different dropout masks.
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=256, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        padding = words == PAD
        states = self.encoder(self.embedding(words) + self.positions, src_key_padding_mask=padding)
        # The average must leave out the padding, because that is the one place where the encoder's output changes.
        total = states.masked_fill(padding[:, :, None], 0).sum(1)
        return self.head(total / (~padding).sum(1, keepdim=True))


def logits_and_gradients(model: nn.Module, words: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    logits = model(words)
    return logits, *torch.autograd.grad(F.cross_entropy(logits, labels), list(model.parameters()))


def main() -> None:
    torch.manual_seed(0)
    lengths, labels = torch.randint(4, LENGTH + 1, (BATCH,)), torch.randint(CLASSES, (BATCH,))
    padding = torch.arange(LENGTH) >= lengths[:, None]
    words = torch.randint(1, WORDS, (BATCH, LENGTH)).masked_fill(padding, PAD)
    print(f"{padding.float().mean():.0%} of the batch is padding")

    stock = Classifier()
    patched = copy.deepcopy(stock)
    print(fastmc.patch(patched, skip_padding=True))

    expected = logits_and_gradients(stock, words, labels)
    torch.testing.assert_close(logits_and_gradients(patched, words, labels), expected, rtol=1e-4, atol=1e-4)
    print("the logits and the gradients agree with stock torch")

    for name, model in (("stock", stock), ("patched", patched)):
        start = time.perf_counter()
        for _ in range(5):
            logits_and_gradients(model, words, labels)
        print(f"{name}: {(time.perf_counter() - start) / 5 * 1e3:.1f} ms for a forward and a backward pass")


if __name__ == "__main__":
    main()
