"""What the card's benchmark concludes from its times, and that its cases run."""

import pytest
import torch

from bench.card.__main__ import crossover, ratio
from bench.card.cases import cases


@pytest.mark.parametrize(
    ("torch_times", "expected"),
    [((3, 3, 3), "never"), ((1, 1, 1), "always"), ((3, 1, 1), "from 20"), ((1, 3, 1), "from 30"), ((1, 1, 3), "never")],
)
def test_a_crossover_is_where_torch_stays_ahead(torch_times, expected):
    rows = [{"size": 10 * (i + 1), "eager": {"kernel": 2, "torch": time}} for i, time in enumerate(torch_times)]
    assert crossover(rows, "eager") == expected


def test_a_ratio_sets_the_chosen_backend_against_the_fastest_stock_form():
    row = {"chosen": "torch", "graph": {"kernel": 1, "torch": 4, "sdpa": 8, "sdpa flash": 2}}
    assert ratio(row, "graph") == (0.5, "sdpa flash")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_contenders_of_a_case_compute_the_same():
    chosen = [
        x for x in cases("cpu", quick=True) if not x.training and x.size <= 16 and x.suite in ("attention", "steps")
    ]
    for case in (case for case in chosen if "dropout" not in case.series):
        with torch.no_grad():
            first, *others = (call() for call in case.build().calls.values())
        assert others
        for result in others:
            torch.testing.assert_close(result, first, rtol=1e-4, atol=1e-4)
