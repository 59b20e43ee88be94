"""Opening a text file for any reader: plain or gzipped, in UTF-8 or in UTF-16 with a byte-order mark.

Every format limits its size, which `limit` gives in bytes after decompression.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

MIB = 2**20
MAX_LINE_CHARACTERS = MIB
MAX_LINES = 20_000_000
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # `surrogateescape` turns undecodable bytes into surrogates.
_ENCODING_BY_BOM = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def malformed(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}")


def excerpt(text: str) -> str:
    """Quote a user's text, shortened to fit in a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def read_text(path: Path, limit: int) -> str:
    with _opened(path, limit) as stream:
        return _checked(path, 1, stream.read())


def read_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank, without its line ending."""
    with _opened(path, limit) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > MAX_LINE_CHARACTERS:
                raise malformed(path, number, f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
            line = line.lstrip("\ufeff")  # Files joined by `cat` have byte-order marks in the middle.
            if line.strip():
                yield number, _checked(path, number, line)


def _checked(path: Path, first_line: int, text: str) -> str:
    if found := _NOT_TEXT.search(text):
        cause = "has a NUL character" if found[0] == "\0" else "not UTF-8 text"
        raise malformed(path, first_line + text.count("\n", 0, found.start()), f"{cause}: save it as plain UTF-8")
    return text


@contextmanager
def _opened(path: Path, limit: int) -> Iterator[IO[str]]:
    with ExitStack() as stack:
        try:
            if path.is_file() and path.stat().st_size > limit:
                raise _too_large(path, limit)
            stream: Any = stack.enter_context(path.open("rb"))
            if not stream.seekable():  # A pipe can be read only once, and we read twice.
                stream = io.BytesIO(b"".join(_chunks(path, stream, limit)))
            if _head(stream) == b"\x1f\x8b":
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            # This first pass refuses an oversized file before any time goes into parsing it.
            if sum(max(chunk.count(b"\n"), chunk.count(b"\r")) for chunk in _chunks(path, stream, limit)) > MAX_LINES:
                raise ValueError(f"{path}: more than the limit of {MAX_LINES:,} lines")
            encoding = _ENCODING_BY_BOM.get(_head(stream), "utf-8-sig")
            yield stack.enter_context(io.TextIOWrapper(stream, encoding, errors="surrogateescape"))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path}: the gzip file is damaged or cut short ({error})") from None
        except UnicodeError as error:
            raise ValueError(f"{path}: the UTF-16 text is damaged ({error})") from None


def _head(stream: IO[bytes]) -> bytes:
    """Return the first two bytes, which identify gzip and UTF-16, and rewind the stream."""
    stream.seek(0)
    head = stream.read(2)
    stream.seek(0)
    return head


def _chunks(path: Path, stream: IO[bytes], limit: int) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(MIB):
        size += len(chunk)
        if size > limit:
            raise _too_large(path, limit)
        yield chunk


def _too_large(path: Path, limit: int) -> ValueError:
    return ValueError(f"{path}: larger than this format's limit of {limit // MIB:,} MiB of text")
