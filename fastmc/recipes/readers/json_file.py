"""Reading JSON and JSON Lines, so that an error in the syntax or in the structure names its line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fastmc.recipes.readers.files import MIB, malformed, read_text

MAX_BYTES = 256 * MIB
MAX_DEPTH = 32
T = TypeVar("T")
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", float: "a number", bool: "a boolean"}
_SEPARATORS = re.compile(r"[\s,:\ufeff]*")  # Files joined by `cat` have byte-order marks in the middle.
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Node:
    """A JSON value that knows its place in its file. Indexing, `items` and `expect` check its type."""

    value: Any
    path: Path
    text: str  # the whole file
    start: int  # the offset in `text` of the top-level value that contains this one
    keys: tuple[str | int, ...] = ()  # the keys and indices that lead from that value to this one

    def __getitem__(self, key: str) -> "Node":
        if key not in self.expect(dict):
            raise self.error(f'has no "{key}"')
        return Node(self.value[key], self.path, self.text, self.start, (*self.keys, key))

    def items(self) -> list["Node"]:
        items = enumerate(self.expect(list))
        return [Node(item, self.path, self.text, self.start, (*self.keys, index)) for index, item in items]

    def expect(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            raise self.error(f"is {_KINDS.get(type(self.value), 'null')}, but must be {_KINDS[kind]}")
        return self.value

    def error(self, cause: str) -> ValueError:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).lstrip(".")
        return malformed(self.path, self.text.count("\n", 0, self._offset()) + 1, f"{name or 'the top level'} {cause}")

    def _offset(self) -> int:
        """Find this value in the text by parsing again along `keys`. That is slow, but only an error needs it."""
        offset = self.start
        for key in self.keys:
            offset = _skip_separators(self.text, offset + 1)
            if isinstance(key, int):
                for _ in range(key):
                    _, offset = _parse_at(self.text, offset)
            else:
                name, offset = _parse_at(self.text, offset)
                while name != key:
                    name, offset = _parse_at(self.text, _parse_at(self.text, offset)[1])
        return offset


def read_json(path: Path) -> Node:
    """Read a file that must hold exactly one value."""
    values = list(read_json_values(path))
    if len(values) != 1:
        raise ValueError(f"{path}: has {len(values):,} JSON values, but must have one")
    return values[0]


def read_json_values(path: Path) -> Iterator[Node]:
    """Yield each top-level value. A JSON file has one, and a JSON Lines file has one on each line."""
    text = read_text(path, MAX_BYTES)
    too_deep = ValueError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels")
    start = _skip_separators(text, 0)
    while start < len(text):
        try:
            value, end = _parse_at(text, start)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON, or cut short: {error.msg}, column {error.colno}"
            raise malformed(path, error.lineno, cause) from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        except RecursionError:
            raise too_deep from None
        if _depth(value) > MAX_DEPTH:
            raise too_deep
        yield Node(value, path, text, start)
        start = end


def _skip_separators(text: str, offset: int) -> int:
    found = _SEPARATORS.match(text, offset)
    return found.end() if found else offset


def _parse_at(text: str, offset: int) -> tuple[Any, int]:
    """Parse the value at `offset`, and return it with the offset of the next one."""
    value, end = _DECODER.raw_decode(text, offset)
    return value, _skip_separators(text, end)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent)]
    return depth
