"""Minimisers of large problems by SciPy, refined with residuals in extended precision."""

from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import cg, splu

EXTENDED = np.longdouble
IS_EXTENDED = np.finfo(EXTENDED).eps < 1e-18
ACCURACY = 1e-12
"""A hundredth of the least `tol` that the tests ask for."""
DENSE_UP_TO = 2500


class Objective:
    """One term, ‖Ax − b‖² with row weights. `b` has a column for each right-hand side."""

    def __init__(self, A, b=None, row_weights=None):
        self.A = sp.csr_array(A).astype(EXTENDED)
        rows = self.A.shape[0]
        self.b = np.zeros((rows, 1)) if b is None else np.reshape(b, (rows, -1))
        self.row_weights = np.ones(rows) if row_weights is None else row_weights * 1.0

    @cached_property
    def gram(self):
        A = self.A.astype(float)
        weighted = sp.diags_array(self.row_weights) @ A
        if A.nnz > 0.05 * np.prod(A.shape):
            A, weighted = A.toarray(), weighted.toarray()
        return sp.csr_array(A.T @ weighted)

    def descent(self, x):
        return self.A.T @ (self.row_weights[:, None] * (self.b - self.A @ x))

    def cost(self, x):
        return float(np.sum(self.row_weights @ (self.A @ x - self.b) ** 2))

    def least_known_cost(self, x):
        """Below this, the error in the reference's x may show in the cost."""
        sizes = abs(self.A) @ abs(x)
        return float(np.sum(self.row_weights @ (1e3 * ACCURACY * sizes) ** 2))

    def on(self, basis):
        """The same term, for the coefficients of x in a basis."""
        return Objective(self.A @ basis, self.b, self.row_weights)


def minimiser(terms, equalities=(), iterate=False):
    """x and the multipliers, for (weight, `Objective`) pairs and independent equalities.

    `iterate` suits a well-conditioned problem, with no equalities, whose factor would be slow.
    """
    size = terms[0][1].A.shape[1]
    columns = max(part.b.shape[1] for part in (*(term for _, term in terms), *equalities))
    C = sp.vstack([sp.csr_array((0, size)), *(rows.A for rows in equalities)], format="csr")
    d = np.vstack([np.zeros((0, columns)), *(rows.b + np.zeros(columns) for rows in equalities)])
    hessian = sum(weight * term.gram for weight, term in terms)
    scale = hessian.diagonal().max()
    if equalities:
        solve = _factored(sp.block_array([[hessian / scale, C.T], [C, None]]).astype(float))
    else:
        solve = _iterated(hessian / scale) if iterate else _factored(hessian / scale, True)
    x, z = np.zeros((size, columns), EXTENDED), np.zeros(d.shape, EXTENDED)
    for _ in range(30):
        descent = sum(weight * term.descent(x) for weight, term in terms) / scale - C.T @ z
        step = solve(np.vstack([descent, d - C @ x]).astype(float))
        x, z = x + step[:size], z + step[size:]
        if np.all(np.linalg.norm(step[:size], axis=0) <= ACCURACY * np.linalg.norm(x, axis=0)):
            return x, z
    raise ArithmeticError("The reference did not converge; the problem is too hard for it.")


def bounded_minimiser(terms, equalities, lower, upper, guess):
    """Pivots from the bounds that `guess` lies on, until the optimality conditions hold."""
    sides = (guess >= upper) * 1 - (guess <= lower)
    for _ in range(50):
        held = np.flatnonzero(sides)
        rows = sp.eye_array(sides.size, format="csr")[held]
        pins = [Objective(rows, np.where(sides > 0, upper, lower)[held])] if held.size else []
        x, z = minimiser(terms, [*pins, *equalities])
        following = np.where(sides, sides, (x[:, 0] > upper) * 1 - (x[:, 0] < lower))
        following[held[sides[held] * z[: held.size, 0] < 0]] = 0
        if np.array_equal(following, sides):
            return x
        sides = following
    raise ArithmeticError("The reference did not settle on a set of bounds.")


def _factored(matrix, is_definite=False):
    size = matrix.shape[0]
    if size <= DENSE_UP_TO and matrix.nnz > 30 * size:
        factors = scipy.linalg.lu_factor(matrix.toarray())
        return lambda residual: scipy.linalg.lu_solve(factors, residual)
    symmetric = {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": 0.0,
        "options": {"SymmetricMode": True},
    }
    return splu(sp.csc_array(matrix), **(symmetric if is_definite else {})).solve


def _iterated(matrix):
    jacobi = sp.diags_array(1 / matrix.diagonal())

    def solve(column):
        step, failure = cg(matrix, column, rtol=1e-7, M=jacobi)
        assert not failure
        return step

    return lambda residual: np.column_stack([solve(column) for column in residual.T])
