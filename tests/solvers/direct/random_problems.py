"""Small random problems over shape, rank, units, conditioning, weights and constraints."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from tests.solvers.direct.oracle import minimiser

WEIGHTS = [0.0, 1e-40, 1e-16, 1e-8, 1e-3, 1.0, 1e3, 1e8, 1e16, 1e30, np.inf]


@dataclass
class Case:
    problem: lf.Problem
    x: np.ndarray
    condition: float
    """Of the fit's nonzero singular values, before its units are changed."""
    magnitude: float
    description: str


@cache
def random_case(seed, is_ridge=False):
    """`is_ridge` makes the penalty the identity, and leaves out constraints."""
    rng = np.random.default_rng(seed)
    size, condition = int(rng.integers(1, 11)), 10.0 ** rng.choice([0, 1, 2, 4, 6, 8, 9.5, 11, 13])
    A, condition = _matrix(rng, int(rng.integers(1, 2 * size + 3)), size, condition)
    units = _powers(rng, size, rng.choice([0, 0, 8, 30]))
    planted = rng.standard_normal(size)
    b = A @ planted + rng.choice([0.0, 1e-8, 1.0]) * rng.standard_normal(len(A))
    magnitude = rng.choice([1.0, 1.0, 1e-12, 1e30])
    row_weights = np.ones(len(A))
    if rng.random() < 0.2:
        row_weights = 10.0 ** rng.uniform(-4, 4, len(A)) * (rng.random(len(A)) < 0.9)
    terms = {"fit": (A * units, b * magnitude, 1.0, row_weights)}

    kind = rng.choice(["none", "none", "ridge", "differences", "random"])
    if is_ridge:
        kind = "identity"
        terms["penalty"] = np.eye(size), np.zeros(size), rng.choice(WEIGHTS), np.ones(size)
    elif kind != "none" and size > 2:
        penalty = {
            "ridge": np.eye(size),
            "differences": np.diff(np.eye(size), rng.integers(1, 3), axis=0),
            "random": _matrix(rng, int(rng.integers(1, size + 3)), size, 10.0)[0],
        }[kind]
        target = rng.choice([0, 1]) * rng.standard_normal(len(penalty)) * magnitude
        terms["penalty"] = penalty * units, target, rng.choice(WEIGHTS), np.ones(len(penalty))

    rounds = [
        [(M, t, 1.0, w) for M, t, weight, w in terms.values() if weight == np.inf],
        [term for term in terms.values() if 0 < term[2] < np.inf],
    ]
    constraints = {}
    layout = sp.csr_array if rng.random() < 0.5 else np.asarray
    if rng.random() < 0.35 and not is_ridge:
        C = _integers(rng, int(rng.integers(1, size + 2)), size)
        C *= _powers(rng, len(C), rng.choice([0, 40]))[:, None]
        d = C @ rng.integers(-5, 6, size) * 2.0 ** np.round(np.log2(magnitude))
        constraints["rows"] = lf.Equality(layout(C * units), d)
        rounds.insert(0, [(C * units, d, 1.0, 1.0)])
    problem = lf.Problem(
        {name: lf.Term(layout(M), t, weight, w) for name, (M, t, weight, w) in terms.items()},
        constraints,
    )
    description = (
        f"seed {seed}: {A.shape}, condition {condition:.0e}, units {np.ptp(np.log10(units)):.0f}, "
        f"{kind} {problem.default_weights.get('penalty')}, constraints {len(constraints)}"
    )
    return Case(problem, minimiser(*filter(None, rounds)), condition, magnitude, description)


def _powers(rng, count, reach):
    return 2.0 ** rng.integers(-reach, reach + 1, count)


def _integers(rng, rows, columns):
    """A matrix of random rank that float64 holds exactly."""
    inner = rng.integers(1, min(rows, columns) + 1)
    return rng.integers(-3, 4, (rows, inner)) @ rng.integers(-3, 4, (inner, columns)) * 1.0


def _matrix(rng, rows, columns, condition):
    """A matrix and its condition number. Copies of rows and columns lower the rank exactly."""
    kind = rng.random()
    if kind < 0.15:
        return _integers(rng, rows, columns), 1e3
    shape = (rows, columns) if kind < 0.7 else rng.integers(1, [rows + 1, columns + 1])
    left, _, right = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    values = np.geomspace(1, 1 / condition, min(shape))
    core = left * values @ right
    copies = [
        rng.permutation(np.r_[:have, rng.integers(have, size=want - have)])
        for have, want in zip(shape, (rows, columns), strict=True)
    ]
    return core[np.ix_(*copies)], 1 / values[-1]
