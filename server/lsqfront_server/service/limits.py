"""What a server refuses, checked before anything of the declared size is made."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.ops import Operator
from lsqfront.problem import Equality, Problem, Term

MAX_MESSAGE_BYTES = 8 << 20
MAX_RESPONSE_BYTES = 64 << 20
"""For an answer that is not streamed."""
MAX_NESTING = 32
"""Operators within operators."""
MAX_PARTS = 50_000
"""Messages within one request: a term with a sparse matrix has about eight."""
JOB_MEMORY_SHARE = 0.7
"""Of the memory that a worker has; the rest is for its caches and libraries."""
ROWS_PER_UNKNOWN = 16
VECTORS_PER_SOLVE = 3
"""No method holds fewer vectors of the size of x."""


@dataclass(frozen=True)
class Limits:
    """The limits that a worker needs to know."""

    unknowns: int
    memory_bytes: int
    """For one job."""
    cache_bytes: int
    """For the factors and bases that one worker keeps."""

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
            target = part.b if isinstance(part, Term) else part.d
            if target is not None and target.ndim == 0:
                raise ProblemError("The right-hand side needs an entry for each row, not a scalar.")
        elif isinstance(part, Problem | NonlinearProblem):
            self.require_unknowns(math.prod(part.x_shape))
            self._require_memory(math.prod(part.x_shape) * VECTORS_PER_SOLVE)

    def _require_memory(self, numbers: int) -> None:
        if 8 * numbers > self.memory_bytes:
            raise ProblemError(
                f"The problem needs at least {8 * numbers >> 20} MiB; this server's limit for "
                f"one job is {self.memory_bytes >> 20} MiB (--memory-mb)."
            )
