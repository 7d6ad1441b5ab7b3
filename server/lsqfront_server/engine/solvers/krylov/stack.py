"""A problem restated as y = B⁺b, for one matrix B of any shape and rank.

B is the weighted terms, stacked. Constraints may join them where all the rows are independent, as
every row then holds exactly. Where diagonal terms only choose among the x with Cx = d, B is C.
Methods work with the Gram matrix of B's shorter side, which is nonsingular if B is merely wide.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.null_probes import NULL, row_lengths
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within, products_of, weighted_gradient
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.krylov.limits import leading_weights


def require_stackable(model: Model) -> None:
    is_wide = sum(part.rows for part in model.parts) < model.size
    if model.constraints and not (is_wide or _is_projection(model)):
        raise Unsuited("it takes constraints only beside diagonal terms, or few rows")
    require_fit(
        32 * sum(part.operator.entries for part in model.parts), model.memory_bytes, "the matrices"
    )


class Stack:
    """B, with no empty rows or columns. `tall` is B, or Bᵀ if B `is_wide`."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self.model = model
        self._weights, self._later_terms = leading_weights(model, weights)
        self._used = np.flatnonzero(self._weights).tolist()
        if not self._used or not all(model.terms[k].ridge_weight for k in self._later_terms):
            raise Unsuited("it cannot find this limit of the weights")
        self.is_projection = _is_projection(model)
        self.is_unique = self.is_projection or bool(self._later_terms)
        """Whether terms outside B fix x, whatever its rank."""
        self._stacked_terms = [] if self.is_projection else self._used
        self._parts = [*model.constraints, *(model.terms[k] for k in self._stacked_terms)]
        self._constraint_ends = np.cumsum([0, *(part.rows for part in model.constraints)])
        self._roots, self._units = self._scales()
        """What the rows and columns are multiplied by. x is `_units` times y."""
        try:
            with np.errstate(under="raise"):
                matrix = _scaled(self._stacked(), self._roots, self._units)
        except FloatingPointError:
            raise Unsuited("its entries underflow when weighted") from None
        self._rows, self._columns = _occupied(matrix, 1), _occupied(matrix, 0)
        if not self._rows.all():
            matrix = matrix[self._rows]
        if not self._columns.all():
            matrix = matrix[:, self._columns]
        self.is_wide = matrix.shape[0] < matrix.shape[1]
        if model.constraints and not (
            self.is_wide and self._rows[: self._constraint_ends[-1]].all()
        ):
            raise Unsuited("the constraints are dependent, or leave no choice")
        self.tall: Sparse = matrix
        """Dense or CSR."""
        if self.is_wide:
            self.tall = matrix.T if isinstance(matrix, np.ndarray) else matrix.T.tocsr()
        self.size = self.tall.shape[1]
        self.lengths = row_lengths(self.tall.T)
        """Of the columns of `tall`."""
        if not (self.size and 1e-60 < self.lengths.min() <= self.lengths.max() < 1e60):
            raise Unsuited("its entries are zero, or their squares leave the range of float64")
        self.needs_full_rank = bool(model.constraints)

    def balance(self) -> None:
        """Scales the columns of `tall` to a length of 1. Only at full rank does that keep x."""
        self.tall = _scaled(self.tall, np.ones(self.tall.shape[0]), 1 / self.lengths)
        if self.is_wide:
            self._roots[self._rows] /= self.lengths
        else:
            self._units[self._columns] /= self.lengths
        self.lengths, self.needs_full_rank = np.ones(self.size), True

    def target(self, rhs: RightHandSide) -> tuple[Array, Array]:
        """b, and the x for which y is zero."""
        model, origin = self.model, np.zeros(self.model.size)
        if any(np.any(rhs.terms[index]) for index in self._later_terms):
            raise Unsuited("a term that breaks ties has a right-hand side")
        sides = [*rhs.constraints, *(rhs.terms[index] for index in self._stacked_terms)]
        given = zip(self._parts, sides, strict=True)
        if self.is_projection:
            gradient, _ = weighted_gradient(products_of(model), self._weights, origin, rhs)
            origin = -gradient * self._units**2
            pieces = [-part.misfit(origin, d) for part, d in given]
        else:
            pieces = [np.zeros(part.rows) if b is None else b for part, b in given]
        return (self._roots * np.concatenate(pieces))[self._rows], origin

    def answer(self, found: Found, length: float, origin: Array) -> Answer:
        """From what was found for b divided by its length."""
        x = origin.copy()
        x[self._columns] += length * found.y * self._units[self._columns]
        bound = length * found.bound + 4 * NULL * found.condition * norm(origin / self._units)
        error = error_within(self.model, bound, x, self._units * self._columns)
        answer = Answer(x, max(error, EPS), iterations=found.iterations)
        multipliers = np.zeros(self._constraint_ends[-1])
        if self.is_projection and found.u is not None:
            multipliers = -length * self._roots * found.u
        answer.multipliers = tuple(np.split(multipliers, self._constraint_ends[1:])[:-1])
        return answer

    def on_unknowns(self, inverse: Callable[[Array], Array], gradients: Array) -> Array:
        """(Σ λAᵀWA)⁺ times some columns, given a way to multiply by (BᵀB)⁺."""
        if self.needs_full_rank:
            raise Unsuited("it takes one right-hand side at a time")
        result = np.zeros(gradients.shape)
        result[self._columns] = inverse(gradients[self._columns]) / self.weight
        return result

    def _scales(self) -> tuple[Array, Array]:
        model = self.model
        used = [(self._weights[index], model.terms[index]) for index in self._used]
        if not model.constraints:
            shares = np.concatenate([w * term.weight_diagonal() for w, term in used])
            observed = sum(np.count_nonzero(term.weight_diagonal()) for _, term in used)
            if np.count_nonzero(shares / shares.max(initial=1e-300) > 1e-100) < observed:
                raise Unsuited("the weights are too far apart")
            self.weight = float(shares.max(initial=1e-300))
            """BᵀB is Σ λAᵀWA over this."""
            return np.sqrt(shares / self.weight), np.ones(model.size)
        if not self.is_projection:
            observed_rows = [part.weight_diagonal() > 0 for part in self._parts]
            return 1.0 * np.concatenate(observed_rows), np.ones(model.size)
        curvature = np.sum([weight * term.curvature for weight, term in used], axis=0)
        if not 1e-100 < curvature.min() <= curvature.max() < 1e100:
            raise Unsuited("beside constraints, it needs a moderate weight on every unknown")
        return np.ones(self._constraint_ends[-1]), curvature**-0.5

    def _stacked(self) -> Array | Sparse:
        parts = self._parts
        is_dense = 10 * sum(part.rows for part in parts if part.is_dense) >= self._roots.size
        blocks = [part.dense() if is_dense else part.matrix for part in parts]
        if len(blocks) == 1:
            return blocks[0]
        return np.vstack(blocks) if is_dense else sp.vstack(blocks, format="csr")


