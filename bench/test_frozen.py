"""`fastmc.freeze` beside the engines. float32 meets their float32, and int8 their fastest in any precision."""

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

NAMES = [name for name in CASES if "one" in name or "streams" in name or "Encoder" in name]
NAMES = [name for name in NAMES if not name.startswith("Bi-attention")]


@pytest.mark.usefixtures("cpu_float32")
@pytest.mark.parametrize("weights", ["float32", "int8"])
@pytest.mark.parametrize("name", NAMES)
def test_frozen(compare: Compare, name: str, weights: str) -> None:
    case = CASES[name]()
    assert case.run is not None
    model, arrays = case.stock.parts[0], [x.numpy() for x in case.inputs]
    forms: dict[str, Any] = {measure.OURS: fastmc.freeze(model, weights=weights), "torch": model}
    found = engines.engines(case.stock, case.inputs)
    if weights != "float32":
        found |= engines.engines(case.stock, case.inputs, rounded=True)
        if isinstance(model, torch.nn.RNNBase):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # It is deprecated.
                forms["torch, int8"] = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(model))[0]
    calls = {key: partial(case.run, form, *case.inputs) for key, form in forms.items()}
    calls |= {key: partial(engine, arrays) for key, engine in found.items()}
    with torch.inference_mode():
        got, expected = (engines.first_output(calls[key], case.kept) for key in (measure.OURS, "torch"))
        error = float((got - expected).norm() / expected.norm())
        assert error < (1e-5 if weights == "float32" else 0.02), "a wrong result is not worth timing"
        compare("frozen", f"{name}: {weights}", calls, pause=engines.PAUSE, rounds=3, error=error)
