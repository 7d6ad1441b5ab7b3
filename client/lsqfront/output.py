"""Writing files without harm: whole or not at all, no more readable than before, and with names
that stay text."""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]
_MAKING = os.O_CREAT | os.O_TRUNC


@contextmanager
def atomic_path(path: FilePath) -> Iterator[Path]:
    """A scratch path with the same name, whose content goes to `path` if the block succeeds.

    A file keeps its owner, group and permissions, a link is followed, and a pipe or device is
    written to.
    """
    with failures_naming(path), _draft(path) as draft:
        yield draft
        with draft.open("r+b") as content:
            if _is_stream(path):
                _pour(content, path)
                return
            os.fsync(content.fileno())
        target = Path(path).resolve()
        if not target.exists():
            draft.replace(target)
        elif not _renamed_over(target, draft):
            _write_in_place(target, draft)


@contextmanager
def atomic_bytes(path: FilePath) -> Iterator[BinaryIO]:
    """As `atomic_path`, by way of memory. On a real file, NumPy and Pillow can miss a full disk."""
    with atomic_path(path) as draft:
        content = io.BytesIO()
        yield content
        draft.write_bytes(content.getbuffer())


def require_writable(path: FilePath) -> None:
    """Fails as writing a few bytes to `path` would, but changes nothing."""
    with failures_naming(path), _draft(path) as draft:
        # Some file systems keep a smaller file in its folder's entry, even when they are full.
        draft.write_bytes(bytes(4096))


@contextmanager
def failures_naming(path: FilePath) -> Iterator[None]:
    """Words a failure to write by the caller's path, where the system would name a scratch one."""
    try:
        yield
    except OSError as error:
        kind = type(OSError(error.errno, ""))
        named = kind(f"Cannot write {os.fspath(path)}: {error.strerror or error}.")
        named.errno = error.errno
        raise named from None


def spreadsheet_text(name: str) -> str:
    """A name that a spreadsheet will not take for a formula."""
    risky = name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r"))
    return f"'{name}" if risky else name


@contextmanager
def _draft(path: FilePath) -> Iterator[Path]:
    """A path in a folder that only this user can enter, beside the file that it will become."""
    if _is_stream(path):
        beside = None
        if _descriptor(path) is None and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    else:
        beside = Path(path).resolve().parent
        if not beside.is_dir():
            raise OSError(errno.ENOENT, f"the folder {beside} does not exist")
        # A rename would pass over a file's own protection.
        with suppress(FileNotFoundError):
            os.close(os.open(path, os.O_WRONLY))
    try:
        scratch = tempfile.TemporaryDirectory(dir=beside, prefix=".lsqfront-")
    except PermissionError as error:
        raise OSError(error.errno, f"{error.strerror} in the folder {beside}") from None
    with scratch as folder:
        yield Path(folder, Path(path).name)


def _is_stream(path: FilePath) -> bool:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) or _descriptor(path) is not None


def _descriptor(path: FilePath) -> int | None:
    """The open file that a name such as /dev/stdout stands for."""
    link = Path(path)
    while link.parent.resolve() != Path("/dev/fd").resolve():
        if not link.is_symlink():
            return None
        link = link.parent / link.readlink()
    return int(link.name)


def _pour(content: BinaryIO, path: FilePath) -> None:
    # Opening a redirected output anew would lose its place, and write over what it holds.
    descriptor = _descriptor(path)
    if descriptor == 1:
        sys.stdout.flush()
    with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
        shutil.copyfileobj(content, stream)


def _renamed_over(target: Path, draft: Path) -> bool:
    """False if the draft cannot be given the same access, or the file's place."""
    old, new = target.stat(), draft.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        shutil.copystat(target, draft)
        os.utime(draft)
        if _access(draft) != _access(target):
            return False
        draft.replace(target)
    except OSError:
        return False
    return True


def _access(path: Path) -> tuple[object, ...]:
    facts, attributes = path.stat(), []
    with suppress(AttributeError, OSError):  # Linux keeps access lists among these.
        attributes = sorted(os.listxattr(path))
    return facts.st_uid, facts.st_gid, facts.st_mode, attributes


def _write_in_place(target: Path, draft: Path) -> None:
    """The file grows first, so that a full disk leaves its old content."""
    draft.chmod(0o600)
    content, size = memoryview(draft.read_bytes()), target.stat().st_size
    draft.unlink()

    def opened() -> BinaryIO:
        # Linux refuses O_CREAT on another's file in a sticky folder, even where it is writable.
        return open(target, "wb", opener=lambda name, flags: os.open(name, flags & ~_MAKING))

    try:
        with opened() as file:
            file.seek(size)
            file.write(content[size:])
    except OSError:
        os.truncate(target, size)
        raise
    with opened() as file:
        file.write(content[:size])
        file.truncate(len(content))
        os.fsync(file.fileno())
