"""Train ReCoSa on DailyDialog, and compare its test scores with three baselines.

The baselines are a bigram model, and the same ReCoSa with shuffled or reversed contexts. Validation and test dialogues
that also occur in training are dropped first.
"""

import argparse
import math
import random
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import torch

from fastmc.cli import main as fastmc
from fastmc.recipes.checkpoint import Checkpoint
from fastmc.recipes.readers.dialogues import MAX_BYTES
from fastmc.recipes.readers.files import read_lines


class Bigram:
    """A bigram model with interpolated Kneser-Ney smoothing, whose continuation counts have add-one smoothing."""

    def __init__(self, responses: Iterable[list[int]], vocab_size: int) -> None:
        self.pairs = Counter(pair for response in responses for pair in pairwise([0, *response]))
        self.counts = Counter(first for first, _ in self.pairs.elements())
        self.successors = Counter(first for first, _ in self.pairs)  # how many different words follow each word
        self.predecessors = Counter(second for _, second in self.pairs)  # how many different words precede each word
        self.vocab_size = vocab_size

    def probability(self, first: int, second: int, discount: float) -> float:
        continuation = (self.predecessors[second] + 1) / (len(self.pairs) + self.vocab_size)
        if not self.counts[first]:
            return continuation
        discounted = max(self.pairs[first, second] - discount, 0)
        return (discounted + discount * self.successors[first] * continuation) / self.counts[first]

    def perplexity(self, responses: Iterable[list[int]], discount: float) -> float:
        pairs = [pair for response in responses for pair in pairwise([0, *response])]
        return math.exp(-sum(math.log(self.probability(*pair, discount)) for pair in pairs) / len(pairs))


def unseen_files(data: Path, out: Path) -> dict[str, Path]:
    """Write the validation and test files without the dialogues that occur in training. Return each split's path."""
    files = {split: next(data.glob(f"dialogues_{split}.txt*")) for split in ("train", "validation", "test")}
    lines = {split: [line.strip() for _, line in read_lines(path, MAX_BYTES)] for split, path in files.items()}
    seen = set(lines["train"])
    out.mkdir(parents=True, exist_ok=True)
    for split in ("validation", "test"):
        unseen = [line for line in lines[split] if line not in seen]
        print(f"{split}: dropped {len(lines[split]) - len(unseen)} dialogues that occur in training")
        files[split] = out / f"unseen_{split}.txt"
        files[split].write_text("\n".join(unseen) + "\n", encoding="utf-8")
    return files


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `fastmc train recosa`.", allow_abbrev=False
    )
    parser.add_argument("data", type=Path, help="the folder of dialogues_{train,validation,test}.txt")
    parser.add_argument("out", type=Path, help="the folder for the run")
    args, flags = parser.parse_known_args()
    files = unseen_files(args.data, args.out)
    sources = "--data", str(files["train"]), "--valid", str(files["validation"])
    if status := fastmc(["train", "recosa", *sources, "--out", str(args.out), "--resume", *flags]):
        raise SystemExit(status)
    recipe = Checkpoint(args.out).recipe(torch.device("cpu"))
    examples = {split: recipe.read(path, recipe.settings) for split, path in files.items()}
    test = examples["test"]
    print("ReCoSa:", recipe.evaluate(test))

    others = random.Random(0).sample(test, len(test))
    shuffled = [example._replace(context=other.context) for example, other in zip(test, others, strict=True)]
    print("ReCoSa, contexts shuffled between responses:", recipe.scores(recipe.totals(shuffled)))
    backwards = [example._replace(context=example.context[-recipe.settings.max_turns :][::-1]) for example in test]
    print("ReCoSa, turns in reverse order:", recipe.scores(recipe.totals(backwards)))
    cached, uncached = (recipe.respond(test[:1000], cache=cache) for cache in (True, False))
    print(f"Same greedy response without the cache: {sum(map(list.__eq__, cached, uncached))} of {len(cached)}")

    # The bigram model is scored on the same token ids as ReCoSa, so that the perplexities are comparable.
    ids = {split: [recipe.encode(example).arrays[1].tolist() for example in examples[split]] for split in examples}
    bigram = Bigram(ids["train"], len(recipe.vocabularies["words"]))
    discount = min((0.5, 0.6, 0.7, 0.8, 0.9), key=lambda value: bigram.perplexity(ids["validation"], value))
    print(f"Bigram, discount {discount}: perplexity {bigram.perplexity(ids['test'], discount):.2f}")


if __name__ == "__main__":
    main()
