"""JSON files whose errors, of syntax or of structure, name a line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fastmc.recipes.readers.files import MIB, malformed, read_text

MAX_BYTES = 256 * MIB
MAX_DEPTH = 32
T = TypeVar("T")
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", float: "a number", bool: "a boolean"}
_SEPARATORS = re.compile(r"[\s,:]*")


@dataclass(frozen=True)
class Node:
    """A value and its place in a file."""

    value: Any
    path: Path
    text: str
    keys: tuple[str | int, ...] = ()

    def __getitem__(self, key: str) -> "Node":
        if key not in self.expect(dict):
            raise self.error(f'has no "{key}"')
        return Node(self.value[key], self.path, self.text, (*self.keys, key))

    def items(self) -> list["Node"]:
        return [Node(item, self.path, self.text, (*self.keys, index)) for index, item in enumerate(self.expect(list))]

    def expect(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            raise self.error(f"is {_KINDS.get(type(self.value), 'null')}, but must be {_KINDS[kind]}")
        return self.value

    def error(self, cause: str) -> ValueError:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).lstrip(".")
        return malformed(self.path, self.text.count("\n", 0, self._offset()) + 1, f"{name or 'the top level'} {cause}")

    def _offset(self) -> int:
        def skip(offset: int) -> int:
            found = _SEPARATORS.match(self.text, offset)
            return found.end() if found else offset

        def take(offset: int) -> tuple[Any, int]:
            value, end = json.JSONDecoder().raw_decode(self.text, offset)
            return value, skip(end)

        offset = skip(0)
        for key in self.keys:
            offset = skip(offset + 1)
            if isinstance(key, int):
                for _ in range(key):
                    _, offset = take(offset)
            else:
                name, offset = take(offset)
                while name != key:
                    name, offset = take(take(offset)[1])
        return offset


def read_json(path: Path) -> Node:
    text = read_text(path, MAX_BYTES)
    too_deep = ValueError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise malformed(
            path, error.lineno, f"not valid JSON, or cut short: {error.msg}, column {error.colno}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except RecursionError:
        raise too_deep from None
    level = [[value]]
    for _ in range(MAX_DEPTH + 1):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, (dict, list))]  # type: ignore[misc]
    if level:
        raise too_deep
    return Node(value, path, text)
