"""Minimises Σ λ‖Ax − b‖² by Cholesky factors of the normal equations, sparse or dense.

The pattern is analysed once for all weights. Forming AᵀA squares the condition number, so each
factor is tested by inverse iteration, and each answer is refined against A itself with residuals
in extended precision. A singular or too ill-conditioned system is declined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.direct.rounds import is_polished
from lsqfront_server.engine.linalg.border import Border, fills_in, long_row_length
from lsqfront_server.engine.linalg.cholesky import Analysis, NotDefinite
from lsqfront_server.engine.linalg.extended import Pair, product
from lsqfront_server.engine.method import Answer, Goal, Method, Sharing, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm
from lsqfront_server.engine.weights import Weights

MAX_CONTRACTION = 0.01
"""The most that one pass through a factor may be expected to leave of an error."""
MAX_PASSES = 12


class Cholesky(Method):
    sharing = Sharing.FACTORS

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        size = model.size
        if model.constraints:
            raise Unsuited("it takes no constraints; use 'kkt'")
        if sum(term.rows for term in model.terms) < size:
            raise Unsuited("there are fewer rows than unknowns; use 'qr'")
        if 24 * sum(term.operator.entries for term in model.terms) > model.memory_bytes:
            raise Unsuited("the matrices are too large to store")
        lengths = [_row_lengths(term) for term in model.terms]
        every = np.concatenate(lengths)
        limit = long_row_length(every, size)
        self._long = [np.flatnonzero(length >= limit) for length in lengths]
        short = every[every < limit].astype(float)
        if 20 * min(short @ short, float(size) ** 2) > model.memory_bytes:
            raise Unsuited("the normal equations would not fit in memory")
        if fills_in(short, size) and not any(term.is_dense for term in model.terms):
            raise Unsuited("the normal equations would fill in; use 'kkt'")
        pairs = list(zip(model.terms, self._long, strict=True))
        self._border = [_rows(term, long) for term, long in pairs]
        with np.errstate(all="ignore"):
            self._grams = [_gram(term, long) for term, long in pairs]
        self._analysis = None
        self.flops = size**3 / 3
        if all(sp.issparse(gram) for gram in self._grams):
            self._analysis = Analysis(*self._grams)
            self._analysis.require_fit(model.memory_bytes)
            self.flops = self._analysis.flops

    @property
    def nbytes(self) -> int:
        return int(sum(24 * gram.size for gram in self._grams))

    def at(self, weights: Weights) -> Normal:
        if weights.is_limit or not any(weights.values):
            raise Unsuited("it takes only finite weights; use 'kkt'")
        with np.errstate(all="ignore"):
            solve, diagonal, nbytes = self._factor(weights.array)
            rows = np.vstack(self._border)
            row_weights = np.concatenate(
                [
                    weight * _row_weights(term, long)
                    for weight, term, long in zip(
                        weights.values, self.model.terms, self._long, strict=True
                    )
                ]
            )
            border = Border(solve, rows[row_weights > 0], row_weights[row_weights > 0])
            scale = np.sqrt(diagonal + row_weights @ rows**2)
            if not (scale.min() > 1e-100 and scale.max() < 1e100):
                raise Unsuited("the squares of the entries leave the range of float64")
            return Normal(self, weights.array, border, scale, nbytes + border.nbytes)

    def gram_product(self, term: int, x: Array) -> Array:
        if self._long[term].size:
            return super().gram_product(term, x)
        return np.asarray(self._grams[term] @ x)

    def _factor(self, weights: Array) -> tuple[Callable[[Array], Array], Array, int]:
        if self._analysis is not None:
            matrix = self._analysis.pattern.combine(weights)
            factor = self._analysis.factor(matrix)
            return factor.solve, matrix.diagonal(), factor.nbytes
        matrix = np.zeros((self.model.size, self.model.size))
        for weight, gram in zip(weights, self._grams, strict=True):
            matrix += weight * gram
        diagonal = matrix.diagonal().copy()
        try:
            triangle = scipy.linalg.cho_factor(matrix.T, lower=True, overwrite_a=True)
        except ValueError:
            raise NotDefinite from None
        return (
            partial(scipy.linalg.cho_solve, triangle, check_finite=False),
            diagonal,
            matrix.nbytes,
        )


class Normal(System):
    """A tested factor. `scale` is the square root of the matrix's diagonal."""

    def __init__(
        self, method: Cholesky, weights: Array, border: Border, scale: Array, nbytes: int
    ) -> None:
        self.method, self.weights, self.border, self.scale = method, weights, border, scale
        self._nbytes = nbytes
        self.contraction = self._estimate_contraction()
        if not self.contraction < MAX_CONTRACTION:
            raise Unsuited("the normal equations are singular or too ill-conditioned")

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def correct(self, gradient: Array) -> tuple[Array, tuple[Array | None, ...]]:
        return self.border.solve(gradient)[0], ()

    def inverse(self, columns: Array) -> Array:
        """The inverse of the matrix times these columns, to about eight digits."""
        result = self.border.solve(columns)[0]
        terms = [
            (w, term, None)
            for w, term in zip(self.weights, self.method.model.terms, strict=True)
            if w
        ]
        for _ in range(int(np.log(1e-7) / np.log(self.contraction))):
            pulls = [_descent(terms, Pair.of(column)) for column in result.T]
            result += self.border.solve(columns + np.column_stack(pulls))[0]
        return result

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        model = self.method.model
        terms = [
            (weight, term, target)
            for weight, term, target in zip(self.weights, model.terms, targets.terms, strict=True)
            if weight
        ]
        with np.errstate(all="ignore"):
            pulls = [weight * term.pull_back(b) for weight, term, b in terms if b is not None]
            x = Pair.of(self.correct(sum(pulls, np.zeros(model.size)))[0])
            peak = max(
                (np.abs(b).max(initial=0.0) for _, _, b in terms if b is not None), default=0
            )
            if peak and not 1e-100 < peak < 1e100:
                raise Unsuited("the products of the entries leave the range of float64")
            sizes = [np.inf]
            while len(sizes) < MAX_PASSES:
                step = self.correct(_descent(terms, x))[0]
                x += step
                sizes.append(norm(step * self.scale))
                stalled = not sizes[-1] < sizes[-2] / 4
                # Rounding errors spread evenly over the components, once these are scaled.
                remaining = sizes[-1] * (2.0 if stalled else self.contraction)
                error = model.relative_error(remaining / self.scale, x.high)
                polished = not goal.polish or is_polished(remaining, x.high * self.scale)
                if stalled or (error <= goal.tol and polished):
                    break
        return Answer(x.high, max(error, EPS), rank=model.size, iterations=len(sizes) - 1)

    def _estimate_contraction(self) -> float:
        """Rounding error over the least eigenvalue of the matrix scaled to a unit diagonal."""
        probe = np.random.default_rng(0).standard_normal(self.scale.size)
        response = self.correct(probe * self.scale)[0] * self.scale
        length = norm(response)
        contraction = 32 * EPS * max(length, length**2 / abs(probe @ response))
        if len(self.border.rows):
            # The border also loses digits where the matrix without it is ill-conditioned.
            planted = probe / self.scale
            products = [
                w * self.method.gram_product(k, planted) for k, w in enumerate(self.weights)
            ]
            missed = self.correct(np.sum(products, axis=0))[0] * self.scale - probe
            contraction = max(contraction, 32 * norm(missed))
        return float(contraction)


