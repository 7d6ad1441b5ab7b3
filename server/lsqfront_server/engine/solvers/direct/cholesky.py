"""Minimises Σ λ‖Ax − b‖² by Cholesky factors of the normal equations, sparse or dense.

The pattern is analysed once for all weights. Forming AᵀA squares the condition number, so each
factor is tested, and each answer is refined against A itself (Björck, 1996, chapters 2 and 6).
A singular or too ill-conditioned system is declined, and so are constraints that do more than fix
unknowns.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.ops import Lags
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.linalg.condition import FACTOR_ERROR, inverse_norm
from lsqfront_server.engine.linalg.factors.border import Border, fills_in, grounded, long_row_length
from lsqfront_server.engine.linalg.factors.cholesky import Analysis, NotDefinite
from lsqfront_server.engine.linalg.factors.pattern import grows_as_a_solid
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Method, Sharing
from lsqfront_server.engine.solvers.direct.fixed_unknowns import FixedUnknowns
from lsqfront_server.engine.solvers.direct.normal import NormalEquations

SOLID_FROM = 50_000
"""Unknowns from which analysing a 3-D mesh takes longer than solving it by iteration."""
EXPENSIVE_ONCE, EXPENSIVE_IN_A_SWEEP = 15_000, 150_000
"""Flops for each entry of the matrix beyond which, as on 3-D meshes, iteration is quicker."""
QUICK_FLOPS = 2e9
"""A factor of fewer takes under a tenth of a second, which iteration cannot much better."""
LONG_SERIES = 100_000
"""Lags of fewer entries are quick to form, and then each tap is refined to rounding level."""
MAX_DENSE_CONTRACTION = 1e-3
"""Beyond this, dense normal equations that only serve as a shortcut leave the problem to QR."""


class Cholesky(Method):
    """`dense` stores the normal equations in full, and takes only well-conditioned ones.

    So does `matrix_free`, the method `toeplitz`, which never forms the lags of a long series:
    their Gram matrix is one correlation, and the residuals are convolutions.
    """

    sharing = Sharing.FACTORS
    takes_columns = True

    def __init__(self, model: Model, dense: bool = False, matrix_free: bool = False) -> None:
        super().__init__(model)
        size, self._is_shortcut = model.size, dense or matrix_free
        entries = sum(term.operator.entries for term in model.terms)
        if matrix_free:
            lags = sum(t.operator.entries for t in model.terms if isinstance(t.operator, Lags))
            if model.constraints or lags < LONG_SERIES:
                raise Unsuited("it needs the lags of a long series, and no constraints")
            self.sharing, self.takes_columns = Sharing.NONE, False
            entries = size**2 * (len(model.terms) + 2) / 3
        self._fixed = fixed = FixedUnknowns(model)
        if sum(part.rows for part in model.parts) < size:
            raise Unsuited("there are fewer rows than unknowns; use 'qr'")
        if fixed.columns.size == size:
            raise Unsuited("every unknown is fixed; use 'kkt'")
        require_fit(24 * entries, model.memory_bytes, "the matrices")
        current().require_time(budget.gram_seconds(model.terms))
        has_border = size >= SMALL and not self._is_shortcut
        self._long = _long_rows(model) if has_border else [np.arange(0)] * len(model.terms)
        pairs = list(zip(model.terms, self._long, strict=True))
        rows = [_rows(term, long) for term, long in pairs if long.size]
        self._long_rows = fixed.zeroed(np.vstack([np.zeros((0, size)), *rows]).T).T
        self._long_weights = [t.weight_diagonal()[long] if long.size else long for t, long in pairs]
        with np.errstate(all="ignore"):
            grams = [t.dense_gram() if self._is_shortcut else _gram(t, long) for t, long in pairs]
            self._grams = list(map(fixed.uncoupled, grams))
            self._gains = np.array(list(map(_gain, model.terms, grams))) if matrix_free else None
        self._diagonals = np.array([gram.diagonal() for gram in self._grams])
        self._is_sparse = all(sp.issparse(gram) for gram in self._grams)
        self._is_solid = self._is_sparse and size >= SOLID_FROM and grows_as_a_solid(self._grams)
        if not self._is_solid and self._analysis is not None and self._analysis.is_narrow:
            self.sharing = Sharing.NONE

    @property
    def nbytes(self) -> int:
        return int(sum(24 * gram.size for gram in self._grams) + self._long_rows.nbytes)

    def at(self, weights: Weights) -> NormalEquations:
        is_limit = weights.is_limit if self._gains is None else np.inf in weights.values
        if is_limit or not any(weights.values):
            raise Unsuited("it takes only finite weights; use 'kkt'")
        values = weights.array
        if self._gains is not None:
            values /= values.max()  # This rounds, but no more than the convolutions do.
        with np.errstate(all="ignore"):
            row_weights = np.concatenate(list(map(np.multiply, values, self._long_weights)))
            rows = self._long_rows if row_weights.all() else self._long_rows[row_weights > 0]
            row_weights = row_weights[row_weights > 0]
            diagonal = np.einsum("k,kj->j", values, self._diagonals)
            if len(rows):
                diagonal += np.einsum("i,ij,ij->j", row_weights, rows, rows)
            scale = np.sqrt(diagonal)
            if not scale.min() > 0:
                raise NotDefinite
            if not (scale.min() > 1e-100 and scale.max() < 1e100):
                raise Unsuited("the squares of the entries leave the range of float64")
            border, nbytes = self._factor(values, rows, row_weights, diagonal)
            estimate = inverse_norm(lambda vector: border.solve(vector)[0], scale, self._probe)
            # The Gram matrix of lags rounds as their products do.
            excess = 1 if self._gains is None else values @ self._gains / diagonal.min()
            if self._is_shortcut and not FACTOR_ERROR * estimate * excess < MAX_DENSE_CONTRACTION:
                raise Unsuited("the normal equations are too ill-conditioned")
            system = NormalEquations(
                self.model, values, self._fixed, border, scale, estimate, nbytes, self._gains
            )
            system.require_convergence(self._probe)
        return system

    def is_expensive(self, many: bool) -> bool:
        if self._is_solid and not many:
            return True
        try:
            if self._analysis is None:
                return False
        except Unsuited:
            return True
        limit = EXPENSIVE_IN_A_SWEEP if many else EXPENSIVE_ONCE
        limit *= self._analysis.pattern.structure.nnz
        return self._analysis.flops > max(limit, QUICK_FLOPS)

    def gram_product(self, term: int, x: Array) -> Array:
        gram = self._grams[term]
        is_whole = isinstance(gram, np.ndarray) and not self._long[term].size
        return np.asarray(gram @ x) if is_whole else super().gram_product(term, x)

    @cached_property
    def _analysis(self) -> Analysis | None:
        if not self._is_sparse:
            return None
        analysis = Analysis(*self._grams, known=self.model.symbolic)
        analysis.require_fit(self.model.memory_bytes)
        return analysis

    @cached_property
    def _probe(self) -> Array:
        return self._fixed.zeroed(np.random.default_rng(0).standard_normal(self.model.size))

    def _factor(
        self, weights: Array, rows: Array, row_weights: Array, diagonal: Array
    ) -> tuple[Border, int]:
        """The factor with the long rows, and its size without them."""
        if self._analysis is None:
            current().require_time(budget.cholesky_seconds(self.model.size))
            matrix = np.zeros((self.model.size, self.model.size))
            for weight, gram in zip(weights, self._grams, strict=True):
                matrix += weight * gram
            triangle, failed = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
            if failed:
                raise NotDefinite

            def solve(vectors: Array) -> Array:
                return np.asarray(lapack.dpotrs(triangle, vectors, lower=True)[0])

            return Border(solve, rows, row_weights), matrix.nbytes
        short = self._analysis.pattern.combine(weights)
        if len(rows):
            factor, rows, row_weights = grounded(self._analysis, short, rows, row_weights, diagonal)
        else:
            factor = self._analysis.factor(short)
        return Border(factor.solve, rows, row_weights), factor.nbytes


def _long_rows(model: Model) -> list[Array]:
    """Those of each term that go in the border. Declines if the others' matrix is too full."""
    lengths, size = [_row_lengths(term) for term in model.terms], model.size
    every = np.concatenate(lengths)
    limit = long_row_length(every, size)
    short = every[every < limit].astype(float)
    require_fit(
        20 * min(short @ short, float(size) ** 2), model.memory_bytes, "the normal equations"
    )
    if fills_in(short, size) and not any(term.is_dense for term in model.terms):
        raise Unsuited("the normal equations would fill in; use 'kkt'")
    return [np.flatnonzero(length >= limit) for length in lengths]


def _row_lengths(term: WeightedOperator) -> Array:
    if term.is_dense:
        return np.full(term.rows, term.operator.shape[1])
    return np.diff(term.matrix.indptr)


def _rows(term: WeightedOperator, rows: Array) -> Array:
    return np.asarray(term.dense()[rows] if term.is_dense else term.matrix[rows].toarray())


def _gain(term: WeightedOperator, gram: Array) -> float:
    """‖√W A‖², or more: a convolution rounds with the whole series, also where W leaves it out."""
    gain = float(lapack.dlange("1", gram.T))
    if isinstance(lags := term.operator, Lags):
        return max(gain, float(lags.series @ lags.series * term.weight_diagonal().max()))
    return gain


def _gram(term: WeightedOperator, long: Array) -> Array | Sparse:
    """AᵀWA without the long rows."""
    rows, size = term.operator.shape
    if long.size == rows:
        return sp.csr_array((size, size))
    if term.is_dense:
        return term.dense_gram()
    if long.size:
        weights = term.weight_diagonal()
        weights[long] = 0.0
        term = replace(term, row_weights=weights)
    term.gram.sort_indices()  # In place, or the analysis would sort a copy.
    return term.gram
