"""What a server refuses, checked before anything of the declared size is made."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from lsqfront.errors import ProblemError
from lsqfront.limits import Inequality, NormLimit
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.ops import Operator
from lsqfront.parts import Equality, Term
from lsqfront.problem import Problem
from lsqfront_server.shortage import BYTES_PER_ROW, NoRoomError

MAX_MESSAGE_BYTES = 8 << 20
MAX_RESPONSE_BYTES = 64 << 20
"""For an answer that is not streamed."""
MAX_NESTING = 32
"""Operators within operators."""
MAX_PARTS = 50_000
"""Messages within one request: a term with a sparse matrix has about eight."""
JOB_MEMORY_SHARE = 0.7
"""Of the memory that a worker has; the rest is for its libraries and the front end."""
ROWS_PER_UNKNOWN = 16
VECTORS_PER_SOLVE = 3
"""No method holds fewer vectors of the size of x."""


@dataclass(frozen=True)
class Limits:
    """The limits that a worker needs to know."""

    unknowns: int
    memory_bytes: int
    """For one worker: its job, and whatever it keeps of earlier ones."""
    cache_bytes: int
    """For the factors and bases that one worker keeps."""
    memory_setting: str = "--memory-mb"
    """Where `memory_bytes` comes from."""

    def require_unknowns(self, count: int) -> None:
        if count > self.unknowns:
            raise ProblemError(
                f"The request declares a size of {count}; this server's limit is "
                f"{self.unknowns} unknowns (--max-unknowns)."
            )

    def inspect(self, part: Any) -> None:
        """Checks the sizes that only decoding reveals, before the next part builds on them."""
        if isinstance(part, Operator):
            rows, columns = part.shape
            self.require_unknowns(max(columns, rows // ROWS_PER_UNKNOWN))
            self._require_memory(max(rows, columns))
        elif isinstance(part, Term | Equality):
            target = part.right_hand_side
            if target is not None and target.ndim == 0:
                raise ProblemError("The right-hand side needs an entry for each row, not a scalar.")
        elif isinstance(part, Inequality):
            for name in part.DATA:
                _require_entries(part, name, {1, part.G.shape[0]})
        elif isinstance(part, NormLimit):
            _require_entries(part, "centre", {part.F.shape[0]})
        elif isinstance(part, Problem | NonlinearProblem):
            self.require_unknowns(math.prod(part.x_shape))
            self._require_memory(math.prod(part.x_shape), VECTORS_PER_SOLVE)

    def _require_memory(self, size: int, vectors: int = 1) -> None:
        if 8 * vectors * size > self.memory_bytes:
            message = f"Its vectors alone need {8 * vectors * size >> 20} MiB."
            raise NoRoomError(message, BYTES_PER_ROW * size)


def _require_entries(limit: Inequality | NormLimit, name: str, sizes: set[int]) -> None:
    """A server repeats no numbers for its client, or a short request could fill its memory."""
    values = getattr(limit, name)
    if values is not None and values.size not in sizes:
        allowed = " or ".join(map(str, sorted(sizes)))
        raise ProblemError(f"{name} has {values.size} entries; it needs {allowed}.")
