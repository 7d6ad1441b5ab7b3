"""A seeded problem for each linear method, and its answer by NumPy or SciPy."""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import nnls

import lsqfront as lf
from lsqfront import ops


class Case(NamedTuple):
    problem: lf.Problem
    method: str | None
    weights: dict

    def run(self, solver, weights=None, **options):
        """The solution, whatever its status."""
        try:
            return solver.solve(
                self.problem, weights or self.weights, **{"method": self.method, **options}
            )
        except lf.SolveError as failure:
            return failure.solution


def posed(A, *penalties, bounds=None, row_weights=None):
    b = np.random.default_rng(1).standard_normal(A.shape[0])
    terms = {f"p{k}": lf.Term(penalty) for k, penalty in enumerate(penalties)}
    return lf.Problem({"fit": lf.Term(A, b, row_weights=row_weights), **terms}, bounds=bounds)


def scattered(rows, columns, each=6):
    rng = np.random.default_rng(0)
    places = np.arange(rows).repeat(each), rng.integers(0, columns, rows * each)
    return sp.csr_array((rng.standard_normal(rows * each), places), shape=(rows, columns))


def blurred(**settings):
    kernel = np.random.default_rng(0).random((3, 3))
    return posed(ops.Convolution((18, 18), kernel), ops.GridDifferences((18, 18)), **settings)


def masked(smooth, **settings):
    size = smooth.shape[1]
    known = np.random.default_rng(0).random(size) < 0.3
    return posed(ops.Identity(size), smooth, row_weights=known, **settings)


def scanned():
    ends = np.random.default_rng(0).uniform(0, 16, (2, 120, 2))
    return posed(ops.Rays((16, 16), *ends), ops.GridDifferences((16, 16)), ops.Identity(256))


def dense(rows, columns, **settings):
    A = np.random.default_rng(0).standard_normal((rows, columns))
    return posed(A, ops.Identity(columns), **settings)


GRID, POSITIVE = ops.GridDifferences((20, 20)), (0, np.inf)
UNEVEN = sp.diags_array(np.geomspace(1, 1e3, 620))
ITERATIVE = {
    "cg": Case(blurred(), "cg", {"p0": 0.01}),
    "cgls": Case(posed(scattered(150, 300)), "cgls", {"fit": 1.0}),
    "lsqr": Case(posed(scattered(300, 150)), "lsqr", {"fit": 1.0}),
    "lsmr": Case(posed(scattered(150, 300)), "lsmr", {"fit": 1.0}),
    "lanczos": Case(scanned(), "lanczos", {"p0": 1.0, "p1": 1.0}),
    "exact fit": Case(
        posed(scattered(100, 300), ops.Differences(300, 1)), "lanczos", {"fit": np.inf}
    ),
    "ridge": Case(posed(scattered(900, 620), ops.Identity(620)), "ridge", {"p0": 1e-3}),
    "uneven ridge": Case(
        posed(UNEVEN @ scattered(620, 1500), ops.Identity(1500)), "ridge", {"p0": 0.1}
    ),
    "multigrid": Case(masked(GRID), "multigrid", {"p0": 1.0}),
    "channels": Case(masked(ops.Channels(GRID, 2)), "channels", {"p0": 1.0}),
    "descent": Case(blurred(bounds=POSITIVE), "active-set", {"p0": 0.01}),
    "springs": Case(masked(GRID, bounds=POSITIVE), "active-set", {"p0": 1.0}),
    "ridge path": Case(dense(60, 40, bounds=POSITIVE), "active-set", {"p0": 0.01}),
    "interior-point": Case(blurred(bounds=POSITIVE), "interior-point", {"p0": 1e-3}),
}
LAPLACIAN = GRID.to_sparse()
DIRECT = {
    **{
        method: Case(dense(60, 40), method, {"p0": 0.1})
        for method in ("dense", "spectral", "ridge", "cholesky", "least-norm", "kkt", "qr")
    },
    "levelled": Case(posed(LAPLACIAN, LAPLACIAN.T @ LAPLACIAN), "levelled", {"p0": 0.1}),
    "banded": Case(masked(ops.Differences(300, 2)), "banded", {"p0": 0.1}),
    "dct": Case(posed(ops.Identity(400), GRID), "dct", {"p0": 0.1}),
}


def rows_of(problem, name):
    """√W A and √W b, dense."""
    term = problem.terms[name]
    A = term.A.to_sparse().toarray()
    roots = np.ones(len(A)) if term.row_weights is None else np.sqrt(term.row_weights * 1.0)
    return roots[:, None] * A, roots * (0.0 if term.b is None else term.b)


def expected(case, weights=None):
    return _expected(case.problem, tuple((weights or case.weights).items()))


@cache
def _expected(problem, given):
    weights = problem.default_weights | dict(given)
    if weights["fit"] == np.inf:
        (C, d), (D, _) = rows_of(problem, "fit"), rows_of(problem, "p0")
        saddle = np.block([[D.T @ D, C.T], [C, np.zeros((len(C), len(C)))]])
        return np.linalg.solve(saddle, np.r_[np.zeros(problem.size), d])[: problem.size]
    pairs = [[np.sqrt(w) * part for part in rows_of(problem, k)] for k, w in weights.items()]
    A, b = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    if problem.bounds is not None:
        return nnls(A, b)[0]
    if problem.size > 1000:  # A wide ridge, by its small side.
        fit, data = pairs[0]
        return fit.T @ np.linalg.solve(fit @ fit.T + weights["p0"] * np.eye(len(fit)), data)
    return np.linalg.lstsq(A, b)[0]


def true_error(solution, x):
    return np.linalg.norm(solution.x.ravel() - x) / np.linalg.norm(x)
