"""Scores of answers, responses and rankings, from 0 to 100."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

from fastmc.recipes.text import is_unspaced, words

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def answer_scores(
    prediction: str, answers: Sequence[str], passage: str = "", syllables: bool = True
) -> tuple[float, float]:
    """SQuAD's exact match and F1, each against its best answer.

    If `passage` is in Korean, or in a script with no spaces such as Chinese, F1 counts syllables or characters.
    """
    tokens = partial(_characters, syllables=syllables) if is_unspaced(passage, syllables) else _squad_words
    predicted, truths = tokens(prediction), [tokens(answer) for answer in answers]
    shared = [sum((Counter(predicted) & Counter(truth)).values()) for truth in truths]
    f1 = max(2 * count / max(1, len(predicted) + len(truth)) for count, truth in zip(shared, truths, strict=True))
    return 100.0 * (predicted in truths), 100 * f1


def _squad_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _characters(text: str, syllables: bool) -> list[str]:
    return [token for token in words(text, syllables) if not unicodedata.category(token[0]).startswith("P")]


def distinct(responses: Sequence[Sequence[str]], n: int) -> float:
    """Return the number of different n-grams in all the responses, as a percentage of the number of n-grams."""
    grams = [tuple(tokens[start : start + n]) for tokens in responses for start in range(len(tokens) - n + 1)]
    return 100 * len(set(grams)) / max(1, len(grams))


def bleu(responses: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> float:
    """Corpus BLEU-4 over tokens, with one reference each."""
    from sacrebleu.metrics.bleu import BLEU

    hypotheses, truths = ([" ".join(tokens) for tokens in texts] for texts in (responses, references))
    return float(BLEU(tokenize="none", force=True).corpus_score(hypotheses, [truths]).score)


def at_k(scores: Sequence[float], relevant: Collection[int], k: int) -> dict[str, float]:
    """Return the precision, recall and F1 of the `k` indices with the highest scores, or of all if there are fewer."""
    chosen = sorted(range(len(scores)), key=lambda index: -scores[index])[:k]
    hits = 100 * len(set(chosen) & set(relevant))
    return {
        f"precision_at_{k}": hits / max(1, len(chosen)),
        f"recall_at_{k}": hits / len(relevant),
        f"f1_at_{k}": 2 * hits / (len(chosen) + len(relevant)),
    }
