"""The null space of a problem, and the covariance of its answer.

The covariance is the inverse of Σ λAᵀWA on the directions that constraints and infinite weights
leave free, and its pseudoinverse where the minimiser is not unique.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.memory import current_room
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.budget import LARGE, SMALL_ENTRIES
from lsqfront_server.engine.linalg.householder import LeastNorm
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.direct.augmented import VANISHED
from lsqfront_server.engine.solvers.direct.cholesky import Cholesky
from lsqfront_server.engine.solvers.direct.dense import Dense
from lsqfront_server.engine.solvers.direct.kkt import StagePlan, require_room
from lsqfront_server.engine.solvers.direct.rows import StackedRows
from lsqfront_server.engine.solvers.direct.stages import Stages
from lsqfront_server.shortage import NoRoomError

MAX_ENTRIES = 2e9
"""Unknowns × columns of the covariance. Each column costs a solve, so this is a few minutes."""
_TOL = 1e-9
"""Of a column of the covariance or the null space."""
_ROUNDING = 1e-11
"""The most by which columns that count as dependent may differ from that, with a margin."""
_CLEAR_SHARE = 1e-3
"""An unknown with this share in a null vector is undetermined at any condition number."""
Inverse = Callable[[Array], Array]
"""Multiplies columns by the covariance."""


def null_space(model: Model, weights: Weights) -> Array:
    """Orthonormal columns that span the changes of x which no term or constraint notices."""
    return _null_space(_stages(model, weights))


def covariance(model: Model, weights: Weights, pairs: Array) -> Array:
    """The entries at these (row, column) pairs, for noise of unit variance in each weighted row."""
    _require_few(np.unique(pairs[:, 1]).size, model.size)
    weights = replace(weights, vanishing=frozenset())
    inverse = _regular_inverse(model, weights) or _pseudoinverse(model, weights)[0]
    return _entries(inverse, model.size, pairs)


def variances(model: Model, weights: Weights) -> tuple[Array, int]:
    """The covariance's diagonal, with inf for an unknown that the null space moves; and the rank.

    The other entries are the same in any units, and only balanced ones show which those are.
    """
    _require_few(model.size, model.size)
    weights, pairs = replace(weights, vanishing=frozenset()), np.c_[: model.size, : model.size]
    if inverse := _regular_inverse(model, weights):
        return _entries(inverse, model.size, pairs), model.size
    model, units = _balanced(model, weights)
    inverse, null = _pseudoinverse(model, weights)
    shares, found = np.linalg.norm(null, axis=1), np.full(model.size, np.inf)
    found[shares < _CLEAR_SHARE] = _entries(inverse, model.size, pairs[shares < _CLEAR_SHARE])
    if null.size:
        curvatures = sum(
            weight * term.weight_diagonal() @ term.dense_or_csr() ** 2
            for term, weight in zip(model.terms, weights.values, strict=True)
            if weight < np.inf
        )
        # Rounding A changes an entry of a null vector by the root of its variance inflation factor.
        with np.errstate(invalid="ignore"):
            found[shares > _ROUNDING * np.sqrt(np.fmax(found * curvatures, 1))] = np.inf
    return found * units * units, model.size - null.shape[1]


def degrees_of_freedom(model: Model, weights: Weights, rank: int) -> int:
    """The observed rows, less the rank that constraints and infinite weights leave free."""
    if model.constraints or np.inf in weights.values:
        held = Weights(tuple(float(value == np.inf) for value in weights.values))
        stages = _stages(model, held)
        rank -= model.size - _null_space(stages).shape[1] if stages.rank is None else stages.rank
    observed = sum(
        term.rows if term.row_weights is None else np.count_nonzero(term.row_weights)
        for term, weight in zip(model.terms, weights.values, strict=True)
        if 0 < weight < np.inf
    )
    return int(observed - rank)


def _require_few(columns: int, size: int) -> None:
    if float(columns) * size > MAX_ENTRIES:
        raise ProblemError(
            f"{columns} columns of the covariance of {size} unknowns would take too "
            "long; ask for chosen entries with covariance=[(i, j), ...]."
        )


def _entries(inverse: Inverse, size: int, pairs: Array) -> Array:
    columns, places = np.unique(pairs[:, 1], return_inverse=True)
    entries = np.zeros(len(pairs))
    width = int(np.clip(4e6 // size, 1, 256))
    for start in range(0, columns.size, width):
        if start:
            current().check()
        chosen = columns[start : start + width]
        units = np.zeros((size, chosen.size))
        units[chosen, np.arange(chosen.size)] = 1.0
        here = (start <= places) & (places < start + width)
        entries[here] = inverse(units)[pairs[here, 0], places[here] - start]
    return entries


def _regular_inverse(model: Model, weights: Weights) -> Inverse | None:
    with suppress(Unsuited):
        normal = Cholesky(model).at(weights)
        # Where it is cheap, QR gives more digits than a factor that needs refining.
        entries = model.size * sum(term.rows for term in model.terms)
        if normal.contraction < 1e-9 or model.size > 100 or entries > SMALL_ENTRIES:
            return normal.inverse
    return None


def _pseudoinverse(model: Model, weights: Weights) -> tuple[Inverse, Array]:
    """With the null space."""
    stages = _stages(model, weights)
    null = _null_space(stages)

    def inverse(columns: Array) -> Array:
        seen = columns - null @ (null.T @ columns)
        return _each(lambda column: stages.solve_gradient(column, _TOL)[0], seen.T)

    return inverse if any(0 < value < np.inf for value in weights.values) else np.zeros_like, null


def _balanced(model: Model, weights: Weights) -> tuple[Model, Array]:
    """The model in the units in which its rank is decided, and those units: powers of two."""
    if not all(part.operator.entries < np.inf for part in model.parts):
        return model, np.ones(model.size)
    units = np.ldexp(1.0, StackedRows(model, weights, model.is_mostly_dense).column_exponents)

    def rescaled(parts: tuple[WeightedOperator, ...]) -> tuple[WeightedOperator, ...]:
        return tuple(replace(p, operator=Matrix(p.dense_or_csr() * units)) for p in parts)

    terms, constraints = rescaled(model.terms), rescaled(model.constraints)
    return replace(model, terms=terms, constraints=constraints), units


def _each(solve: Callable[[Array], Array], vectors: Array) -> Array:
    """A column for each vector, unless the time runs out."""
    columns = []
    for vector in vectors:
        current().check()
        columns.append(solve(vector))
    return np.column_stack(columns)


def _stages(model: Model, weights: Weights) -> Stages:
    def sparse() -> Stages:
        require_room(model)
        with np.errstate(all="ignore"):
            return StagePlan(StackedRows(model, weights, dense=False), any_rank=True).stages()

    def dense() -> Stages:
        return Dense(model).at(weights).stages

    is_small = model.size <= LARGE or any(part.is_dense for part in model.parts)
    for build in (dense, sparse) if is_small else (sparse, dense):
        try:
            return build()
        except Unsuited as refusal:
            reason = str(refusal)
    if current_room().is_short:
        raise NoRoomError(f"The statistics cannot be computed: {reason}.")
    raise ProblemError(f"The statistics cannot be computed: {reason}. Add a small ridge term.")


def _null_space(stages: Stages) -> Array:
    """Projects random vectors on the null space until they span it."""
    model, last = stages.rows.model, stages.stages[-1]
    basis = np.zeros((model.size, 0))
    nullity = model.size if stages.rank is None else model.size - stages.rank
    random = np.random.default_rng(0).standard_normal
    width = 4 if stages.rank is None else nullity + 4
    while basis.shape[1] < nullity:
        if (needed := 40 * model.size * (basis.shape[1] + width)) > model.memory_bytes:
            raise NoRoomError("A basis of the null space would not fit.", needed)
        if isinstance(last.solver, LeastNorm):
            return last.solver.null_space()
        block = _each(partial(stages.project, tol=_TOL), random((width, model.size)))
        for _ in range(2):
            block -= basis @ (basis.T @ block)
        directions, lengths, _ = lapack.by_numpy(np.linalg.svd, block, full_matrices=False)
        found = directions[:, lengths > VANISHED]
        basis = np.hstack([basis, found])
        if found.shape[1] < width:
            break
        width *= 2
    return basis
