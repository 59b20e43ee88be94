"""The DMN on bAbI stories."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmc.models.dmn import DMN, INITS, DMNOutput
from fastmc.recipes import generated
from fastmc.recipes.batches import Encoded, collate, ids, table
from fastmc.recipes.readers.babi import Story, read_babi
from fastmc.recipes.recipe import Recipe, Scores
from fastmc.recipes.settings import Settings, setting
from fastmc.recipes.text import PADDING, UNKNOWN, Vocabulary, fold, most_common, words


@dataclasses.dataclass(frozen=True, kw_only=True)
class DMNSettings(Settings):
    variant: str = setting("the original network or its successor", choices=("dmn", "dmn+"))
    supervised: bool = setting("train the gates on the supporting facts, with an end-of-passes fact")
    passes: int = setting("the most passes over the facts", low=1, high=100)
    init: str = setting("how the weights start: matching learns sooner, glorot finds longer chains", choices=INITS)
    gate_gain: float = setting("how sharp dmn+'s gates start: more learns sooner, but amplifies rounding", high=100)
    max_facts: int = setting("read only a story's last sentences", low=1)
    stop_at: float = setting("stop once validation accuracy reaches this; above 100 never does")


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


class Reading(NamedTuple):
    answer: list[str]
    facts: list[str]
    gates: list[list[float]]  # [pass][fact]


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
    def read(cls, path: Path, settings: DMNSettings) -> list[Story]:
        return read_babi(path)

    @classmethod
    def generate(cls, settings: DMNSettings) -> list[Story]:
        return generated.stories()

    @classmethod
    def create(cls, settings: DMNSettings, examples: Sequence[Story], glove: Path | None) -> "DMNRecipe":
        if settings.supervised and not any(story.supports for story in examples):
            raise ValueError("--supervised needs supporting facts, but no question lists any after its answer")
        sentences = dict.fromkeys(sentence for story in examples for sentence in (*story.facts, story.question))
        vocabularies = {
            "words": [PADDING, UNKNOWN, *most_common(word for sentence in sentences for word in words(sentence))],
            "answers": [PADDING, UNKNOWN, *most_common(fold(word) for story in examples for word in story.answer)],
        }
        recipe = cls(settings, vocabularies, {"answer_length": max(len(story.answer) for story in examples)})
        if settings.variant == "dmn+":
            torch.nn.init.constant_(recipe.model.memory.gate_out.weight, settings.gate_gain / settings.hidden_size**0.5)
        return recipe

    def encode(self, example: Story) -> Encoded:
        dropped = max(0, len(example.facts) - self.settings.max_facts)
        story = table([self.words.ids(words(fact)) for fact in example.facts[dropped:]])
        supports = [index + 1 - dropped for index in example.supports if index >= dropped]
        question, answer = self.words.ids(words(example.question)), self.answers.ids(map(fold, example.answer))
        return Encoded((story, ids(question), ids(answer), ids(supports)), len(story))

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

    @torch.no_grad()
    def predict(self, story: Story) -> Reading:
        output = self.model.eval()(*collate([self.encode(story)], self.device)[:2])
        facts, original = list(story.facts[-self.settings.max_facts :]), self.settings.variant == "dmn"
        if original and len(facts) == 1:
            facts = list(words(facts[0]))
        columns = list(range(len(facts)))
        if self.settings.supervised:
            facts, columns = [*facts, "(end of passes)"], [*columns, -1]
        logits = output.gate_logits[0, : int(output.passes) + 1, columns]  # the pass that chose to stop is shown too
        gates = logits.sigmoid() if original and not self.settings.supervised else logits.softmax(1)
        return Reading(self._decode(output)[0], facts, gates.tolist())

    def _answer_loss(self, output: DMNOutput, answer: Tensor) -> Tensor:
        target = F.pad(answer, (0, self.model.answer_length - answer.shape[1]))  # padding is the end of the answer
        return F.cross_entropy(output.answer_logits.flatten(0, 1), target.flatten(), reduction="sum")

    def _decode(self, output: DMNOutput) -> list[list[str]]:
        rows = ([*row, 0] for row in output.answer_logits.argmax(2).tolist())
        return [[self.answers.tokens[index] for index in row[: row.index(0)]] for row in rows]
