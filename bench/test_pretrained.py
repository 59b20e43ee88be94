"""A pretrained sentence encoder on SQuAD's questions, after `patch(model, skip_padding=True)`.

The model is downloaded by name, and the test needs `--squad FILE`. The text is tokenised beforehand.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import fastmc
from bench import engines
from bench.conftest import Compare
from fastmc.benchmarks import measure
from fastmc.recipes.readers.squad import read_squad

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, TIMED_BATCHES = 32, 6
ORDERS = ("as they come", "sorted by characters", "sorted by tokens")


def embed(model: torch.nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    """The mean of each text's token vectors, at unit length."""
    return F.normalize((model(ids, attention_mask=mask).last_hidden_state * mask.unsqueeze(2)).sum(1))


def timed_batches(tokenizer: Any, texts: list[str], order: str) -> list[tuple[Tensor, Tensor]]:
    """Batches at even intervals through the texts, so that a sorted set gives both short and long ones."""
    if order == "sorted by characters":
        texts = sorted(texts, key=len)
    elif order == "sorted by tokens":
        tokens = dict(zip(texts, map(len, tokenizer(texts)["input_ids"]), strict=True))
        texts = sorted(texts, key=tokens.__getitem__)
    starts = [(2 * index + 1) * (len(texts) - BATCH_SIZE) // (2 * TIMED_BATCHES) for index in range(TIMED_BATCHES)]
    batches = [tokenizer(texts[start : start + BATCH_SIZE], padding=True, return_tensors="pt") for start in starts]
    return [(batch["input_ids"], batch["attention_mask"]) for batch in batches]


@pytest.mark.usefixtures("cpu_float32")
@pytest.mark.parametrize("order", ORDERS)
def test_sentence_embeddings(compare: Compare, pytestconfig: pytest.Config, order: str) -> None:
    if not (squad := pytestconfig.getoption("squad")):
        pytest.skip("needs --squad")
    transformers = pytest.importorskip("transformers")
    questions = [example.question for example in read_squad(squad)]
    batches = timed_batches(transformers.AutoTokenizer.from_pretrained(MODEL), questions, order)
    stock = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    patched = copy.deepcopy(stock)
    fastmc.patch(patched, skip_padding=True)

    def with_torch(model: torch.nn.Module) -> Tensor:
        return torch.cat([embed(model, *batch) for batch in batches])

    def with_engine(engine: engines.Engine) -> Tensor:
        return torch.cat([torch.tensor(engine([ids.numpy(), mask.numpy()])) for ids, mask in batches])

    # The exporter drops the mask if its example has no padding.
    ids, mask = batches[0][0], batches[0][1].clone()
    mask[0, -1] = 0
    exported = engines.engines(engines.Function(partial(embed, stock), stock), (ids, mask), dynamic_axes=(0, 1))
    calls: dict[str, Callable[[], Tensor]] = {
        measure.OURS: partial(with_torch, patched),
        "torch": partial(with_torch, stock),
        **{name: partial(with_engine, engine) for name, engine in exported.items()},
    }
    with torch.inference_mode():
        engines.assert_same_results(calls)
        compare(
            "pretrained",
            order,
            calls,
            pause=engines.PAUSE,
            rounds=3,
            padding=1 - float(torch.cat([mask.flatten() for _, mask in batches]).float().mean()),
            error=float((calls[measure.OURS]() - calls["torch"]()).abs().max()),
        )