@dataclass
class Found:
    """B⁺b for a b of length 1."""

    y: Array
    bound: float
    """On the norm of the error in y."""
    condition: float
    u: Array | None = None
    """With Bᵀu = y, where B is wide."""
    iterations: int = 0


class StackSystem(System):
    def __init__(self, stack: Stack, nullity: int | None) -> None:
        """`nullity` is that of `stack.tall`; None if it is not zero and was not counted."""
        if stack.needs_full_rank and nullity != 0:
            raise Unsuited("its rows or columns are dependent")
        self.stack, self.nullity = stack, nullity
        self._is_counted = nullity is not None

    @property
    def rank(self) -> int | None:
        if self.stack.is_unique:
            return self.stack.model.size
        if not self._is_counted:
            self.nullity, self._is_counted = self.count_nullity(), True
        return None if self.nullity is None else self.stack.size - self.nullity

    @abstractmethod
    def count_nullity(self) -> int | None:
        """For a null space too large for the probes; None if that is expensive or unclear."""

    @abstractmethod
    def find(self, b: Array, tol: float, polish: bool) -> Found:
        """For a b of length 1, to a relative error of `tol`."""

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        stack = self.stack
        with np.errstate(all="ignore"):
            b, origin = stack.target(rhs)
            length = norm(b)
            found = self.find(b / (length or 1.0), goal.tol / 2, goal.polish)
            answer = stack.answer(found, length, origin)
            # A small block, or uneven units, can make the error in x larger than that in y.
            is_close = found.bound <= goal.tol * norm(found.y)
            if goal.tol < answer.error < math.inf and is_close and not current().is_stopped:
                tol = goal.tol / answer.error * found.bound / norm(found.y) / 4
                answer = stack.answer(self.find(b / length, tol, goal.polish), length, origin)
        if answer.error <= goal.tol:
            answer.rank = self.rank
        return answer

    @property
    def nbytes(self) -> int:
        return int(12 * self.stack.tall.size)


def rounding_bound(peak: float, smallest: float, y: float, misfit: float) -> float:
    """How far rounding in B and in a b of length 1 may move B⁺b (Wedin, BIT, 1973).

    From the longest column, the least singular value that is not zero, ‖y‖ and ‖By − b‖.
    """
    return 4 * NULL * (1 + peak * (y + misfit / smallest)) / smallest


def _is_projection(model: Model) -> bool:
    return bool(model.constraints) and all(term.curvature is not None for term in model.terms)


def _scaled(matrix: Array | Sparse, rows: Array, columns: Array) -> Array | Sparse:
    if (rows == 1).all() and (columns == 1).all():
        return matrix
    if isinstance(matrix, np.ndarray):
        return rows[:, None] * matrix * columns
    values = np.repeat(rows, np.diff(matrix.indptr)) * matrix.data * columns[matrix.indices]
    return sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _occupied(matrix: Array | Sparse, axis: int) -> Array:
    if isinstance(matrix, np.ndarray):
        return np.asarray(matrix.any(axis))
    if not matrix.data.all():  # Stored zeros are rare, and this way is slow.
        return np.asarray(abs(matrix).sum(axis) > 0)
    counts = np.diff(matrix.indptr) if axis else np.bincount(matrix.indices, None, matrix.shape[1])
    return np.asarray(counts > 0)
