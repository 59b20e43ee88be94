"""What `fastmc.load` returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fastmc.recipes.checkpoint import Checkpoint
from fastmc.recipes.console import say
from fastmc.recipes.processes import choose_device
from fastmc.recipes.readers.squad import MAX_PASSAGE_CHARACTERS
from fastmc.recipes.recipe import Prediction

_CHUNK = 4096  # Examples are sorted into batches this many at a time, so that a file's predictions are not all held.


class Predictor:
    """A trained run. `model` is its network, with the weights of the best validation, in evaluation mode."""

    def __init__(self, folder: Path, device: torch.device | str | None = None) -> None:
        saved = Checkpoint(folder)
        self.recipe = saved.recipe(choose_device(device))
        self.model: torch.nn.Module = self.recipe.model.eval()
        if not saved.progress.history:
            say(f"{folder} has not finished an epoch, so these are its untrained weights.")

    def predict(self, *texts: str, **decoding: Any) -> Prediction:
        """Answer a passage or story and then a question, or respond to a dialogue's turns.

        The result is what `fastmc predict --json` prints. ReCoSa takes `beams`, or `temperature` and `generator`.
        """
        return next(self.stream([self.example(texts)], **decoding))

    def predict_many(self, examples: Iterable[Sequence[str] | Mapping[str, Any]], **decoding: Any) -> list[Prediction]:
        """`predict` for each example, in batches and in the order given.

        An example is the texts that `predict` takes, or a row with a "context", a "question" unless it is
        a dialogue, and perhaps an "id", which its result repeats.
        """
        parsed, names = [], []
        for index, example in enumerate(examples):
            try:
                parsed.append(self.example(self._texts(example) if isinstance(example, Mapping) else example))
            except (TypeError, ValueError) as error:
                raise type(error)(f"example {index}: {error}") from None
            names.append(example.get("id") if isinstance(example, Mapping) else None)
        return [with_id(name, result) for name, result in zip(names, self.stream(parsed, **decoding), strict=True)]

    def example(self, texts: Sequence[str]) -> Any:
        """The recipe's example for these texts."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError('the texts must be separate strings, such as ("Mary went home.", "Where is Mary?")')
        if sum(map(len, texts)) > MAX_PASSAGE_CHARACTERS:
            raise ValueError(f"the text is longer than the limit of {MAX_PASSAGE_CHARACTERS:,} characters")
        if not any(text.strip() for text in texts):
            raise ValueError("the text is empty")
        return self.recipe.parse(texts)

    def stream(self, examples: Sequence[Any], **decoding: Any) -> Iterator[Prediction]:
        """A prediction for each of the recipe's examples, in order."""
        if decoding and self.recipe.name != "recosa":
            raise ValueError(f"{next(iter(decoding))} is for recosa, but this is a {self.recipe.name} run")
        for start in range(0, len(examples), _CHUNK):
            yield from self.recipe.predict(examples[start : start + _CHUNK], **decoding)

    def _texts(self, row: Mapping[str, Any]) -> list[str]:
        keys = ["context"] if self.recipe.name == "recosa" else ["context", "question"]
        if missing := [key for key in keys if key not in row]:
            raise ValueError(f'the row has no "{missing[0]}"')
        return [text for key in keys for text in (row[key] if isinstance(row[key], (list, tuple)) else [row[key]])]


def with_id(name: Any, prediction: Prediction) -> Prediction:
    return prediction if name in (None, "") else {"id": name, **prediction}
