"""Atomic writing of files, so that a failure never leaves a partial one."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL_NAME = re.compile(r"\.(.+?)(?:\.[0-9a-f]{8})?\.partial")  # an unfinished file; the group is its final name
_STREAM_FOLDER = re.compile(r"/dev|/proc/\d+/fd")  # /dev/stdout and /dev/fd/1 are streams, even if they lead to a file.


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[IO[bytes]]:
    """Open a stream whose content replaces `path` once the block ends without an error.

    The new file gets the permissions of `like`, which by default is the file that it replaces. A pipe, a device or an
    open stream cannot be replaced, so it is appended to. An OSError names `path`, not the temporary file.
    """
    try:
        is_stream = _STREAM_FOLDER.fullmatch(os.path.realpath(path.parent)) or (path.exists() and not path.is_file())
        with path.open("ab") if is_stream else _renamed_to(Path(os.path.realpath(path)), like or path) as stream:
            yield stream
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def _renamed_to(path: Path, like: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # Two writers must not share a file.
    inherits = like.exists()
    mode = 0o600 if inherits else 0o666  # Nobody else may open the file before it has its permissions.
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if inherits:
                _copy_permissions(like, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Not every file system can sync a folder.
        handle = os.open(path.parent, os.O_RDONLY)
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
