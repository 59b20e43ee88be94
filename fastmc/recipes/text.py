"""Tokens in any script, and vocabularies."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
PADDING, UNKNOWN = "<pad>", "<unk>"  # no token can equal these, since brackets are split off


@functools.cache
def _token() -> re.Pattern[str]:
    marks = "".join(c for c in map(chr, range(0x300, 0x10000)) if unicodedata.category(c)[0] == "M")  # not in \w
    return re.compile(rf"@(?:entity\d+|placeholder)\b|(?:[^\W{_UNSPACED}][{marks}]*)+|\S[{marks}]*")


def spans(text: str) -> list[tuple[int, int]]:
    """Where each word and punctuation mark starts and ends."""
    return [found.span() for found in _token().finditer(text)]


@functools.lru_cache(maxsize=2**18)
def fold(token: str) -> str:
    """One spelling for all cases, widths and Unicode forms."""
    return unicodedata.normalize("NFKC", token).lower().translate(_QUOTES).strip() or token


def words(text: str) -> tuple[str, ...]:
    return tuple(map(fold, _token().findall(text)))


def joined(tokens: Iterable[str]) -> str:
    """Tokens as text, with no spaces where writing has none."""
    return re.sub(rf" (?=[.,!?;:%'{_UNSPACED}])|(?<=['{_UNSPACED}]) ", "", " ".join(tokens))


def sentences(text: str) -> list[str]:
    """Split at line ends and at a sentence's last mark, but not after a title such as "Dr."."""
    parts = re.split(r"(?<=[.!?])(?<!\b[DM]r\.)(?<!\bMs\.)(?<!\bMrs\.)\s+|(?<=[\u3002\uff01\uff1f])|\n", text)
    return [part.strip() for part in parts if part.strip()]


def is_unspaced(text: str) -> bool:
    """Whether a good part of the text is in a script without spaces."""
    return not text.isascii() and 4 * len(re.findall(f"[{_UNSPACED}]", text)) > len(text)


def most_common(tokens: Iterable[str], limit: int | None = None) -> list[str]:
    return [token for token, _ in Counter(tokens).most_common(limit)]


class Vocabulary:
    """Ids for a list of tokens that starts with PADDING and UNKNOWN."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self.index = {token: number for number, token in enumerate(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def ids(self, tokens: Iterable[str]) -> list[int]:
        return [self.index.get(token, 1) for token in tokens]

    def unread(self, texts: Sequence[str], limit: int, unit: str) -> Iterator[str]:
        """Notes on what a model that reads the last `limit` texts with this vocabulary will miss."""
        if len(texts) > limit:
            yield f"This model reads the last {limit} {unit} of the {len(texts)}."
        if unknown := [*dict.fromkeys(word for text in texts for word in words(text) if word not in self.index)]:
            yield f"Words that this model does not know: {' '.join(unknown[:20])}"
