"""One pass of the episodic memory's scores, as a GPU takes it."""

import pytest
import torch

from tests.ops.checking import agrees, each_dtype
from tests.ops.examples import example, score_gates

pytestmark = pytest.mark.op("gate_scores")


@each_dtype
@pytest.mark.parametrize("original", [True, False], ids=["dmn", "dmn+"])
@pytest.mark.parametrize("sizes", [(5, 70, 0, 80), (2, 5, 0, 300)], ids=str)
def test_several_tiles(target, dtype, original, sizes):
    _, args, options = example("gate_scores", *sizes)
    agrees(target, score_gates, *(args if original else args[:7]), **options, dtype=dtype)


def test_float32_everything_beside_half_facts(target):
    _, args, options = example("gate_scores")
    agrees(target, score_gates, *args, **options, dtype=torch.bfloat16, wide=args[1:])


def test_fact_equal_to_the_question_has_no_distance_gradient(target):
    _, args, _ = example("gate_scores")
    args[0][:, 0], args[0][:, 1] = args[1], args[2]
    agrees(target, score_gates, *args)
