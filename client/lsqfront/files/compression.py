"""Text formats that the matrix collections hand out compressed."""

from __future__ import annotations

import bz2
import gzip
from pathlib import Path
from typing import IO, Any

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


def decompressed(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def plain_name(path: Path) -> Path:
    """The name that the file had before it was compressed."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path
