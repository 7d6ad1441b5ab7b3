"""Writing files without harm: whole or not at all, and with names that stay text."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path with the same name, which replaces `path` once the block has succeeded."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".lsqfront-") as folder:
        scratch = Path(folder, target.name)
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(target)


def spreadsheet_text(name: str) -> str:
    """A name that a spreadsheet will not take for a formula."""
    risky = name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r"))
    return f"'{name}" if risky else name
