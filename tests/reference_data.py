"""Readers for the public reference problems. Each takes the `data` fixture's folder."""

import re
from dataclasses import dataclass

import numpy as np
import scipy.io
import scipy.sparse as sp

import lsqfront as lf

NIST_DEGREES = {
    "Norris": 1,
    "Pontius": 2,
    "NoInt1": 1,
    "NoInt2": 1,
    "Filip": 10,
    "Longley": 1,
    **{f"Wampler{number}": 5 for number in range(1, 6)},
}


def _find(folder, name):
    return next(path for path in sorted(folder.rglob(f"{name}.*")) if ".rra" not in path.suffixes)


def nist_linear(data, name):
    """The design matrix, the response, and the certified coefficients and standard errors."""
    lines = _find(data / "nist_linear", name).read_text().splitlines()
    certified = np.array([line.split()[1:] for line in lines if re.match(r"\s+B\d+\s+-?\d", line)])
    table = np.loadtxt(lines[60:])
    columns = [] if name.startswith("NoInt") else [np.ones((len(table), 1))]
    columns += [table[:, 1:] ** power for power in range(1, NIST_DEGREES[name] + 1)]
    return np.hstack(columns), table[:, 0], *certified.astype(float).T


def stored_matrix(folder, name):
    """A Matrix Market or SuiteSparse matrix, and its right-hand side or else ones."""
    path = _find(folder, name)
    if ".mat" in path.suffixes:
        stored = scipy.io.loadmat(path, simplify_cells=True)["Problem"]
        matrix, target = stored["A"], stored.get("b")
    else:
        matrix = scipy.io.mmread(path, spmatrix=False)
        target = next(map(scipy.io.mmread, folder.glob(f"{name}_*")), None)
    target = np.ones(matrix.shape[0]) if target is None else np.ravel(target)
    return sp.csr_array(matrix, dtype=float), target


@dataclass
class QuadraticProgram:
    """Minimise xᵀPx/2 + qᵀx + r, written as a least-squares problem."""

    problem: lf.Problem
    P: sp.csr_array
    q: np.ndarray
    r: float

    def objective(self, x):
        x = x[: self.q.size]
        return x @ (self.P @ x) / 2 + self.q @ x + self.r


def maros_meszaros(data, name):
    """One of Maros and Mészáros's programs, whose q must lie in the range of P.

    Each inequality row gains a bounded slack variable, after the program's own variables.
    """
    stored = scipy.io.loadmat(_find(data / "maros_meszaros", name), spmatrix=False)
    P, A = (sp.csr_array(stored[key].astype(float)) for key in "PA")
    q, r, lower, upper = (stored[key].astype(float).ravel() for key in "qrlu")
    lower, upper = np.where(lower < -1e19, -np.inf, lower), np.where(upper > 1e19, np.inf, upper)
    root, target = _square_root(P, q)

    rows = A.shape[0] - q.size
    equal = lower == upper
    slack = np.flatnonzero(~equal[:rows])
    kept = np.flatnonzero(equal | (np.arange(equal.size) < rows))
    slack_columns = -sp.eye_array(A.shape[0], format="csc")[:, slack]
    C = sp.hstack([A, slack_columns], format="csr")[kept]
    root.resize(root.shape[0], C.shape[1])
    limited = np.r_[rows : A.shape[0], slack]
    bounds = np.where(equal, -np.inf, lower)[limited], np.where(equal, np.inf, upper)[limited]
    problem = lf.Problem(
        {"cost": lf.Term(root, target)},
        {"rows": lf.Equality(C, np.where(equal, lower, 0.0)[kept])},
        bounds=bounds,
    )
    return QuadraticProgram(problem, P, q, r.item())


def _square_root(P, q):
    """F and g with FᵀF = P and Fᵀg = −q."""
    is_diagonal = P.count_nonzero() == np.count_nonzero(P.diagonal())
    if is_diagonal:
        values, vectors = P.diagonal(), sp.eye_array(q.size, format="csc")
    else:
        values, vectors = np.linalg.eigh(P.toarray())
    kept = np.flatnonzero(values > 1e-12 * values.max())
    vectors = sp.csr_array(vectors[:, kept].T)
    root = sp.diags_array(np.sqrt(values[kept])) @ vectors
    target = -(vectors @ q) / np.sqrt(values[kept])
    if not np.allclose(root.T @ target, -q):
        raise ValueError("The linear cost is outside the range of P.")
    return root.tocsr(), target
