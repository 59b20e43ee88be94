"""The adapter that runs AllenNLP's `LinearMatrixAttention("x,y,x*y")` on `trilinear_similarity`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fastmc.adapters.adapter import Arguments, OutsideAdapter
from fastmc.adapters.families.shapes import has_shape, shape_at
from fastmc.adapters.probe.inputs import BATCH, ProbeInputs
from fastmc.ops.trilinear_similarity import trilinear_similarity


class _LinearMatrixAttention(OutsideAdapter):
    name = "AllenNLP LinearMatrixAttention"
    class_names = ("LinearMatrixAttention",)
    arity = 2
    called_children = ("_activation",)

    def recognises(self, module: Any) -> bool:
        return len(shape_at(module, "_weight_vector")) == 1 and shape_at(module, "_bias") == (1,)

    def obstacle(self, module: Any) -> str | None:
        combination = getattr(module, "_combination", "x,y,x*y")
        if combination != "x,y,x*y":
            return f"its combination is {combination!r}, and only 'x,y,x*y' is fused"
        return super().obstacle(module)

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        width = module._weight_vector.shape[0] // 3
        yield probe.sequences(width), probe.values(BATCH, 4, width)

    def covers(self, module: Any, args: Arguments) -> bool:
        (context, query), width = args, module._weight_vector.shape[0] // 3
        return has_shape(context, None, None, width) and has_shape(query, context.shape[0], None, width)

    def run(self, module: Any, args: Arguments) -> Tensor:
        context, query = args
        # Under autocast, the original's scores are promoted to the dtype of the bias that it adds.
        scores = trilinear_similarity(context, query, module._weight_vector, module._bias).to(module._bias.dtype)
        return module._activation(scores) if hasattr(module, "_activation") else scores


ADAPTERS = (_LinearMatrixAttention(),)
