"""Take a stock model to an ONNX file: patch it and measure the gain, train it, export it, and undo the patch.

pip install onnxscript onnxruntime
python examples/patch_and_ship.py tagger.onnx
"""

import argparse
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastmc

WORDS, TAGS = 100, 5


class Tagger(nn.Module):
    """A sequence tagger in plain PyTorch, with nothing from fastmc in it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16)
        self.rnn = nn.GRU(16, 32, batch_first=True)
        self.attention = nn.MultiheadAttention(32, 4, dropout=0.1, batch_first=True)
        self.head = nn.Linear(32, TAGS)

    def forward(self, words: Tensor) -> Tensor:
        states = self.rnn(self.embedding(words))[0]
        return self.head(states + self.attention(states, states, states, need_weights=False)[0])


def loss_of(model: nn.Module, words: Tensor) -> Tensor:
    return F.cross_entropy(model(words).flatten(0, 1), (words % TAGS).flatten())


def run_onnx(path: Path, words: Tensor) -> Tensor:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # This must be set before the import.
    import onnxruntime

    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"words": words.numpy()})[0])


def main(path: Path) -> None:
    torch.manual_seed(0)
    model, words = Tagger(), torch.randint(WORDS, (16, 50))

    # Time each swap on a real training step, and accept those that are no slower. This leaves no gradient behind.
    print(fastmc.patch(model, example=lambda model: loss_of(model, words).backward()))

    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        loss = loss_of(model, torch.randint(WORDS, (16, 50)))
        loss.backward()
        optimizer.step()
    print(f"loss after training: {loss.item():.3f}")

    # Export with a dynamic batch size and length, and check the file on an input of a different size.
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    torch.onnx.export(model.eval(), (words,), path, dynamic_shapes=(sizes,), external_data=False, verbose=False)
    others = torch.randint(WORDS, (3, 21))
    shipped = run_onnx(path, others)
    torch.testing.assert_close(shipped, model(others), rtol=1e-4, atol=1e-4)

    # After unpatch it is the stock model again, with the trained weights.
    fastmc.unpatch(model)
    torch.testing.assert_close(shipped, model(others), rtol=1e-4, atol=1e-4)
    print(f"{path} agrees with the patched model and with the stock one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Patch a small tagger, train it, and export it to ONNX.")
    parser.add_argument("path", type=Path, help="the ONNX file to write")
    main(parser.parse_args().path)
