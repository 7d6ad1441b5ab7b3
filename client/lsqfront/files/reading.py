"""What the readers share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lsqfront.errors import ProblemError
from lsqfront.files.compression import plain_name


def suffix(path: Path) -> str:
    return path.suffix.lower()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any failure to read `path` into a `ProblemError` that names the file."""
    try:
        yield
    except ProblemError as error:
        raise ProblemError(f"{path}: {error}") from None
    except ImportError:
        raise
    except Exception as error:  # The format libraries share no base class for a damaged file.
        kind = suffix(plain_name(path))
        raise ProblemError(f"{path} cannot be read as {kind}: {error}") from error
