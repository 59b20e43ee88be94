"""Splitting text in any script into tokens and sentences, and mapping tokens to ids."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Korean has spaces, but joins particles to its words, so each syllable is a token.
_HANGUL = "\u1100-\u11ff\u3131-\u318e\uac00-\ud7a3"
_HANGUL_ENDINGS = "\u1160-\u11ff"  # a syllable's vowel and last consonant, which Unicode form NFD writes separately
_KOREAN_SPACE = re.compile(f"(?<=[{_HANGUL}]) | (?=[{_HANGUL}])")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
PADDING, UNKNOWN = "<pad>", "<unk>"  # No token can equal these, since a bracket is a token of its own.


def _single(syllables: bool) -> str:
    """Return the ranges of the characters that are tokens by themselves.

    Throughout this file, `syllables` is false only for runs of revision 1, whose Korean tokens are whole words.
    """
    return _UNSPACED + _HANGUL * syllables


@functools.cache
def _token_pattern(syllables: bool) -> re.Pattern[str]:
    """Match a cloze marker, a word, or any other single character. The pattern is slow to build, so it is cached."""
    # Combining marks belong to the character before them, but \w does not match them.
    marks = "".join(c for c in map(chr, range(0x300, 0x10000)) if unicodedata.category(c)[0] == "M")
    marks += _HANGUL_ENDINGS * syllables
    return re.compile(rf"@(?:entity\d+|placeholder)\b|(?:[^\W{_single(syllables)}][{marks}]*)+|\S[{marks}]*")


def spans(text: str, syllables: bool = True) -> list[tuple[int, int]]:
    """Return the character offsets at which each token starts and ends."""
    return [found.span() for found in _token_pattern(syllables).finditer(text)]


@functools.lru_cache(maxsize=2**18)
def fold(token: str) -> str:
    """Normalise a token's case, Unicode form (NFKC) and curly quotes, so that its variants share one id."""
    return unicodedata.normalize("NFKC", token).lower().translate(_QUOTES).strip() or token


def words(text: str, syllables: bool = True) -> tuple[str, ...]:
    """Split a text into normalised tokens."""
    return tuple(map(fold, _token_pattern(syllables).findall(text)))


def spaced_words(text: str, syllables: bool = True) -> tuple[str, ...]:
    """Split a text as `words` does, but keep a space beside a Korean syllable as a token, for a model to write back."""
    parts = _KOREAN_SPACE.split(" ".join(text.split())) if syllables else [text]
    return tuple(token for part in parts for token in (" ", *words(part, syllables)))[1:]


def detokenise(tokens: Iterable[str], syllables: bool = True) -> str:
    """Join the tokens of `spaced_words`, adding no space before punctuation, or beside an apostrophe or a syllable."""
    single = _single(syllables)
    text = re.sub(rf" (?=[.,!?;:%'{single}])|(?<=['{single}]) ", "", " ".join(tokens))
    return " ".join(text.split())


def sentences(text: str) -> list[str]:
    """Split at line ends and after a sentence's final punctuation, but not after a title such as "Dr."."""
    parts = re.split(r"(?<=[.!?])(?<!\b[DM]r\.)(?<!\bMs\.)(?<!\bMrs\.)\s+|(?<=[\u3002\uff01\uff1f])|\n", text)
    return [part.strip() for part in parts if part.strip()]


def is_unspaced(text: str, syllables: bool = True) -> bool:
    """Whether more than a quarter of the text is in a script whose words no spaces mark out."""
    composed = unicodedata.normalize("NFC", text) if syllables else text
    return not text.isascii() and 4 * len(re.findall(f"[{_single(syllables)}]", composed)) > len(composed)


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

    def unread(self, texts: Sequence[str], limit: int, unit: str, syllables: bool) -> Iterator[str]:
        """Yield notes on what a model will miss if it reads the last `limit` texts, which the notes call `unit`."""
        if len(texts) > limit:
            yield f"This model reads the last {limit} {unit} of the {len(texts)}."
        tokens = dict.fromkeys(word for text in texts for word in words(text, syllables))
        if unknown := [token for token in tokens if token not in self.index]:
            yield f"Words that this model does not know: {' '.join(unknown[:20])}"
