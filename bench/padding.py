"""Times a pretrained sentence encoder on SQuAD's questions, before and after `patch(model, skip_padding=True)`.

    pip install transformers
    python -m bench.padding dev-v1.1.json             # times a sample of the batches
    python -m bench.padding dev-v1.1.json --compare   # compares the embeddings of every question instead

The model is downloaded by name. The text is tokenised beforehand, and the time includes mean pooling.
"""

import argparse
import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import fastmc
from bench.report import table
from fastmc.benchmarks import measure
from fastmc.recipes.readers.squad import read_squad

BATCH_SIZE, TIMED_BATCHES, ROUNDS = 32, 10, 3
Batch = dict[str, Tensor]


def embeddings(model: torch.nn.Module, batches: list[Batch]) -> Tensor:
    """The mean of each text's tokens, at unit length."""
    sums = [(model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(2)).sum(1) for batch in batches]
    return F.normalize(torch.cat(sums))


def batched(tokenizer: Any, texts: list[str]) -> list[Batch]:
    pieces = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
    return [dict(tokenizer(piece, padding=True, truncation=True, return_tensors="pt")) for piece in pieces]


def timed_row(stock: torch.nn.Module, patched: torch.nn.Module, batches: list[Batch]) -> list[str]:
    """From batches at even intervals, so that a sorted set gives short and long ones."""
    interval = max(1, len(batches) // TIMED_BATCHES)
    batches = batches[interval // 2 :: interval][:TIMED_BATCHES]
    padding = 1 - torch.cat([batch["attention_mask"].flatten() for batch in batches]).float().mean()
    calls = {name: partial(embeddings, model, batches) for name, model in (("stock", stock), ("patched", patched))}
    before, after = (total / len(batches) for total in measure.median_seconds(calls, "cpu", ROUNDS).values())
    return [f"{padding:.0%}", f"{before * 1e3:.0f}", f"{after * 1e3:.0f}", f"{before / after:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("squad", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--compare", action="store_true")
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # before any thread starts, so that it holds for all
    measure.keep_memory_warm()
    torch.set_grad_enabled(False)

    questions = [example.question for example in read_squad(args.squad)]
    tokenizer, stock = AutoTokenizer.from_pretrained(args.model), AutoModel.from_pretrained(args.model)
    patched = copy.deepcopy(stock)
    print(fastmc.patch(patched, skip_padding=True))
    if args.compare:
        batches = batched(tokenizer, questions)
        difference = (embeddings(patched, batches) - embeddings(stock, batches)).abs().max()
        print(f"The largest difference in {len(questions):,} embeddings of unit length is {difference:.1e}.")
        return
    tokens = dict(zip(questions, map(len, tokenizer(questions)["input_ids"]), strict=True))
    orders = {
        "as they come": questions,
        "sorted by characters": sorted(questions, key=len),
        "sorted by tokens": sorted(questions, key=tokens.__getitem__),
    }
    rows = [[order, *timed_row(stock, patched, batched(tokenizer, texts))] for order, texts in orders.items()]
    print(measure.hardware("cpu"))
    print(table(["batches", "padding", "stock, ms", "patched, ms", "speed-up"], rows))


if __name__ == "__main__":
    main()
