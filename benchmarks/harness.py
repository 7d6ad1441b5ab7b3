"""What the benchmarks share. A benchmark module has a `CASES` dict of name → function.

Each function takes a solver, connected to a started server on loopback, and yields `Row`s.
"""

import itertools
import time
from dataclasses import dataclass, replace

import numpy as np

AGREEMENT = "the error is our distance from the peer"
_NUDGES = itertools.count(1)


@dataclass
class Row:
    work: str
    peer: str
    """Says so where the peer was timed on a spread of the weights and scaled up."""
    ours_seconds: float
    peer_seconds: float
    ours_error: float | None = None
    """Against an independent solve, as is `peer_error`."""
    peer_error: float | None = None
    must: float | None = None
    """The least acceptable ratio of the peer's time to ours."""
    note: str = ""


def unseen(problem):
    """The same problem but for the last digits of a weight, so that no cache knows it."""
    name, term = list(problem.terms.items())[-1]
    weight = term.weight * (1 + next(_NUDGES) * np.finfo(float).eps)
    return problem.extended({name: replace(term, weight=weight)})


def timed(work):
    """Seconds taken, and the result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def timed_sweep(solver, problem, term, weights, keep=(), **options):
    """Total seconds, seconds to the first point, and the x of each weight in `keep`."""
    kept, first = {}, None
    start = time.perf_counter()
    for point in solver.sweep(problem, term, weights, **options):
        first = first or time.perf_counter() - start
        if not point.status.ok:
            raise RuntimeError(f"unsolved point: {point}")
        if keep and point.weights[term] in keep:
            kept[point.weights[term]] = point.x
    return time.perf_counter() - start, first, kept


def relative_error(x, reference):
    return float(np.linalg.norm(np.ravel(x) - np.ravel(reference)) / np.linalg.norm(reference))
