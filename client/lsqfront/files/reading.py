"""What the readers share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lsqfront.errors import ProblemError


def suffix(path: Path) -> str:
    """The file's format, in lower case: ".mtx" for both a.mtx and a.MTX.gz."""
    name = path.name.lower()
    return ".mtx" if name.endswith((".mtx.gz", ".mtx.bz2")) else Path(name).suffix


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
        raise ProblemError(f"{path} cannot be read as {suffix(path)}: {error}") from error
