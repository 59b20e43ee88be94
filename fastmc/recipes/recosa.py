"""The recipe that trains ReCoSa on dialogues."""

import dataclasses
import importlib.util
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.models.recosa import ReCoSa
from fastmc.recipes import generated, metrics
from fastmc.recipes.batches import Encoded, Ids, ids
from fastmc.recipes.console import say
from fastmc.recipes.readers.dialogues import Exchange, read_dialogues
from fastmc.recipes.recipe import Prediction, Recipe, Scores
from fastmc.recipes.settings import REVISION, Settings, setting
from fastmc.recipes.text import PADDING, UNKNOWN, Vocabulary, detokenise, most_common, spaced_words, words

END = "<end>"
_RANKS = (1, 3, 5)  # the values of K in precision, recall and F1 at K


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReCoSaSettings(Settings):
    heads: int = setting("the number of attention heads", low=1, high=256)
    head_size: int = setting("the width of a head; 0 means --hidden-size / --heads, rounded up", high=8192)
    blocks: int = setting("the number of Transformer blocks in the encoder, and also in the decoder", low=1, high=100)
    feedforward_size: int = setting("the width inside feed-forward layers", low=1, high=65536)
    vocab_size: int = setting("the number of most frequent words in the vocabulary", low=1)
    max_turns: int = setting("read only this many turns, from the end of a context", low=1)
    max_words: int = setting("read and write at most this many tokens of a turn", low=1, high=10_000)


PUBLISHED = ReCoSaSettings(
    epochs=20,
    patience=3,
    batch_size=32,
    learning_rate=0.0001,
    schedule="constant",
    weight_decay=0.0,
    clip=5.0,
    averaging=0.0,
    dropout=0.1,
    hidden_size=512,
    seed=0,
    revision=REVISION,
    heads=8,
    head_size=0,
    blocks=6,
    feedforward_size=2048,
    vocab_size=20_000,
    max_turns=15,
    max_words=50,
)
SMALL = dataclasses.replace(
    PUBLISHED,
    epochs=2,
    patience=0,
    batch_size=64,
    learning_rate=0.004,
    schedule="linear",
    weight_decay=0.05,
    dropout=0.0,
    hidden_size=64,
    heads=4,
    blocks=1,
    feedforward_size=256,
    vocab_size=4000,
    max_turns=4,
    max_words=40,
)


