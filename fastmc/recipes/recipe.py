"""The interface between a model and the shared code that trains it, scores it and predicts with it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fastmc.recipes.batches import Encoded, Ids, by_tokens, collate
from fastmc.recipes.console import progress_bar
from fastmc.recipes.settings import Settings

S = TypeVar("S", bound=Settings)
E = TypeVar("E")
Scores = dict[str, float]
Prediction = dict[str, Any]


class Recipe(ABC, Generic[S, E]):
    """A model together with its settings, of type `S`, and its vocabularies. Its examples have the type `E`.

    An example is a named tuple with a `group` field that numbers its story, passage or dialogue. The default
    validation split keeps a group together, except for the examples that repeat an earlier group's.
    """

    name: ClassVar[str]
    summary: ClassVar[str]  # completes "Train to ..." in the help
    presets: ClassVar[Mapping[str, Any]]  # settings by name; "published" and "small" are the defaults, so must exist
    batch_tokens: ClassVar[int] = 32_768  # the most tokens, padding included, in a batch for scoring or predicting
    model: Any

    def __init__(self, settings: S, vocabularies: Mapping[str, list[str]], sizes: Mapping[str, int]) -> None:
        """A subclass must also build `model`. `sizes` holds the model's sizes that depend on the training data."""
        self.settings, self.vocabularies, self.sizes = settings, vocabularies, sizes
        self._cached_ids: WeakValueDictionary[str, Ids] = WeakValueDictionary()

    @classmethod
    @abstractmethod
    def read(cls, path: Path, settings: S, labelled: bool = True) -> list[E]:
        """Read a data file. If `labelled` is false, the file needs no answers, and no example is skipped."""

    @classmethod
    @abstractmethod
    def generate(cls, settings: S) -> list[E]:
        """Make small synthetic examples, for a run without `--data`."""

    @classmethod
    @abstractmethod
    def create(cls, settings: S, examples: Sequence[E], glove: Path | None) -> "Recipe[S, E]":
        """Build the vocabularies from these training examples, and an untrained model to match."""

    @abstractmethod
    def parse(self, texts: Sequence[str]) -> E:
        """Turn the texts that a user gave to `predict` into an example."""

    @abstractmethod
    def tokenise(self, text: str) -> Ids:
        """Turn a text into ids. `encode` should call this through `ids_of`."""

    @abstractmethod
    def encode(self, example: E) -> Encoded:
        """Turn an example into the arrays that become a batch's tensors."""

    @abstractmethod
    def loss(self, model: torch.nn.Module, batch: Sequence[Tensor]) -> Tensor:
        """Return the loss, summed over the batch. `model` is `self.model`, or its DistributedDataParallel wrapper."""

    @abstractmethod
    def measure(self, batch: Sequence[Tensor], examples: Sequence[E]) -> Scores:
        """Return each metric, summed over the batch."""

    @abstractmethod
    def answer(self, batch: Sequence[Tensor], examples: Sequence[E]) -> Iterable[Prediction]:
        """Give the dict that `fastmc predict --json` prints, for each example of a batch."""

    @abstractmethod
    def merit(self, scores: Scores) -> tuple[float, ...]:
        """Return the key by which validation scores are compared. Higher is better."""

    def ids_of(self, text: str) -> Ids:
        """Tokenise a text, or return its cached array. The cache holds an array while any example refers to it."""
        if (found := self._cached_ids.get(text)) is None:
            found = self._cached_ids[text] = self.tokenise(text)
        return found

    def unread(self, example: E) -> Iterable[str]:
        """Give notes for the user on the parts of an example that the model cannot see."""
        return ()

    def has_vectors(self, glove: Path) -> bool:
        """Whether the model's frozen word vectors are those of this file."""
        return False

    def for_training(self, examples: Sequence[E]) -> list[Encoded]:
        """Encode the training examples. A subclass may also check, filter or reweight them."""
        return [self.encode(example) for example in examples]

    def solved(self, scores: Scores) -> bool:
        """Whether these validation scores are good enough to stop training early."""
        return False

    def scores(self, totals: Scores) -> Scores:
        """Turn the sums from `totals` into the scores that are reported."""
        return {name: total / totals["weight"] for name, total in totals.items() if name != "weight"}

    def evaluate(self, examples: Sequence[E]) -> Scores:
        return self.scores(self.totals(examples))

    @property
    def device(self) -> torch.device:
        return torch.device(next(self.model.parameters()).device)

    def batches(self, encoded: Sequence[Encoded], label: str) -> Iterator[tuple[list[int], list[Tensor]]]:
        """Put the model in evaluation mode, and yield each batch's example indices and tensors."""
        self.model.eval()
        batches = by_tokens(encoded, self.settings.batch_size, self.batch_tokens)
        with progress_bar(len(batches) > 1) as bar:
            for indices in bar.track(batches, description=label):
                yield indices, collate([encoded[index] for index in indices], self.device)

    @torch.no_grad()
    def totals(self, examples: Sequence[E], encoded: Sequence[Encoded] | None = None) -> Scores:
        """Sum the metrics and the "weight" of all the examples. Unlike scores, sums can be added across processes."""
        encoded = [self.encode(example) for example in examples] if encoded is None else encoded
        totals: Scores = defaultdict(float, weight=sum(example.weight for example in encoded))
        for indices, batch in self.batches(encoded, "scoring"):
            for name, value in self.measure(batch, [examples[index] for index in indices]).items():
                totals[name] += value
        return dict(totals)

    @torch.no_grad()
    def predict(self, examples: Sequence[E], **decoding: Any) -> list[Prediction]:
        """Predict in batches of similar length, and return the results in the examples' order."""
        results: dict[int, Prediction] = {}
        for indices, batch in self.batches([self.encode(example) for example in examples], "predicting"):
            answers = self.answer(batch, [examples[index] for index in indices], **decoding)
            results.update(zip(indices, answers, strict=True))
        return [results[index] for index in range(len(examples))]
