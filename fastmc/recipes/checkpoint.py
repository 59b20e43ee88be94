"""Writing and reading a run's folder, whose format is in `docs/files.md`.

The index, `checkpoint.json`, names the current tensor files. New tensors are written under new names, so replacing
the index switches to a new checkpoint atomically.
"""

import dataclasses
import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fastmc import __version__
from fastmc.recipes.catalog import RECIPES
from fastmc.recipes.output import PARTIAL_NAME, renamed_to, replacing
from fastmc.recipes.readers.json_file import Node, read_json
from fastmc.recipes.recipe import Recipe

FORMAT = 1
INDEX = "checkpoint.json"
LOSSES = "losses.csv"
_TENSOR_FILE = re.compile(r"(weights|state)-\d+\.safetensors")


@dataclasses.dataclass
class Progress:
    data: str  # a digest of the training and validation examples
    step: int = 0  # the number of training steps taken
    best_epoch: int = 0  # the epoch whose weights are stored, counted from 1; 0 before the first validation
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # one entry for each finished epoch


@contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Lock `folder` for one training run. Refuse it if it is in use, or if the run would overwrite earlier work."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but --out needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is training in {folder}: choose another --out") from None
        except OSError:
            pass  # Some network file systems have no locks.
        if (folder / INDEX).exists():
            # A run that failed before it stored a training step, say from too large a batch, may be overwritten.
            if not resume and Checkpoint(folder).progress.step:
                raise ValueError(f"{folder} already holds a run: add --resume to continue it, or choose another --out")
        elif taken := [path.name for path in _tensor_files(folder) if not path.stem.endswith("-0")]:
            raise ValueError(f"{folder} has {taken[0]} but no {INDEX}: choose another --out")
        elif (folder / LOSSES).exists():
            raise ValueError(f"{folder} already has a {LOSSES}: choose another --out")
        yield
    finally:
        os.close(handle)


def save(
    folder: Path, recipe: Recipe[Any, Any], progress: Progress, files: dict[str, str], **tensors: Mapping[str, Tensor]
) -> None:
    """Write a checkpoint with new `weights` or `state` tensors, or both.

    `files` maps those two kinds to the current file names, and is updated in place. A kind that is not given keeps
    its file.
    """
    names = files | {kind: f"{kind}-{progress.step}.safetensors" for kind in tensors}
    index = {
        "format": FORMAT,
        "fastmc": __version__,
        "model": recipe.name,
        "files": dict(sorted(names.items())),
        "settings": dataclasses.asdict(recipe.settings),
        "sizes": recipe.sizes,
        "progress": vars(progress),
        "vocabularies": recipe.vocabularies,
    }
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in index.items())
    try:
        for kind, values in tensors.items():
            _write_tensors(folder / names[kind], values, like=folder / files.get(kind, names[kind]))
        _write(folder / INDEX, f"{{\n{lines}\n}}\n".encode())
    except (OSError, MemoryError, RuntimeError):
        prune(folder, files)  # The previous checkpoint stays valid, and the new files' space is freed.
        raise
    files |= names
    prune(folder, files)


def prune(folder: Path, files: Mapping[str, str]) -> None:
    """Delete the files of earlier, or unfinished, checkpoints."""
    for path in [*folder.iterdir()]:
        is_unfinished = (found := PARTIAL_NAME.fullmatch(path.name)) and _is_run_name(found[1])
        if is_unfinished or (_TENSOR_FILE.fullmatch(path.name) and path.name not in files.values()):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def is_run_file(path: Path) -> bool:
    """Whether `path` has a name that a run uses, in a folder that holds a run."""
    return _is_run_name(path.name) and (path.parent / INDEX).exists()


def _is_run_name(name: str) -> bool:
    return name in (INDEX, LOSSES) or bool(_TENSOR_FILE.fullmatch(name))


def read_losses(folder: Path, last_step: int) -> dict[int, float]:
    """Read the loss of each training step up to `last_step`, ignoring lines that are cut short or damaged."""
    text = (folder / LOSSES).read_text(errors="replace") if (folder / LOSSES).exists() else ""
    rows = re.findall(r"^(\d{1,18}),(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)\n", text, re.MULTILINE)
    return {int(step): float(loss) for step, loss in rows if int(step) <= last_step}


def write_losses(folder: Path, losses: Mapping[int, float]) -> None:
    rows = "".join(f"{step},{loss!r}\n" for step, loss in losses.items())
    _write(folder / LOSSES, f"step,loss\n{rows}".encode())


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as stream:
        stream.write(content)


