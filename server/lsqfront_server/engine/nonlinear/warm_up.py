"""Small problems that between them run the kernels of the sparse steps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lsqfront.nonlinear import NonlinearProblem
from lsqfront.requests import SolveRequest


def samples() -> Iterator[SolveRequest]:
    chain = "sinh(x) - 1, diff(x, axis=0)"
    coupled = "sinh(x) - 1, norm(1 + diff(x, axis=0), axis=1) - sqrt(3)"
    for formula, shape in (coupled, (2500, 3)), ("sinh(x) + x[0] - 1", (300,)), (chain, (2500,)):
        yield SolveRequest(NonlinearProblem(formula, {"x": np.full(shape, 0.5)}))
