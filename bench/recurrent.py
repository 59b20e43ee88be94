"""Times GRUs and LSTMs as people serve and step them, and rewrites that table of the manual.

    pip install onnx onnxruntime && pip install --no-deps openvino   # optional; its other dependency is telemetry
    python -m bench.recurrent

Inference is timed beside stock torch, and beside ONNX Runtime and OpenVINO where they are installed. All get the
same threads, float32 weights and inputs, and must give the same numbers.
"""

import copy
import importlib.util
import io
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import fastmc
from bench.report import milliseconds, rewrite, table
from fastmc.benchmarks import measure

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is on by default, and read when ONNX Runtime is imported
Calls = dict[str, Callable[[], Any]]
RUNS = 3


class Served(NamedTuple):
    """A layer that takes a state and gives one back, as when a stream arrives in pieces."""

    kind: str
    batch: int
    steps: int
    width: int
    size: int
    layers: int = 1
    bidirectional: bool = False


SERVED = {
    "One stream of 140 steps, BiLSTM 200 to 2 x 100": Served("LSTM", 1, 140, 200, 100, bidirectional=True),
    "One stream of 100 steps, LSTM 512": Served("LSTM", 1, 100, 512, 512),
    "One stream of 160 steps, three GRU layers of 256": Served("GRU", 1, 160, 40, 256, layers=3),
    "32 streams of 50 steps, LSTM 512": Served("LSTM", 32, 50, 512, 512),
    "One step of one row, LSTM 128": Served("LSTM", 1, 1, 128, 128),
    "One step of one row, two GRU layers of 256": Served("GRU", 1, 1, 256, 256, layers=2),
    "One step of 32 rows, LSTM 512": Served("LSTM", 32, 1, 512, 512),
}


def with_patched(stock: torch.nn.Module) -> dict[str, torch.nn.Module]:
    patched = copy.deepcopy(stock)
    fastmc.patch(patched)
    return {measure.OURS: patched, "torch": stock}


def engines(layer: torch.nn.Module, arguments: tuple[Any, ...]) -> Calls:
    """The layer in each inference engine that is installed."""
    if not importlib.util.find_spec("onnx"):
        return {}
    tensors, file, threads = fastmc.private.tree_leaves(arguments), io.BytesIO(), torch.get_num_threads()
    feed = {f"input{index}": x.numpy() for index, x in enumerate(tensors)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(layer, arguments, file, input_names=list(feed), dynamo=False)
    calls: Calls = {}
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
        calls["ONNX Runtime"] = lambda: session.run(None, feed)
    if importlib.util.find_spec("openvino"):
        import openvino

        core = openvino.Core()
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        request = core.compile_model(core.read_model(file.getvalue()), "CPU", settings).create_infer_request()
        calls["OpenVINO"] = lambda: request.infer(feed, share_inputs=True, share_outputs=True)
    return calls


def serving(case: Served) -> Calls:
    kind, runs = getattr(torch.nn, case.kind), case.layers * (1 + case.bidirectional)
    stock = kind(case.width, case.size, case.layers, batch_first=True, bidirectional=case.bidirectional).eval()
    h0, c0 = torch.randn(runs, case.batch, case.size), torch.randn(runs, case.batch, case.size)
    arguments = torch.randn(case.batch, case.steps, case.width), (h0, c0) if case.kind == "LSTM" else h0
    calls: Calls = {name: lambda layer=layer: layer(*arguments) for name, layer in with_patched(stock).items()}
    return calls | engines(stock, arguments)


def training(stock: torch.nn.Module, run: Callable[[Any], Tensor], stock_run: Callable[[Any], Tensor]) -> Calls:
    def step(layer: torch.nn.Module, forward: Callable[[Any], Tensor]) -> list[Tensor]:
        with torch.enable_grad():
            layer.zero_grad()
            output = forward(layer)
            output.square().sum().backward()
        return [output.detach()]

    patched = with_patched(stock)[measure.OURS]
    return {measure.OURS: lambda: step(patched, run), "torch": lambda: step(stock, stock_run)}


def decoder(batch: int) -> Calls:
    inputs = torch.randn(20, 1, batch, 512)

    def run(layer: torch.nn.GRU) -> Tensor:
        state = None
        for step in inputs:
            _, state = layer(step, state)
        return state

    return training(torch.nn.GRU(512, 512), run, run)


def skewed() -> Calls:
    packed = pack_padded_sequence(torch.randn(1000, 501, 128), [1000] + [5] * 500)
    return training(torch.nn.LSTM(128, 128), *[lambda layer: layer(packed)[0].data] * 2)


def rollout() -> Calls:
    observations, starts = torch.randn(128, 16, 64), torch.rand(16, 128) < 0.02

    def by_steps(layer: torch.nn.LSTM) -> Tensor:
        h, c, outputs = torch.zeros(1, 16, 256), torch.zeros(1, 16, 256), []
        for observation, goes_on in zip(observations.unsqueeze(1), ~starts.T.unsqueeze(2), strict=True):
            output, (h, c) = layer(observation, (h * goes_on, c * goes_on))
            outputs.append(output)
        return torch.cat(outputs)

    return training(torch.nn.LSTM(64, 256), lambda layer: layer(observations, reset=starts)[0], by_steps)


TRAINED: dict[str, Callable[[], Calls]] = {
    "Training a decoder a step at a time, one row, GRU 512": lambda: decoder(1),
    "The same with 32 rows": lambda: decoder(32),
    "Training on one packed sequence of 1,000 steps and 500 of 5, LSTM 128": skewed,
    "Training 16 rollouts of 128 steps with `reset`, against a loop of steps, LSTM 256": rollout,
}


def seconds_alone(call: Callable[[], Any]) -> float:
    time.sleep(0.1)  # the last contender's threads spin for a while after its work
    return measure.seconds(call, "cpu", measure.repeats_for(call, "cpu", 0.08))


def row(name: str, calls: Calls) -> list[str]:
    expected = calls["torch"]()[0]
    for call in calls.values():
        torch.testing.assert_close(torch.as_tensor(call()[0]), expected, rtol=1e-3, atol=1e-3)
    runs = []
    for _ in range(RUNS):
        rounds = [{contender: seconds_alone(call) for contender, call in calls.items()} for _ in range(3)]
        runs.append({contender: statistics.median(times[contender] for times in rounds) for contender in calls})
    typical = {contender: statistics.median(run[contender] for run in runs) for contender in calls}
    peer = min((contender for contender in calls if contender != measure.OURS), key=typical.__getitem__)
    ratios = [run[peer] / run[measure.OURS] for run in runs]
    cells = [
        name,
        milliseconds({"seconds": typical[measure.OURS]}),
        milliseconds({"seconds": typical[peer]}) + f" ({peer})",
        f"{min(ratios):.1f}x to {max(ratios):.1f}x",
    ]
    cells.append(f"{typical['torch'] / typical[measure.OURS]:.1f}x")
    print(*cells, sep=" | ", flush=True)
    return cells


def main() -> None:
    torch.set_flush_denormal(True)  # before any thread starts, so that stock torch is spared denormals too
    measure.keep_memory_warm()
    torch.manual_seed(0)
    with torch.no_grad():
        rows = [row(name, serving(case)) for name, case in SERVED.items()]
        rows += [row(name, build()) for name, build in TRAINED.items()]
    header = ["case", "fastmc, ms", "fastest peer, ms", f"speed-up in {RUNS} runs", "over stock torch"]
    rewrite({"recurrent": table(header, rows)})


if __name__ == "__main__":
    main()
