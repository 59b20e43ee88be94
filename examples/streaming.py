"""Stream a signal through an LSTM in chunks or step by step, and start new sequences with `reset`.

`fastmc.nn.LSTM` takes and returns its state as `torch.nn.LSTM` does, so a stream needs only to pass each call's
state to the next. `fastmc.nn.GRU` works in the same way.

    python examples/streaming.py
"""

import torch
from torch import Tensor

import fastmc

STREAMS, STEPS, WIDTH, HIDDEN = 2, 100, 16, 64


def stream(lstm: fastmc.nn.LSTM, signal: Tensor, reset: Tensor, chunk_steps: int) -> Tensor:
    """Run `lstm` on `signal` [B,T,width], `chunk_steps` steps at a time, carrying the state from call to call."""
    state, outputs = None, []
    for chunk, chunk_reset in zip(signal.split(chunk_steps, 1), reset.split(chunk_steps, 1), strict=True):
        output, state = lstm(chunk, state, reset=chunk_reset)
        outputs.append(output)
    return torch.cat(outputs, 1)


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    # Only a unidirectional model can stream, since the backward direction would need the steps still to come.
    stock = torch.nn.LSTM(WIDTH, HIDDEN, num_layers=2, batch_first=True)
    lstm = fastmc.nn.LSTM(WIDTH, HIDDEN, num_layers=2, batch_first=True)
    lstm.load_state_dict(stock.state_dict())
    signal = torch.randn(STREAMS, STEPS, WIDTH)
    reset = torch.zeros(STREAMS, STEPS, dtype=torch.bool)

    # With no reset, chunks of any size give what one call on the whole signal gives.
    expected = stock(signal)[0]
    for chunk_steps in (16, 1):
        torch.testing.assert_close(stream(lstm, signal, reset, chunk_steps), expected)
        print(f"chunks of {chunk_steps} agree with stock torch on the whole signal")

    # Now a new sequence starts at step 40 of stream 0, in the middle of a chunk. `reset` zeroes that stream's state
    # just before the step, and leaves the other stream alone. Stock torch needs a separate call for the new sequence.
    reset[0, 40] = True
    expected[0, 40:] = stock(signal[0, 40:])[0]
    torch.testing.assert_close(stream(lstm, signal, reset, 16), expected)
    print("a reset inside a chunk agrees with stock torch on the separate sequences")


if __name__ == "__main__":
    main()
