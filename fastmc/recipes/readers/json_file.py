"""JSON files whose errors, of syntax or of structure, name a line."""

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
    """A value and its place in a file."""

    value: Any
    path: Path
    text: str
    start: int  # where in the text its top-level value starts
    keys: tuple[str | int, ...] = ()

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
        offset = self.start
        for key in self.keys:
            offset = _skip(self.text, offset + 1)
            if isinstance(key, int):
                for _ in range(key):
                    _, offset = _take(self.text, offset)
            else:
                name, offset = _take(self.text, offset)
                while name != key:
                    name, offset = _take(self.text, _take(self.text, offset)[1])
        return offset


def read_json(path: Path) -> Node:
    """A file of one value."""
    values = list(read_json_values(path))
    if len(values) != 1:
        raise ValueError(f"{path}: has {len(values):,} JSON values, but must have one")
    return values[0]


def read_json_values(path: Path) -> Iterator[Node]:
    """Each top-level value: the one of a JSON file, or those of JSON Lines."""
    text = read_text(path, MAX_BYTES)
    too_deep = ValueError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels")
    start = _skip(text, 0)
    while start < len(text):
        try:
            value, end = _take(text, start)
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


def _skip(text: str, offset: int) -> int:
    found = _SEPARATORS.match(text, offset)
    return found.end() if found else offset


def _take(text: str, offset: int) -> tuple[Any, int]:
    """The value at `offset`, and where the next one starts."""
    value, end = _DECODER.raw_decode(text, offset)
    return value, _skip(text, end)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent)]
    return depth
