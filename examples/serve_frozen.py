"""Take a trained recurrent model to a served one: freeze it in each format, check its answers, and stream through it.

python examples/serve_frozen.py
"""

import io

import torch
from torch import Tensor

import fastmc

WIDTH, HIDDEN, STEPS = 8, 64, 20


class Detector(torch.nn.Module):
    """Says at each step whether the first feature has been positive on balance so far."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = torch.nn.GRU(WIDTH, HIDDEN, batch_first=True), torch.nn.Linear(HIDDEN, 1)

    def forward(self, frames: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden, state = self.gru(frames, state)
        return self.head(hidden).squeeze(2), state


def batch(size: int) -> tuple[Tensor, Tensor]:
    frames = torch.randn(size, STEPS, WIDTH)
    return frames, (frames[:, :, 0].cumsum(1) > 0).float()


def trained() -> Detector:
    model = Detector()
    fastmc.patch(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        frames, labels = batch(32)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(frames)[0], labels).backward()
        optimizer.step()
    return model


def main() -> None:
    torch.manual_seed(0)
    # Store the usual state_dict. Freezing is quick, so the server does it when it starts.
    file = io.BytesIO()
    torch.save(trained().state_dict(), file)
    model = Detector()
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    frames, labels = batch(500)
    with torch.inference_mode():
        for weights in ("float32", "float16", "bfloat16", "int8"):
            served = fastmc.freeze(model, weights=weights)
            stock, frozen = (float(((m(frames)[0] > 0) == labels).float().mean()) for m in (model, served))
            print(f"{weights}: accuracy {frozen:.3f}, against {stock:.3f} in stock torch")
            assert frozen > stock - 0.005

        # One stream, a frame at a time. Each stream keeps its own state, so many threads can share `served`.
        state, scores = None, []
        for frame in frames[:1].split(1, 1):
            score, state = served(frame, state)
            scores.append(score)
        torch.testing.assert_close(torch.cat(scores, 1), served(frames)[0][:1])
        print("a stream of single steps agrees with the whole batch")


if __name__ == "__main__":
    main()
