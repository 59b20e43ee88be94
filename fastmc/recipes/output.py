"""Atomic writing of files, so that a failure never leaves a partial one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

PARTIAL_NAME = re.compile(r"\.(.+?)(?:\.\w{8})?\.partial")  # an unfinished write; the group is its final name
_STREAM_FOLDER = re.compile(r"/dev|/proc/\d+/fd")  # /dev/stdout and /dev/fd/1 are streams, even if they lead to a file.


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a stream whose content replaces `path` once the block ends without an error.

    A pipe, a device or an open stream cannot be replaced, so it is appended to.
    """
    is_stream = _STREAM_FOLDER.fullmatch(os.path.realpath(path.parent)) or (path.exists() and not path.is_file())
    with nullcontext(path) if is_stream else renamed_to(path, path) as target, target.open("ab") as stream:
        yield stream


@contextmanager
def renamed_to(path: Path, like: Path) -> Iterator[Path]:
    """Yield an empty file that replaces `path` once the block ends without an error.

    It then has the permissions of `like`, or the usual ones if that does not exist. An OSError names `path`.
    """
    target = Path(os.path.realpath(path))
    try:
        # A folder of its own hides the file until it has its permissions, and holds a library's temporary files too.
        with TemporaryDirectory(".partial", f".{target.name}.", target.parent) as folder:
            (usual := Path(folder, "usual")).touch()
            (partial := Path(folder, "new")).touch()
            yield partial
            _sync(partial)
            _copy_permissions(like if like.exists() else usual, partial)
            partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    with suppress(OSError):  # Not every file system can sync a folder.
        _sync(target.parent)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    with suppress(OSError):  # Only a member may give a file to a group, and only root may give it to another user.
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with suppress(OSError):  # Some file systems have no permissions.
        shutil.copystat(source, target)  # Unlike `copymode`, this also copies an access control list.
        os.utime(target)
