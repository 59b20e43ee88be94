"""What the training loop and the commands need from each model."""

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
    """A model with its settings `S` and vocabularies, for examples `E`.

    An example is a named tuple with a `group`, such as its story, that no split may divide.
    """

    name: ClassVar[str]
    summary: ClassVar[str]
    presets: ClassVar[Mapping[str, Any]]
    batch_tokens: ClassVar[int] = 32_768  # the most in a batch for scoring or predicting
    model: Any

    def __init__(self, settings: S, vocabularies: Mapping[str, list[str]], sizes: Mapping[str, int]) -> None:
        """Subclasses build `model`. `sizes` are those that the data decided."""
        self.settings, self.vocabularies, self.sizes = settings, vocabularies, sizes
        self._held: WeakValueDictionary[str, Ids] = WeakValueDictionary()

    @classmethod
    @abstractmethod
    def read(cls, path: Path, settings: S, labelled: bool = True) -> list[E]:
        """If not `labelled`, the file needs no answers, and no example is left out."""

    @classmethod
    @abstractmethod
    def generate(cls, settings: S) -> list[E]:
        """Small made-up examples, for a run with no data."""

    @classmethod
    @abstractmethod
    def create(cls, settings: S, examples: Sequence[E], glove: Path | None) -> "Recipe[S, E]":
        """An untrained model with the vocabularies of these training examples."""

    @abstractmethod
    def parse(self, texts: Sequence[str]) -> E:
        """The example that a user typed."""

    @abstractmethod
    def tokenise(self, text: str) -> Ids: ...

    @abstractmethod
    def encode(self, example: E) -> Encoded: ...

    @abstractmethod
    def loss(self, model: torch.nn.Module, batch: Sequence[Tensor]) -> Tensor:
        """The sum over the batch. `model` may be wrapped for DDP."""

    @abstractmethod
    def measure(self, batch: Sequence[Tensor], examples: Sequence[E]) -> Scores:
        """Sums over the batch, which `totals` adds up."""

    @abstractmethod
    def answer(self, batch: Sequence[Tensor], examples: Sequence[E]) -> Iterable[Prediction]:
        """What `fastmc predict --json` prints for each example of a batch."""

    @abstractmethod
    def merit(self, scores: Scores) -> tuple[float, ...]:
        """What orders checkpoints: higher is better."""

    def ids_of(self, text: str) -> Ids:
        """`tokenise`, with one array for a text for as long as any example uses it or a view of it."""
        if (found := self._held.get(text)) is None:
            found = self._held[text] = self.tokenise(text)
        return found

    def unread(self, example: E) -> Iterable[str]:
        """Notes on the parts of an example that the model cannot see."""
        return ()

    def has_vectors(self, glove: Path) -> bool:
        """Whether the model's frozen word vectors are those of this file."""
        return False

    def for_training(self, examples: Sequence[E]) -> list[Encoded]:
        return [self.encode(example) for example in examples]

    def solved(self, scores: Scores) -> bool:
        return False

    def scores(self, totals: Scores) -> Scores:
        return {name: total / totals["weight"] for name, total in totals.items() if name != "weight"}

    def evaluate(self, examples: Sequence[E]) -> Scores:
        return self.scores(self.totals(examples))

    @property
    def device(self) -> torch.device:
        return torch.device(next(self.model.parameters()).device)

    def batches(self, encoded: Sequence[Encoded], label: str) -> Iterator[tuple[list[int], list[Tensor]]]:
        """Each batch for inference, with its examples' indices."""
        self.model.eval()
        batches = by_tokens(encoded, self.settings.batch_size, self.batch_tokens)
        with progress_bar(len(batches) > 1) as bar:
            for indices in bar.track(batches, description=label):
                yield indices, collate([encoded[index] for index in indices], self.device)

    @torch.no_grad()
    def totals(self, examples: Sequence[E], encoded: Sequence[Encoded] | None = None) -> Scores:
        encoded = [self.encode(example) for example in examples] if encoded is None else encoded
        totals: Scores = defaultdict(float, weight=sum(example.weight for example in encoded))
        for indices, batch in self.batches(encoded, "scoring"):
            for name, value in self.measure(batch, [examples[index] for index in indices]).items():
                totals[name] += value
        return dict(totals)

    @torch.no_grad()
    def predict(self, examples: Sequence[E], **decoding: Any) -> list[Prediction]:
        results: dict[int, Prediction] = {}
        for indices, batch in self.batches([self.encode(example) for example in examples], "predicting"):
            answers = self.answer(batch, [examples[index] for index in indices], **decoding)
            results.update(zip(indices, answers, strict=True))
        return [results[index] for index in range(len(examples))]
