"""What a repeated call of CUDA attention costs the host in Python, beside SDPA on tiny CPU tensors. Needs no GPU.

    python -m bench.host_time

The tensors are on the CPU, and the extension's entry and torch's question for the stream are replaced by
functions that do nothing. Everything before them is real: the plan's lookup, the allocation and the launcher.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

import fastmc
from fastmc import private
from fastmc.backends.cuda import runtime

REPEATS = 2000


def microseconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    for _ in range(REPEATS):
        call()
    return (time.process_time() - start) / REPEATS * 1e6


def main() -> None:
    torch.set_num_threads(1)
    x, keep = torch.randn(1, 1, 2, 16), torch.ones(1, 2, dtype=torch.bool)
    allowed = keep[:, None, None]
    extension = SimpleNamespace(masked_attention_forward=lambda *_: None, probe=lambda index: None)
    forms = {
        "no mask": ({}, {}),
        "padding": ({"key_mask": keep}, {"attn_mask": allowed}),
        "attn_mask": ({"attn_mask": allowed}, {"attn_mask": allowed}),
    }
    with (
        mock.patch.multiple(runtime, DEVICE_TYPE="cpu", module=lambda: extension, device_count=lambda: 1),
        mock.patch.object(torch.cuda, "current_device", lambda: 0),  # noqa: PT008, as a mock is slow
        mock.patch.object(private, "current_stream", lambda index: 0),  # noqa: PT008
        fastmc.use_backend("cuda"),
    ):
        for name, (ours, theirs) in forms.items():
            calls = (
                partial(fastmc.masked_attention, x, x, x, **ours),
                partial(F.scaled_dot_product_attention, x, x, x, **theirs),
            )
            rounds = [[microseconds(call) for call in calls] for _ in range(15)]
            our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:10} fastmc {our_time:5.1f} us, SDPA {their_time:5.1f} us: {our_time / their_time:.2f} times")


if __name__ == "__main__":
    main()
