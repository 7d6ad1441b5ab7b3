"""Minimises Σ λ‖Ax − b‖² by Cholesky factors of the normal equations, sparse or dense.

The pattern is analysed once for all weights. Forming AᵀA squares the condition number, so each
factor is tested by inverse iteration, and each answer is refined against A itself with residuals
in extended precision. A singular or too ill-conditioned system is declined, and so are
constraints that do more than fix unknowns.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import EPS, dot, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.linalg.budget import SMALL
from lsqfront_server.engine.linalg.factors.border import Border, fills_in, grounded, long_row_length
from lsqfront_server.engine.linalg.factors.cholesky import Analysis, NotDefinite
from lsqfront_server.engine.linalg.factors.pattern import grows_as_a_solid
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Method, Sharing
from lsqfront_server.engine.solvers.direct.gram import Gram
from lsqfront_server.engine.solvers.direct.normal import Normal
from lsqfront_server.engine.solvers.direct.pins import Pins

if TYPE_CHECKING:
    from lsqfront_server.engine.operators.sparse_products import SparseRows

THREADED_FROM = 300_000
SOLID_FROM = 50_000
DEAR_ONCE, DEAR_IN_A_SWEEP = 15_000, 150_000
"""Flops for each entry of the matrix beyond which, as on 3-D meshes, iteration is quicker."""


class Cholesky(Method):
    sharing = Sharing.FACTORS
    takes_columns = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        size = model.size
        self._pins = pins = Pins(model)
        if sum(part.rows for part in model.parts) < size:
            raise Unsuited("there are fewer rows than unknowns; use 'qr'")
        if pins.columns.size == size:
            raise Unsuited("every unknown is fixed; use 'kkt'")
        require_fit(
            24 * sum(term.operator.entries for term in model.terms),
            model.memory_bytes,
            "the matrices",
        )
        current().require_time(budget.gram_seconds(model.terms))
        self._long = _long_rows(model) if size >= SMALL else [np.arange(0)] * len(model.terms)
        pairs = list(zip(model.terms, self._long, strict=True))
        self._long_rows = pins.freed(np.vstack([_rows(term, long) for term, long in pairs]).T).T
        self._long_weights = [t.weight_diagonal()[long] if long.size else long for t, long in pairs]
        with np.errstate(all="ignore"):
            self._grams = [pins.uncoupled(_gram(term, long)) for term, long in pairs]
        self._diagonals = np.array([gram.diagonal() for gram in self._grams])
        self._is_sparse = all(sp.issparse(gram) for gram in self._grams)
        self._is_solid = self._is_sparse and size >= SOLID_FROM and grows_as_a_solid(self._grams)
        if not self._is_solid and self._analysis is not None and self._analysis.is_narrow:
            self.sharing = Sharing.NONE
        self._probed: tuple[Array, float] | None = None

    @property
    def nbytes(self) -> int:
        return int(sum(24 * gram.size for gram in self._grams) + self._long_rows.nbytes)

    def at(self, weights: Weights) -> Normal:
        if weights.is_limit or not any(weights.values):
            raise Unsuited("it takes only finite weights; use 'kkt'")
        values, model = weights.array, self.model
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
            normal = Normal(model, self._pins, values, border, scale, nbytes + border.nbytes)
            normal.test(self._probe, self._expected_contraction(normal))
            is_dense = all(term.is_dense or term.rows <= SMALL for term in model.terms)
            if is_dense and model.size <= SMALL and not model.constraints:
                with suppress(Unsuited):
                    normal.quick = Gram(model, weights)
        return normal

    def quicker(self, many: bool) -> tuple[str, ...]:
        if self._is_solid and not many:
            return ("cg",)  # The analysis alone would take longer.
        try:
            if self._analysis is None:
                return ()
        except Unsuited:
            return ("cg",)
        limit = (DEAR_IN_A_SWEEP if many else DEAR_ONCE) * self._analysis.pattern.structure.nnz
        return ("cg",) if self._analysis.flops > max(limit, 2e9) else ()

    def gram_product(self, term: int, x: Array) -> Array:
        if self._long[term].size:
            return super().gram_product(term, x)
        gram = self._grams[term]
        if isinstance(gram, np.ndarray) or gram.nnz < THREADED_FROM:
            return np.asarray(gram @ x)
        return self._threaded_grams[term].apply(x)

    @cached_property
    def _analysis(self) -> Analysis | None:
        if not self._is_sparse:
            return None
        analysis = Analysis(*self._grams)
        analysis.require_fit(self.model.memory_bytes)
        return analysis

    @cached_property
    def _threaded_grams(self) -> dict[int, SparseRows]:
        from lsqfront_server.engine.operators.sparse_products import SparseRows

        return {k: SparseRows(g, None) for k, g in enumerate(self._grams) if sp.issparse(g)}

    def _expected_contraction(self, normal: Normal) -> float:
        """Rounding error over the least eigenvalue of the matrix scaled to a unit diagonal.

        From one set of weights to another, that changes by no more than their ratios' spread.
        """
        if self._probed is not None:
            weights, contraction = self._probed
            used = (weights > 0) | (normal.weights > 0)
            ratios = normal.weights[used] / weights[used]
            if (inherited := float(contraction * ratios.max() / ratios.min())) < 1e-6:
                return inherited
        response = normal.correct(self._probe * normal.scale)[0] * normal.scale
        length = np.float64(norm(response))
        contraction = float(32 * EPS * max(length, length**2 / abs(dot(self._probe, response))))
        self._probed = None if len(normal.border.rows) else (normal.weights, contraction)
        return contraction

    @cached_property
    def _probe(self) -> Array:
        return self._pins.freed(np.random.default_rng(0).standard_normal(self.model.size))

    def _factor(
        self, weights: Array, rows: Array, row_weights: Array, diagonal: Array
    ) -> tuple[Border, int]:
        """The factor with the long rows, and its size without them."""
        if self._analysis is None:
            current().require_time(budget.cholesky_seconds(self.model.size))
            matrix = np.zeros((self.model.size, self.model.size))
            for weight, gram in zip(weights, self._grams, strict=True):
                matrix += weight * gram
            try:
                triangle = lapack.cho_factor(np.asarray_chkfinite(matrix.T))
            except ValueError:
                raise NotDefinite from None
            solve = partial(scipy.linalg.cho_solve, triangle, check_finite=False)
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
