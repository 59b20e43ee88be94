"""The recipe that trains BiDAF on SQuAD or cloze questions, scores it, and turns its outputs into answers."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fastmc.models.bidaf import INITS, BiDAF, BiDAFOutput
from fastmc.recipes import generated, metrics
from fastmc.recipes.batches import Encoded, Ids, collate, ids, padded
from fastmc.recipes.console import say
from fastmc.recipes.readers.cloze import ENTITY, read_cloze
from fastmc.recipes.readers.glove import MAX_WIDTH, read_glove
from fastmc.recipes.readers.squad import Question, read_squad
from fastmc.recipes.recipe import Prediction, Recipe, Scores
from fastmc.recipes.settings import REVISION, Settings, setting
from fastmc.recipes.text import PADDING, UNKNOWN, Vocabulary, fold, most_common, spans, words


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiDAFSettings(Settings):
    head: str = setting("span for SQuAD, or cloze for CNN/DailyMail questions", choices=("span", "cloze"))
    cell: str = setting("the kind of recurrent layer", choices=("lstm", "gru"))
    words: bool = setting("use word embeddings")
    chars: bool = setting("use the character CNN")
    c2q: bool = setting("use context-to-query attention")
    q2c: bool = setting("use query-to-context attention")
    vocab_size: int = setting("the vocabulary's size: the commonest words, or the first ones in --glove", low=1)
    unknown_vectors: int = setting("the number of vectors onto which unknown words are hashed", low=1, high=2**20)
    word_size: int = setting("the width of word vectors, unless --glove sets it", low=1, high=MAX_WIDTH)
    char_filters: int = setting("the number of filters in the character CNN", low=1, high=8192)
    max_chars: int = setting("the number of characters read from each word", low=1, high=100)
    max_words: int = setting("training cuts a passage after this many tokens; scoring reads all of it", low=1)
    max_answer: int = setting("the longest answer to predict, in tokens", low=1)
    init: str = setting(
        "the initial weights; with matching, equal words attend to each other", choices=INITS, default="torch"
    )


PUBLISHED = BiDAFSettings(
    epochs=12,
    patience=0,
    batch_size=60,
    learning_rate=0.001,
    schedule="constant",
    weight_decay=0.0,
    clip=5.0,
    averaging=0.999,
    dropout=0.2,
    hidden_size=100,
    seed=0,
    revision=REVISION,
    head="span",
    cell="lstm",
    words=True,
    chars=True,
    c2q=True,
    q2c=True,
    vocab_size=400_000,
    unknown_vectors=1,
    word_size=100,
    char_filters=100,
    max_chars=16,
    max_words=2000,
    max_answer=30,
)
SMALL = dataclasses.replace(
    PUBLISHED,
    epochs=4,
    batch_size=32,
    learning_rate=0.004,
    schedule="linear",
    averaging=0.0,
    dropout=0.1,
    hidden_size=32,
    vocab_size=10_000,
    unknown_vectors=4096,
    word_size=48,
    char_filters=16,
    max_chars=7,
    max_words=250,
    max_answer=15,
)
# For about 15,000 questions with GloVe vectors, on a CPU.
MEDIUM = dataclasses.replace(
    SMALL,
    epochs=16,
    learning_rate=0.003,
    weight_decay=0.05,
    averaging=0.998,
    dropout=0.25,
    hidden_size=64,
    vocab_size=110_000,
    init="matching",
)
_MAX_QUESTION_TOKENS = 200
# A tokenised text is a table with a row for each token. Its columns are the token's start and end in characters,
# its word id, and its character ids.
_START, _END, _WORD, _CHARS = 0, 1, 2, slice(3, None)


class BiDAFRecipe(Recipe[BiDAFSettings, Question]):
    name = "bidaf"
    summary = "find answers in a passage"
    presets: ClassVar[Mapping[str, Any]] = {"published": PUBLISHED, "small": SMALL, "medium": MEDIUM}
    batch_tokens = 8192
    model: BiDAF

    def __init__(
        self, settings: BiDAFSettings, vocabularies: Mapping[str, list[str]], sizes: Mapping[str, int]
    ) -> None:
        super().__init__(settings, vocabularies, sizes)
        self.words, self.chars = Vocabulary(vocabularies["words"]), Vocabulary(vocabularies["chars"])
        shared = ("hidden_size", "char_filters", "cell", "head", "words", "chars", "c2q", "q2c", "dropout", "init")
        options = {name: getattr(settings, name) for name in shared}
        rows = len(self.words) + settings.unknown_vectors
        self.model = BiDAF(rows, len(self.chars), word_size=sizes["word_size"], **options)
        if self.model.word_embedding is not None:
            self.model.word_embedding.requires_grad_(not sizes["frozen_words"])
        self._token = functools.lru_cache(maxsize=2**16)(self._token_ids)

    @classmethod
    def read(cls, path: Path, settings: BiDAFSettings, labelled: bool = True) -> list[Question]:
        return read_cloze(path, labelled) if settings.head == "cloze" else read_squad(path, labelled, settings.revision)

    @classmethod
    def generate(cls, settings: BiDAFSettings) -> list[Question]:
        return generated.questions(cloze=settings.head == "cloze")

    @classmethod
    def create(cls, settings: BiDAFSettings, examples: Sequence[Question], glove: Path | None) -> "BiDAFRecipe":
        if glove and not settings.words:
            raise ValueError("--glove gives word vectors, but --no-words turns them off")
        texts = dict.fromkeys(text for example in examples for text in (example.passage, example.question))
        vectors = read_glove(glove, settings.vocab_size) if glove else {}
        tokens = (word for text in texts for word in words(text, settings.syllables))
        known = list(vectors) or most_common(tokens, settings.vocab_size)
        chars = most_common("".join(texts), 10_000)
        sizes = {"word_size": len(vectors[known[0]]) if glove else settings.word_size, "frozen_words": int(bool(glove))}
        recipe = cls(settings, {"words": [PADDING, UNKNOWN, *known], "chars": [PADDING, UNKNOWN, *chars]}, sizes)
        if vectors and recipe.model.word_embedding is not None:
            given, weight = torch.from_numpy(np.stack(list(vectors.values()))), recipe.model.word_embedding.weight
            weight *= given.square().mean().sqrt()  # unknown words get random vectors of the same size
            weight[2 : 2 + len(given)] = given
        return recipe

    def has_vectors(self, glove: Path) -> bool:
        if self.model.word_embedding is None or not self.sizes["frozen_words"]:
            return False
        vectors, known = read_glove(glove, self.settings.vocab_size), self.words.tokens[2:]
        stored = self.model.word_embedding.weight[2 : 2 + len(known)].cpu().numpy()
        return vectors.keys() == set(known) and np.array_equal([vectors[word] for word in known], stored)

    def parse(self, texts: Sequence[str]) -> Question:
        passage, question = " ".join(texts[:-1]), texts[-1].strip()  # Offsets count in the passage as it was given.
        if not passage.strip() or not question:
            raise ValueError("give a passage and then a question, as two texts")
        if self.settings.head == "cloze" and not ENTITY.search(passage):
            raise ValueError("a cloze model chooses among @entity0, @entity1 and so on, but the passage has none")
        return Question(passage, question)

    def tokenise(self, text: str) -> Ids:
        places = spans(text, self.settings.syllables)
        return np.hstack([ids(places), padded([self._token(text[start:end]) for start, end in places])])

    def encode(self, example: Question, limit: int | None = None) -> Encoded:
        """The model's four inputs, then the answer's first and last token, then a cloze passage's candidate ids.

        `limit` cuts the passage after that many tokens.
        """
        passage, question = self.ids_of(example.passage), self.ids_of(example.question)[:_MAX_QUESTION_TOKENS]
        first = int(np.searchsorted(passage[:, _END], example.start, "right"))
        last = int(np.searchsorted(passage[:, _START], example.start + len("".join(example.answers[:1])))) - 1
        context, context_chars = passage[:limit, _WORD], passage[:limit, _CHARS]
        query, query_chars = question[:, _WORD], question[:, _CHARS]
        target: tuple[Ids, ...] = (ids([first, max(first, last)]),)
        if self.settings.head == "cloze":
            candidates: dict[str, int] = {}
            tokens = (example.passage[start:end] for start, end in passage[:limit, [_START, _END]].tolist())
            target += (ids([candidates.setdefault(t, len(candidates) + 1) if ENTITY.match(t) else 0 for t in tokens]),)
        return Encoded((context, query, context_chars, query_chars, *target), len(context))

    def for_training(self, examples: Sequence[Question]) -> list[Encoded]:
        encoded = [self.encode(example, self.settings.max_words) for example in examples]
        usable = [example for example in encoded if example.arrays[4][1] < example.length]
        if not usable:
            raise ValueError(f"every answer lies past --max-words {self.settings.max_words}")
        if len(usable) < len(encoded):
            say(f"Skipped {len(encoded) - len(usable):,} questions whose answer lies past --max-words.")
        return usable

    def loss(self, model: torch.nn.Module, batch: Sequence[Tensor]) -> Tensor:
        output: BiDAFOutput = model(*batch[:4])
        first, last = batch[4].split(1, 1)
        if output.end is None:
            return -self._candidate_scores(output, batch[5]).gather(1, batch[5].gather(1, first) - 1).sum()
        return -(output.start.gather(1, first) + output.end.gather(1, last)).sum()

    def measure(self, batch: Sequence[Tensor], examples: Sequence[Question]) -> Scores:
        found = zip(self.answer(batch, examples), examples, strict=True)
        answers = [(prediction["answer"], example) for prediction, example in found]
        if self.settings.head == "cloze":
            return {"accuracy": 100.0 * sum(text == example.answers[0] for text, example in answers)}
        syllables = self.settings.syllables
        scores = [metrics.answer_scores(text, example.answers, example.passage, syllables) for text, example in answers]
        return {"exact_match": sum(match for match, _ in scores), "f1": sum(f1 for _, f1 in scores)}

    def merit(self, scores: Scores) -> tuple[float, ...]:
        return (scores["accuracy" if self.settings.head == "cloze" else "f1"],)

    def answer(self, batch: Sequence[Tensor], examples: Sequence[Question]) -> Iterator[Prediction]:
        output: BiDAFOutput = self.model(*batch[:4])
        if output.end is None:  # The cloze head answers with the best candidate's likeliest mention.
            log_scores, best = self._candidate_scores(output, batch[5]).max(1)
            firsts = lasts = output.start.masked_fill(batch[5] != best[:, None] + 1, -torch.inf).argmax(1)
        else:
            firsts, lasts = self.model.best_span(output.start, output.end, max_length=self.settings.max_answer)
            log_scores = (output.start.gather(1, firsts[:, None]) + output.end.gather(1, lasts[:, None])).squeeze(1)
        columns = firsts.tolist(), lasts.tolist(), log_scores.exp().tolist()
        for example, first, last, score in zip(examples, *columns, strict=True):
            tokens = self.ids_of(example.passage)
            start, end = int(tokens[first, _START]), int(tokens[last, _END])
            yield {"answer": example.passage[start:end], "start": start, "end": end, "score": score}

    @torch.no_grad()
    def attention(self, example: Question) -> Tensor:
        """Each passage token's weights [T,J] on the question's tokens."""
        batch = collate([self.encode(example)], self.device)
        weights: Tensor = self.model.eval()(*batch[:4], need_weights=True).weights[0]
        return weights

    def _candidate_scores(self, output: BiDAFOutput, mentions: Tensor) -> Tensor:
        return self.model.candidate_scores(output.start, mentions, int(mentions.max()))

    def _token_ids(self, token: str) -> Ids:
        """A token's word id, and then those of its characters."""
        # An unknown word's id is a hash of its spelling, so it gets the same vector in the question and the passage.
        word = fold(token)
        unknown = len(self.words) + zlib.crc32(word.encode(errors="replace")) % self.settings.unknown_vectors
        return ids([self.words.index.get(word, unknown), *self.chars.ids(token[: self.settings.max_chars])])
