"""Splitting text in any script into tokens and sentences, and mapping tokens to ids."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
PADDING, UNKNOWN = "<pad>", "<unk>"  # No token can equal these, since a bracket is a token of its own.


@functools.cache
def _token_pattern() -> re.Pattern[str]:
    """Match a cloze marker, a word, or any other single character. The pattern is slow to build, so it is cached."""
    # Combining marks belong to the character before them, but \w does not match them.
    marks = "".join(c for c in map(chr, range(0x300, 0x10000)) if unicodedata.category(c)[0] == "M")
    return re.compile(rf"@(?:entity\d+|placeholder)\b|(?:[^\W{_UNSPACED}][{marks}]*)+|\S[{marks}]*")


def spans(text: str) -> list[tuple[int, int]]:
    """Return the character offsets at which each token starts and ends."""
    return [found.span() for found in _token_pattern().finditer(text)]


@functools.lru_cache(maxsize=2**18)
def fold(token: str) -> str:
    """Normalise a token's case, Unicode form (NFKC) and curly quotes, so that its variants share one id."""
    return unicodedata.normalize("NFKC", token).lower().translate(_QUOTES).strip() or token


def words(text: str) -> tuple[str, ...]:
    """Split a text into normalised tokens."""
    return tuple(map(fold, _token_pattern().findall(text)))


def detokenise(tokens: Iterable[str]) -> str:
    """Join tokens into text, without spaces before punctuation, around apostrophes or in scripts that use none."""
    return re.sub(rf" (?=[.,!?;:%'{_UNSPACED}])|(?<=['{_UNSPACED}]) ", "", " ".join(tokens))


def sentences(text: str) -> list[str]:
    """Split at line ends and after a sentence's final punctuation, but not after a title such as "Dr."."""
    parts = re.split(r"(?<=[.!?])(?<!\b[DM]r\.)(?<!\bMs\.)(?<!\bMrs\.)\s+|(?<=[\u3002\uff01\uff1f])|\n", text)
    return [part.strip() for part in parts if part.strip()]


def is_unspaced(text: str) -> bool:
    """Whether more than a quarter of the text is in a script without spaces."""
    return not text.isascii() and 4 * len(re.findall(f"[{_UNSPACED}]", text)) > len(text)


def most_common(tokens: Iterable[str], limit: int | None = None) -> list[str]:
    return [token for token, _ in Counter(tokens).most_common(limit)]


class Vocabulary:
    """Maps tokens to ids. The list of tokens starts with PADDING and UNKNOWN, so an unknown token gets the id 1."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self.index = {token: number for number, token in enumerate(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def ids(self, tokens: Iterable[str]) -> list[int]:
        return [self.index.get(token, 1) for token in tokens]

    def unread(self, texts: Sequence[str], limit: int, unit: str) -> Iterator[str]:
        """Yield notes on what a model will miss if it reads the last `limit` texts, which the notes call `unit`."""
        if len(texts) > limit:
            yield f"This model reads the last {limit} {unit} of the {len(texts)}."
        if unknown := [*dict.fromkeys(word for text in texts for word in words(text) if word not in self.index)]:
            yield f"Words that this model does not know: {' '.join(unknown[:20])}"
