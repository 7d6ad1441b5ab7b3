"""A small problem that runs the kernel of the sparse steps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lsqfront.nonlinear import NonlinearProblem
from lsqfront.requests import SolveRequest


def samples() -> Iterator[SolveRequest]:
    yield SolveRequest(NonlinearProblem("sinh(x) - 1, diff(x)", {"x": np.full(2500, 0.5)}))
