"""How the engine and the service say that a job does not fit in its memory."""

from __future__ import annotations

import math

from lsqfront.errors import ProblemError

BYTES_PER_ROW = 64
"""What a linear solve usually takes for each unknown and each datum: eight vectors."""


class NoRoomError(ProblemError):
    """Refuses work before it allocates. The job ends as `LIMIT`."""

    def __init__(self, message: str, needed: float = 0.0, vectors: float = 0.0) -> None:
        super().__init__(message)
        self.needed = needed
        """An estimate of the bytes that would do."""
        self.vectors = vectors
        """The bytes of the problem's own vectors, which no method can do without."""


def shortage_message(needed: float, limit: int, setting: str, detail: str = "") -> str:
    """An estimate near or below the limit has proved too low, so it is raised."""
    estimate = math.ceil(max(needed, 1.5 * limit) / 2**20)
    return (
        f"The job needs an estimated {estimate} MiB of memory, but the limit is "
        f"{limit / 2**20:.{0 if limit >= 2**20 else 3}f} MiB ({setting}). {detail}"
    ).strip()
