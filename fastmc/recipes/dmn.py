"""The recipe that trains a DMN on bAbI stories."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.models.dmn import DMN, INITS, DMNOutput
from fastmc.recipes import generated
from fastmc.recipes.batches import Encoded, Ids, ids
from fastmc.recipes.readers.babi import MAX_SENTENCE_CHARACTERS, Story, read_babi
from fastmc.recipes.recipe import Prediction, Recipe, Scores
from fastmc.recipes.settings import REVISION, Settings, setting
from fastmc.recipes.text import PADDING, UNKNOWN, Vocabulary, fold, most_common, sentences, words


@dataclasses.dataclass(frozen=True, kw_only=True)
class DMNSettings(Settings):
    variant: str = setting("the original network (dmn) or its successor (dmn+)", choices=("dmn", "dmn+"))
    supervised: bool = setting("train the gates on the supporting facts, with an end-of-passes fact")
    passes: int = setting("the maximum number of passes over the facts", low=1, high=100)
    init: str = setting("the initial weights: matching learns sooner, and glorot finds longer chains", choices=INITS)
    gate_gain: float = setting(
        "the initial scale of dmn+'s gate logits: higher learns sooner, but amplifies rounding errors", high=100
    )
    max_facts: int = setting("read only this many sentences, from the end of a story", low=1)
    stop_at: float = setting("stop once validation accuracy reaches this percentage; above 100 turns this off")


PUBLISHED = DMNSettings(
    epochs=256,
    patience=20,
    batch_size=128,
    learning_rate=0.001,
    schedule="constant",
    weight_decay=0.0,
    clip=5.0,
    averaging=0.0,
    dropout=0.1,
    hidden_size=80,
    seed=0,
    revision=REVISION,
    variant="dmn+",
    supervised=False,
    passes=3,
    init="matching",
    gate_gain=0.5,
    max_facts=70,
    stop_at=100.0,
)
SMALL = dataclasses.replace(
    PUBLISHED,
    hidden_size=48,
    batch_size=64,
    learning_rate=0.003,
    weight_decay=0.05,
    clip=1.0,
    averaging=0.98,
    dropout=0.05,
    epochs=100,
    gate_gain=3.5,
    stop_at=98.5,
)


class DMNRecipe(Recipe[DMNSettings, Story]):
    name = "dmn"
    summary = "answer questions on short stories"
    presets: ClassVar[Mapping[str, Any]] = {"published": PUBLISHED, "small": SMALL}
    model: DMN

    def __init__(self, settings: DMNSettings, vocabularies: Mapping[str, list[str]], sizes: Mapping[str, int]) -> None:
        super().__init__(settings, vocabularies, sizes)
        self.words, self.answers = Vocabulary(vocabularies["words"]), Vocabulary(vocabularies["answers"])
        self.model = DMN(
            len(self.words),
            len(self.answers),
            hidden_size=settings.hidden_size,
            passes=settings.passes,
            variant=settings.variant,
            answer_length=sizes["answer_length"],
            end_of_passes=settings.supervised,
            dropout=settings.dropout,
            init=settings.init,
        )

    @classmethod
    def read(cls, path: Path, settings: DMNSettings, labelled: bool = True) -> list[Story]:
        return read_babi(path, labelled)

    @classmethod
    def generate(cls, settings: DMNSettings) -> list[Story]:
        return generated.stories()

    @classmethod
    def create(cls, settings: DMNSettings, examples: Sequence[Story], glove: Path | None) -> "DMNRecipe":
        texts = dict.fromkeys(text for story in examples for text in (*story.facts, story.question))
        vocabularies = {
            "words": [
                PADDING,
                UNKNOWN,
                *most_common(word for text in texts for word in words(text, settings.syllables)),
            ],
            "answers": [PADDING, UNKNOWN, *most_common(fold(word) for story in examples for word in story.answer)],
        }
        recipe = cls(settings, vocabularies, {"answer_length": max(len(story.answer) for story in examples)})
        if settings.variant == "dmn+":
            torch.nn.init.constant_(recipe.model.memory.gate_out.weight, settings.gate_gain / settings.hidden_size**0.5)
        return recipe

    def parse(self, texts: Sequence[str]) -> Story:
        # A single text ends with its question. A question that is given as its own text is never split.
        *story, question = texts if len(texts) > 1 else sentences(texts[0])
        facts, question = [fact for text in story for fact in sentences(text)], question.strip()
        if not facts or not question:
            raise ValueError('give a story and then a question, such as "Mary went to the garden." "Where is Mary?"')
        if max(map(len, [*facts, question])) > MAX_SENTENCE_CHARACTERS:
            raise ValueError(f"a sentence is longer than the limit of {MAX_SENTENCE_CHARACTERS:,} characters")
        return Story(facts, question)

    def unread(self, example: Story) -> Iterator[str]:
        limit = self.settings.max_facts + 1  # The question counts as a sentence too.
        return self.words.unread([*example.facts, example.question], limit, "sentences", self.settings.syllables)

    def tokenise(self, text: str) -> Ids:
        return ids(self.words.ids(words(text, self.settings.syllables)))

    def encode(self, example: Story) -> Encoded:
        dropped = max(0, len(example.facts) - self.settings.max_facts)
        story = tuple(map(self.ids_of, example.facts[dropped:]))
        supports = [index + 1 - dropped for index in example.supports if index >= dropped]
        answer = self.answers.ids(map(fold, example.answer))
        return Encoded((story, self.ids_of(example.question), ids(answer), ids(supports)), len(story))

    def for_training(self, examples: Sequence[Story]) -> list[Encoded]:
        if self.settings.supervised and not any(story.supports for story in examples):
            raise ValueError("--supervised needs supporting facts, but no question lists any after its answer")
        return super().for_training(examples)

    def loss(self, model: torch.nn.Module, batch: Sequence[Tensor]) -> Tensor:
        story, question, answer, supports = batch
        if not self.settings.supervised:
            return self._answer_loss(model(story, question), answer)
        count = (supports != 0).sum(1)
        output = model(story, question, passes=count.masked_fill(count == 0, self.settings.passes))
        return self._answer_loss(output, answer) + self.model.gate_loss(output.gate_logits, story, supports).sum()

    def measure(self, batch: Sequence[Tensor], examples: Sequence[Story]) -> Scores:
        output = self.model(*batch[:2])
        answers = zip(self._decode(output), examples, strict=True)
        right = sum(answer == [fold(word) for word in story.answer] for answer, story in answers)
        return {"accuracy": 100.0 * right, "loss": self._answer_loss(output, batch[2]).item()}

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return scores["accuracy"], -scores["loss"]

    def solved(self, scores: Scores) -> bool:
        return scores["accuracy"] >= self.settings.stop_at

    def answer(self, batch: Sequence[Tensor], examples: Sequence[Story]) -> Iterator[Prediction]:
        output, original = self.model(*batch[:2]), self.settings.variant == "dmn"
        rows = zip(examples, self._decode(output), output.gate_logits.cpu(), output.passes.tolist(), strict=True)
        for story, answer, logits, passes in rows:
            facts = list(story.facts[-self.settings.max_facts :])
            if original and len(facts) == 1:  # The original DMN takes the words of a single sentence as its facts.
                facts = list(words(facts[0], self.settings.syllables))
            columns = list(range(len(facts)))
            if self.settings.supervised:
                facts, columns = [*facts, "(end of passes)"], [*columns, -1]
            logits = logits[: passes + 1, columns]  # The pass that chose to stop is shown too.
            gates = logits.sigmoid() if original and not self.settings.supervised else logits.softmax(1)
            yield {"answer": ",".join(answer), "facts": facts, "gates": gates.tolist()}

    def _answer_loss(self, output: DMNOutput, answer: Tensor) -> Tensor:
        target = F.pad(answer, (0, self.model.answer_length - answer.shape[1]))  # The padding id ends an answer.
        return F.cross_entropy(output.answer_logits.flatten(0, 1), target.flatten(), reduction="sum")

    def _decode(self, output: DMNOutput) -> list[list[str]]:
        """Return each answer's most likely words, up to the first padding id."""
        rows = ([*row, 0] for row in output.answer_logits.argmax(2).tolist())
        return [[self.answers.tokens[index] for index in row[: row.index(0)]] for row in rows]