def _descent(terms: Sequence[tuple[float, Part, Array | None]], x: Pair) -> Array:
    """Σ λAᵀW(b − Ax), computed in extended precision."""
    total = None
    for weight, term, target in terms:
        matrix = term.dense_or_csr()
        misfit = product(matrix, x)
        if target is not None:
            misfit += -target
        if term.row_weights is not None:
            misfit *= Pair.of(term.row_weights.astype(float))
        pull = product(matrix, misfit, transposed=True)
        if weight != 1:
            pull *= Pair(np.array(weight), np.array(0.0))
        total = pull if total is None else total + pull
    assert total is not None
    return -total.high


def _row_lengths(term: Part) -> Array:
    if term.is_dense:
        return np.full(term.rows, term.operator.shape[1])
    return np.diff(term.matrix.indptr)


def _row_weights(term: Part, rows: Array) -> Array:
    return np.ones(rows.size) if term.row_weights is None else term.row_weights[rows] * 1.0


def _rows(term: Part, rows: Array) -> Array:
    return np.asarray(term.dense()[rows] if term.is_dense else term.matrix[rows].toarray())


def _gram(term: Part, long: Array) -> Array | Sparse:
    """AᵀWA without the long rows."""
    rows, size = term.operator.shape
    if long.size == rows:
        return sp.csr_array((size, size))
    if not long.size:
        return term.dense_gram() if term.is_dense else term.gram
    weights = _row_weights(term, np.arange(rows))
    weights[long] = 0.0
    short = np.flatnonzero(weights)
    return term.matrix[short].T.tocsr() @ (sp.diags_array(weights[short]) @ term.matrix[short])
