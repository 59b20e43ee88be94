"""ONNX Runtime and OpenVINO as peers for inference. Each takes part only if it is installed:

pip install onnx onnxruntime && pip install --no-deps openvino   # OpenVINO's other dependency is its telemetry
"""

import importlib.util
import io
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Telemetry is on by default, and ONNX Runtime reads this at import.
PAUSE = 0.1  # seconds for which an engine's threads may spin after a call
Engine = Callable[[Sequence[Any]], Any]  # NumPy inputs to the first output


class Function(torch.nn.Module):
    """A function of flat tensors as a module, which the exporter needs. `parts` hold its parameters."""

    def __init__(self, function: Callable[..., Any], *parts: torch.nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def engines(
    module: Function, example: Sequence[Tensor], dynamic_axes: Sequence[int] = (), *, rounded: bool = False
) -> dict[str, Engine]:
    """`module` in each installed engine, with as many threads as torch has.

    It is in float32, or with `rounded` in ONNX Runtime's int8 and in the precision that OpenVINO chooses.
    """
    if not importlib.util.find_spec("onnx"):
        return {}
    names, file, threads = [f"input{index}" for index in range(len(example))], io.BytesIO(), torch.get_num_threads()
    axes = {name: {axis: f"size{axis}" for axis in dynamic_axes} for name in names if dynamic_axes}
    # With gradients on, torch's Transformer layers avoid their fused path, which cannot be exported.
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, tuple(example), file, input_names=names, dynamic_axes=axes, opset_version=20, dynamo=False
        )
    found: dict[str, Engine] = {}
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        model = _in_int8(file.getvalue()) if rounded else file.getvalue()
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        found["ORT" + "-int8" * rounded] = lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]
    if importlib.util.find_spec("openvino"):
        import openvino

        core = openvino.Core()
        settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        settings |= {} if rounded else {"INFERENCE_PRECISION_HINT": "f32"}
        request = core.compile_model(core.read_model(file.getvalue()), "CPU", settings).create_infer_request()
        found["OpenVINO" + "-auto" * rounded] = lambda inputs: request.infer(
            inputs, share_inputs=True, share_outputs=True
        )[0]
    return found


def _in_int8(model: bytes) -> bytes:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(model), path := Path(folder, "int8.onnx"), per_channel=True)
        return path.read_bytes()


def first_output(call: Callable[[], Any], kept: Tensor | None) -> Tensor:
    result = call()
    result = torch.as_tensor(result[0] if isinstance(result, tuple) else result)
    return result if kept is None else result[kept]


def assert_same_results(calls: Mapping[str, Callable[[], Any]], kept: Tensor | None = None) -> None:
    """Every contender's first output must be stock torch's, at the `kept` positions if those are given."""
    expected = first_output(calls["torch"], kept)
    for name, call in calls.items():
        torch.testing.assert_close(first_output(call, kept), expected, rtol=1e-3, atol=1e-3, msg=f"{name} differs")
