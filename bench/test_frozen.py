"""`fastmc.freeze` beside the engines. Each format meets every peer whose precision is at least as high."""

import copy
import warnings
from functools import partial
from typing import Any

import pytest
import torch

import fastmc
from bench import engines
from bench.conftest import Compare
from bench.test_serving import CASES
from fastmc.benchmarks import measure
from fastmc.weights import FORMATS

NAMES = [name for name in CASES if "one" in name or "streams" in name or "Encoder" in name]
NAMES = [name for name in NAMES if not name.startswith("Bi-attention")]


@pytest.mark.usefixtures("cpu_float32")
@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("name", NAMES)
def test_frozen(compare: Compare, name: str, weights: str) -> None:
    case = CASES[name]()
    assert case.run is not None
    model, arrays = case.stock.parts[0], [x.numpy() for x in case.inputs]
    forms: dict[str, Any] = {measure.OURS: fastmc.freeze(model, weights=weights), "torch": model}
    found = engines.engines(case.stock, case.inputs)
    if weights in ("bfloat16", "int8"):  # OpenVINO chooses bfloat16 where the processor has it.
        rounded = engines.engines(case.stock, case.inputs, rounded=True)
        found |= {key: engine for key, engine in rounded.items() if weights == "int8" or "int8" not in key}
    if weights == "int8" and isinstance(model, torch.nn.RNNBase):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It is deprecated.
            forms["torch-int8"] = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(model))[0]
    calls = {key: partial(case.run, form, *case.inputs) for key, form in forms.items()}
    calls |= {key: partial(engine, arrays) for key, engine in found.items()}
    if weights in ("float16", "bfloat16"):
        dtype = getattr(torch, weights)
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in case.inputs]
        calls[f"torch-{weights}"] = partial(case.run, copy.deepcopy(model).to(dtype), *inputs)
    with torch.inference_mode():
        got, expected = (engines.first_output(calls[key], case.kept) for key in (measure.OURS, "torch"))
        error = float((got - expected).norm() / expected.norm())
        assert error < (1e-5 if weights == "float32" else 0.02), "a wrong result is not worth timing"
        compare("frozen", f"{name}: {weights}", calls, pause=engines.PAUSE, rounds=3, error=error)
