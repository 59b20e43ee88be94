"""Predictions from a trained run, for `fastmc.load` and for `fastmc predict`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fastmc.adapters import freeze
from fastmc.recipes.checkpoint import Checkpoint
from fastmc.recipes.console import say
from fastmc.recipes.processes import choose_device
from fastmc.recipes.readers.squad import MAX_PASSAGE_CHARACTERS
from fastmc.recipes.recipe import Prediction, Recipe

_CHUNK = 4096  # This many examples are predicted at a time, so that a large file's results are never all in memory.


class Predictor:
    """A trained run that makes predictions from text. `fastmc.load` returns one.

    Args:
        folder: The run's folder, as given to `fastmc train --out`.
        device: Where to run the model. The default is a GPU if there is one, and otherwise the CPU.
        weights: A format of `fastmc.freeze`, such as `"int8"`, to run a frozen model on the CPU.

    Attributes:
        model: The `BiDAF`, `DMN` or `ReCoSa` network, in evaluation mode, with the weights of the best validation.

    Example:
        >>> import fastmc
        >>> run = fastmc.load("runs/dmn")  # doctest: +SKIP
        >>> type(run.model).__name__  # doctest: +SKIP
        'DMN'
    """

    def __init__(self, folder: Path, device: torch.device | str | None = None, weights: str | None = None) -> None:
        saved = Checkpoint(folder)
        self.recipe = saved.recipe(choose_device("cpu" if weights is not None and device is None else device))
        if weights is not None:
            self.recipe.model = freeze(self.recipe.model, weights=weights)
        self.model: torch.nn.Module = self.recipe.model.eval()
        if not saved.progress.history:
            say(f"{folder} has not finished an epoch, so these are its untrained weights.")

    def predict(self, *texts: str, **decoding: Any) -> Prediction:
        """Answer one question, or respond to one dialogue.

        Args:
            *texts: For BiDAF and the DMN, a passage or story, and then the question. For ReCoSa, the dialogue's
                turns, with the oldest first.
            **decoding: For ReCoSa alone, `beams`, or `temperature` and `generator`, as in `ReCoSa.generate`.

        Returns:
            The dict that `fastmc predict --json` prints.

            - BiDAF gives the `answer`, its character offsets `start` and `end` in the passage, and its
              probability as `score`.
            - The DMN gives the `answer`, the `facts` that it read, and its `gates` as lists `[passes][facts]`.
            - ReCoSa gives the `response`, the `turns` that it read, and the `relevance` of each turn.

        Example:
            >>> import fastmc
            >>> run = fastmc.load("runs/dmn")  # doctest: +SKIP
            >>> run.predict("Mary went to the garden.", "Where is Mary?")["answer"]  # doctest: +SKIP
            'garden'
        """
        return next(predictions(self.recipe, [parse_texts(self.recipe, texts)], **decoding))

    def predict_many(self, examples: Iterable[Sequence[str] | Mapping[str, Any]], **decoding: Any) -> list[Prediction]:
        """Make a prediction for each of many examples, in batches.

        Args:
            examples: Each is a sequence of the texts that `predict` takes, or a mapping with a `"context"`, a
                `"question"` and optionally an `"id"`. For ReCoSa, a mapping has no question, and its context is a
                list of turns.
            **decoding: For ReCoSa alone, `beams`, or `temperature` and `generator`, as in `ReCoSa.generate`.

        Returns:
            A list of the dicts that `predict` returns, in the examples' order. A result repeats its example's `"id"`.

        Example:
            >>> import fastmc
            >>> run = fastmc.load("runs/dmn")  # doctest: +SKIP
            >>> row = {"id": "q2", "context": "John ran to the office.", "question": "Where is John?"}
            >>> results = run.predict_many([("Mary went to the garden.", "Where is Mary?"), row])  # doctest: +SKIP
            >>> [(result.get("id"), result["answer"]) for result in results]  # doctest: +SKIP
            [(None, 'garden'), ('q2', 'office')]
        """
        parsed, ids = [], []
        for index, example in enumerate(examples):
            try:
                texts = self._row_texts(example) if isinstance(example, Mapping) else example
                parsed.append(parse_texts(self.recipe, texts))
            except (TypeError, ValueError) as error:
                raise type(error)(f"example {index}: {error}") from None
            ids.append(example.get("id") if isinstance(example, Mapping) else None)
        return list(map(with_id, ids, predictions(self.recipe, parsed, **decoding)))

    def _row_texts(self, row: Mapping[str, Any]) -> list[str]:
        keys = ["context"] if self.recipe.name == "recosa" else ["context", "question"]
        if missing := [key for key in keys if key not in row]:
            raise ValueError(f'the row has no "{missing[0]}"')
        return [text for key in keys for text in (row[key] if isinstance(row[key], (list, tuple)) else [row[key]])]


def parse_texts(recipe: Recipe[Any, Any], texts: Sequence[str]) -> Any:
    """Check the texts that a user gave, and turn them into one of the recipe's examples."""
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError('the texts must be separate strings, such as ("Mary went home.", "Where is Mary?")')
    if sum(map(len, texts)) > MAX_PASSAGE_CHARACTERS:
        raise ValueError(f"the text is longer than the limit of {MAX_PASSAGE_CHARACTERS:,} characters")
    if not any(text.strip() for text in texts):
        raise ValueError("the text is empty")
    return recipe.parse(texts)


def predictions(recipe: Recipe[Any, Any], examples: Sequence[Any], **decoding: Any) -> Iterator[Prediction]:
    """Yield a prediction for each of the recipe's examples, in order."""
    if decoding and recipe.name != "recosa":
        raise ValueError(f"{next(iter(decoding))} is for recosa, but this is a {recipe.name} run")
    for start in range(0, len(examples), _CHUNK):
        yield from recipe.predict(examples[start : start + _CHUNK], **decoding)


def with_id(example_id: Any, prediction: Prediction) -> Prediction:
    """Put the example's id, if it has one, in front of its prediction."""
    return prediction if example_id in (None, "") else {"id": example_id, **prediction}