class ReCoSaRecipe(Recipe[ReCoSaSettings, Exchange]):
    name = "recosa"
    summary = "write a dialogue's next turn"
    presets: ClassVar[Mapping[str, Any]] = {"published": PUBLISHED, "small": SMALL}
    model: ReCoSa

    def __init__(
        self, settings: ReCoSaSettings, vocabularies: Mapping[str, list[str]], sizes: Mapping[str, int]
    ) -> None:
        super().__init__(settings, vocabularies, sizes)
        self.words = Vocabulary(vocabularies["words"])
        options = {name: getattr(settings, name) for name in ("hidden_size", "heads", "blocks", "feedforward_size")}
        options |= {"head_size": settings.head_size or None, "dropout": settings.dropout}
        self.model = ReCoSa(len(self.words), end_id=self.words.index[END], skip_padding=True, **options)

    @classmethod
    def read(cls, path: Path, settings: ReCoSaSettings, labelled: bool = True) -> list[Exchange]:
        return read_dialogues(path, labelled, settings.revision)

    @classmethod
    def generate(cls, settings: ReCoSaSettings) -> list[Exchange]:
        return generated.dialogues()

    @classmethod
    def create(cls, settings: ReCoSaSettings, examples: Sequence[Exchange], glove: Path | None) -> "ReCoSaRecipe":
        turns = dict.fromkeys(turn for example in examples for turn in (*example.context, example.response))
        tokens = (word for turn in turns for word in spaced_words(turn, settings.syllables))
        known = most_common(tokens, settings.vocab_size)
        return cls(settings, {"words": [PADDING, UNKNOWN, END, *known]}, {})

    def parse(self, texts: Sequence[str]) -> Exchange:
        return Exchange([text.strip() for text in texts if text.strip()])

    def unread(self, example: Exchange) -> Iterator[str]:
        return self.words.unread(example.context, self.settings.max_turns, "turns", self.settings.syllables)

    def tokenise(self, text: str) -> Ids:
        return ids(self.words.ids(spaced_words(text, self.settings.syllables)[: self.settings.max_words]))

    def encode(self, example: Exchange) -> Encoded:
        context = tuple(map(self.ids_of, example.context[-self.settings.max_turns :]))
        response = [*self.ids_of(example.response).tolist(), self.model.end_id][: self.settings.max_words]
        return Encoded((context, ids(response)), length=len(response), weight=len(response))

    def for_training(self, examples: Sequence[Exchange]) -> list[Encoded]:
        # A batch holds responses of similar length. Dividing its loss by its own number of tokens would give the
        # tokens of short responses more weight, so every example gets the mean length as its weight.
        encoded = super().for_training(examples)
        mean = float(np.mean([example.weight for example in encoded]))
        return [example._replace(weight=mean) for example in encoded]

    def loss(self, model: torch.nn.Module, batch: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(model(*batch).flatten(0, 1), batch[1].flatten(), ignore_index=0, reduction="sum")

    def measure(self, batch: Sequence[Tensor], examples: Sequence[Exchange]) -> Scores:
        return {"loss": self.loss(self.model, batch).item()}

    def scores(self, totals: Scores) -> Scores:
        return {"perplexity": math.exp(min(totals["loss"] / totals["weight"], 700))}  # `exp` overflows above 709.

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return (-scores["perplexity"],)

    def evaluate(self, examples: Sequence[Exchange], **decoding: Any) -> Scores:
        scores, responses = super().evaluate(examples), self.respond(examples, **decoding)
        responses = [[token for token in response if token != " "] for response in responses]
        if importlib.util.find_spec("sacrebleu"):
            references = [words(example.response, self.settings.syllables) for example in examples]
            scores["bleu"] = metrics.bleu(responses, references)
        else:
            say("BLEU is left out, since it needs sacrebleu: pip install sacrebleu")
        scores |= {f"distinct_{n}": metrics.distinct(responses, n) for n in (1, 2)}
        return scores | self._ranking_scores([example for example in examples if example.relevant])

    def respond(self, examples: Sequence[Exchange], **decoding: Any) -> list[list[str]]:
        """Generate the tokens of a response to each example."""
        responses: list[list[str]] = [[] for _ in examples]
        for indices, (context, _) in self.batches([self.encode(example) for example in examples], "responding"):
            for index, row in zip(indices, self._generate(context, decoding).tolist(), strict=True):
                responses[index] = self._tokens(row)
        return responses

    def answer(self, batch: Sequence[Tensor], examples: Sequence[Exchange], **decoding: Any) -> Iterator[Prediction]:
        responses = self._generate(batch[0], decoding)
        relevance = self.model.relevance(batch[0], responses).tolist()
        for example, row, shares in zip(examples, responses.tolist(), relevance, strict=True):
            turns = list(example.context[-self.settings.max_turns :])
            response = detokenise(self._tokens(row), self.settings.syllables)
            yield {"response": response, "turns": turns, "relevance": shares[: len(turns)]}

    def _generate(self, context: Tensor, decoding: Mapping[str, Any]) -> Tensor:
        unknown = self.words.index[UNKNOWN]
        return self.model.generate(context, max_length=self.settings.max_words, exclude=[unknown], **decoding)

    def _tokens(self, row: list[int]) -> list[str]:
        return [self.words.tokens[index] for index in row if index not in (0, self.model.end_id)]

    @torch.no_grad()
    def _ranking_scores(self, examples: Sequence[Exchange]) -> Scores:
        """Score two rankings of the turns against the supporting facts: the model's relevance, and recency.

        The last turn is the question, and is not ranked.
        """
        scores: Scores = defaultdict(float)
        for indices, batch in self.batches([self.encode(example) for example in examples], "ranking"):
            for index, row in zip(indices, self.model.relevance(*batch).tolist(), strict=True):
                context, relevant = examples[index].context, set(examples[index].relevant)
                unread = [-1.0] * (len(context) - self.settings.max_turns)  # Turns that were cut off rank last.
                rankings = {"": [*unread, *row][: len(context) - 1], "recent_": list(range(len(context) - 1))}
                for prefix, ranking in rankings.items():
                    for k in _RANKS:
                        for name, value in metrics.at_k(ranking, relevant, k).items():
                            scores[prefix + name] += value
        return {name: total / len(examples) for name, total in scores.items()}