def _write_tensors(path: Path, tensors: Mapping[str, Tensor], like: Path) -> None:
    """Write float32 tensors, in a file with the permissions of `like`."""
    on_cpu = {name: x.detach().to("cpu", torch.float32).contiguous() for name, x in tensors.items()}
    with renamed_to(path, like) as partial:
        try:
            safetensors.torch.save_file(on_cpu, partial)
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None


def _tensor_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _TENSOR_FILE.fullmatch(path.name)]


class Checkpoint:
    """A stored run, checked as it is read. `kind` is its recipe's class."""

    def __init__(self, folder: Path) -> None:
        if not (folder / INDEX).is_file():
            raise ValueError(f"{folder} has no {INDEX}: give the folder that `fastmc train --out` wrote")
        self.folder, self._index = folder, read_json(folder / INDEX)
        version, name = self._index["format"], self._index["model"]
        if version.expect(int) != FORMAT:
            advice = ": upgrade fastmc" * (version.value > FORMAT)
            raise version.error(f"is {version.value}, but fastmc {__version__} reads format {FORMAT}{advice}")
        if name.expect(str) not in RECIPES:
            raise name.error(f"is {name.value!r}, but must be one of {tuple(RECIPES)}")
        self.kind = RECIPES[name.value]
        self.settings = _read_settings(type(self.kind.presets["published"]), self._index["settings"])
        self.files = {kind: self._file_name(kind) for kind in ("weights", "state")}
        progress = self._index["progress"]
        history = [self._epoch(entry) for entry in progress["history"].items()]
        step, best_epoch = progress["step"].expect(int), progress["best_epoch"].expect(int)
        if step < 0 or not min(1, len(history)) <= best_epoch <= len(history):
            raise progress.error("has a step or best_epoch that does not fit its history")
        self.progress = Progress(progress["data"].expect(str), step, best_epoch, history)

    def recipe(self, device: torch.device) -> Recipe[Any, Any]:
        """Build the recipe, with the weights of the best validation in its model."""
        lists, sizes = self._index["vocabularies"], self._index["sizes"]
        arguments = (
            self.settings,
            {name: [token.expect(str) for token in lists[name].items()] for name in lists.expect(dict)},
            {name: sizes[name].expect(int) for name in sizes.expect(dict)},
        )
        try:
            with torch.device("meta"):  # A damaged index must not make us allocate a huge model.
                recipe = self.kind(*arguments)
        except (KeyError, ValueError, RuntimeError, TypeError) as error:
            raise ValueError(f"{self.folder / INDEX} does not describe a model: {error!r}") from None
        recipe.model.load_state_dict(self.tensors("weights", recipe.model.state_dict()), assign=True)
        recipe.model.to(device)
        return recipe

    def tensors(self, kind: str, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Load the "weights" or "state" file, which must have the names and shapes of the tensors in `like`."""
        path, tensors = self._read(kind)
        for name in sorted({*tensors, *like}):
            found, needed = (tuple(group[name].shape) if name in group else "nothing" for group in (tensors, like))
            if found != needed:
                raise ValueError(f"{path} does not fit {INDEX}: for {name} it has {found}, but needs {needed}")
        return {name: tensor.to(like[name].dtype, copy=True) for name, tensor in tensors.items()}

    def _read(self, kind: str) -> tuple[Path, dict[str, Tensor]]:
        """Load a tensor file. If training has replaced it since the index was read, load its replacement."""
        while True:
            path = self.folder / self.files[kind]
            try:
                return path, safetensors.torch.load_file(path)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or cut short ({error})") from None
            except (FileNotFoundError, RuntimeError):  # Torch reopens the file, and raises RuntimeError if it is gone.
                newer = Checkpoint(self.folder)
                if newer.files[kind] == path.name:
                    raise
                self.files, self.progress = newer.files, newer.progress

    def _file_name(self, kind: str) -> str:
        name = self._index["files"][kind]
        if not _TENSOR_FILE.fullmatch(name.expect(str)):
            raise name.error(f"must be a name like {kind}-100.safetensors")
        return name.expect(str)

    @staticmethod
    def _epoch(entry: Node) -> dict[str, Any]:
        scores = entry["valid"]
        valid = {name: scores[name].expect(float) for name in scores.expect(dict)}
        return {"loss": entry["loss"].expect(float), "valid": valid}


def _read_settings(kind: Any, node: Node) -> Any:
    """Build the settings dataclass `kind`. A setting that is newer than the checkpoint takes its default."""
    stored = node.expect(dict)
    fields = (
        field for field in dataclasses.fields(kind) if field.name in stored or field.default is dataclasses.MISSING
    )
    values = {field.name: node[field.name].value for field in fields}
    try:
        return kind(**values)
    except ValueError as error:
        raise node.error(f"is wrong: {error}") from None
