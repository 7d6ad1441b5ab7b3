"""Minimises Σ λₖ‖Aₖx − bₖ‖² + λ Σ wⱼ|xⱼ − cⱼ| within bounds: the lasso and the elastic net.

Cyclic coordinate descent on a working set, from the answer at a nearby weight (Friedman, Hastie
and Tibshirani, J. Stat. Softw. 33, 2010). Where the columns are so correlated that it crawls, a
solve on the support takes over (Osborne, Presnell and Turlach, IMA J. Numer. Anal. 20, 2000).
The error is a duality gap.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Postponed, Unsuited
from lsqfront_server.engine.convex.lasso.gap import ROUNDING, Certificate
from lsqfront_server.engine.convex.lasso.kernels import excesses
from lsqfront_server.engine.convex.lasso.squares import Reading, Square, Squares
from lsqfront_server.engine.convex.lasso.working_set import WorkingSet, descend_by_columns
from lsqfront_server.engine.linalg.budget import LARGE
from lsqfront_server.engine.linalg.nearby import Sized, Starts
from lsqfront_server.engine.operators.canonical import is_moderate
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, Sharing, System

KEPT_STARTS = 12
"""Enough for a search to find both ends of its bracket."""
STAGE = 1.6
"""A far weight is reached in steps of this ratio, which keeps the support small on the way."""
LEAST_GROWTH = 50
"""The working set may take this many unknowns at a time, or as many as the support has."""
MAX_FACTORED = 5000
"""With a sparse A, a dense factor of more unknowns than this is seldom repaid."""
PASSES_PER_CHECK = 120
"""Over a sparse A's working set. A check costs about ten."""
PASS_OVERHEAD = 1e4
"""The Python around a pass, in products."""
PATIENCE, PATIENT_PASSES = 3, 1000
"""So many rounds, or passes over a sparse A, must halve the gap or change the working set."""
IDLE = 1e-10
"""A column at this cosine with the residual presses too lightly on its bound to be sure of."""
EXPECTED_PRODUCTS = 3, 30
"""With A, in one solve and in a sweep."""


@dataclass(frozen=True)
class _Point:
    x: Array
    readings: dict[int, Reading]

    @property
    def nbytes(self) -> int:
        return self.x.nbytes * (1 + len(self.readings))


class CoordinateDescent(Method):
    sharing = Sharing.PATH
    remembers = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if refusal := _refusal(model):
            raise Unsuited(refusal)
        self.terms = {
            k: Square(term, model.memory_bytes)
            for k, term in enumerate(model.terms)
            if not term.loss
        }
        self.penalties = {k: _Penalty(model, k) for k, term in enumerate(model.terms) if term.loss}
        if (
            np.bincount(np.concatenate([p.unknowns for p in self.penalties.values()])).max(
                initial=0
            )
            > 1
        ):
            raise Unsuited("an unknown is in more than one l1 row")
        self.starts: WeakKeyDictionary[RightHandSide, Starts[_Point]] = WeakKeyDictionary()
        self._shared: _Shared | None = None

    def at(self, weights: Weights) -> System:
        values = weights.array
        heaviest = max(values[k] for k in self.terms)
        if weights.is_limit or not heaviest or not any(values[k] for k in self.penalties):
            raise Unsuited("it needs a squared and an l1 term, at finite weights")
        return _AtWeights(self, weights, heaviest)

    def shared(self, ratios: Array) -> _Shared:
        """Kept for as long as the squared terms have these weights beside each other."""
        if self._shared is None or not np.array_equal(self._shared.squares.weights, ratios):
            self._shared = None  # Two need not fit at once.
            with np.errstate(over="ignore", under="ignore"):
                squares = Squares(self.terms, ratios)
            if not is_moderate(squares.lengths) or not squares.lengths.any():
                raise Unsuited("the columns are of extreme size")
            self._shared = _Shared(squares, WorkingSet(squares, self.model.memory_bytes))
        return self._shared

    @property
    def nbytes(self) -> int:
        held: list[Sized] = [*self.terms.values(), *self.starts.values()]
        return sum(each.nbytes for each in held) + (
            self._shared.working.nbytes if self._shared else 0
        )


def _refusal(model: Model) -> str:
    if model.constraints or model.limits:
        return "it keeps no constraints but bounds"
    for term in model.terms:
        if term.loss is None:
            if not (term.is_dense or term.is_sparse_matrix or term.acts_on_single_unknowns):
                return f"{term.name!r} is not a stored matrix"
        elif term.loss.kind != "l1" or term.loss.groups is not None:
            return f"the loss of {term.name!r} is not l1 on single rows"
        elif not term.acts_on_single_unknowns:
            return f"{term.name!r} does not act on single unknowns"
    if len({term.loss is None for term in model.terms}) < 2:
        return "it needs a squared and an l1 term"
    return ""


class _Penalty:
    """An l1 term as Σ sizes × |x[unknowns] − centres|, and the cost of its empty rows."""

    def __init__(self, model: Model, index: int) -> None:
        self._part = part = model.terms[index]
        entries, self._weights = part.matrix.tocoo(), part.weight_diagonal()
        is_used = (entries.data != 0) & (self._weights[entries.row] != 0)
        self._rows, self.unknowns = entries.row[is_used], entries.col[is_used]
        self._entries = entries.data[is_used]
        self.sizes = np.zeros(model.size)
        self.sizes[self.unknowns] = np.abs(self._entries) * self._weights[self._rows]
        self._weights[self._rows] = 0.0

    def centres(self, target: Array) -> Array:
        return np.asarray(target[self._rows] / self._entries)

    def cost(self, x: Array, target: Array | None) -> float:
        if target is None:
            return dot(self.sizes, np.abs(x))
        distances = np.abs(x[self.unknowns] - self.centres(target))
        return dot(self.sizes[self.unknowns], distances) + dot(self._weights, np.abs(target))


@dataclass
class _Shared:
    squares: Squares
    working: WorkingSet
    certificate: Certificate | None = None


class _AtWeights(System):
    """Its weights are in the `unit` of the heaviest square's, so a sweep of that one shares all."""

    def __init__(self, method: CoordinateDescent, weights: Weights, unit: float) -> None:
        self._method, self._key, self._weights = method, weights.values, weights.array / unit

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, ratios = self._method, self._weights.copy()
        ratios[list(method.penalties)] = 0.0
        for term in method.terms.values():
            term.expect(EXPECTED_PRODUCTS[not goal.polish])
        starts = method.starts.setdefault(rhs, Starts(KEPT_STARTS))
        descent = _Descent(method, method.shared(ratios), self._weights, rhs, goal)
        point, error = descent.run(starts.nearest(self._key))
        if error <= goal.tol:
            starts.add(self._key, point)
        is_stopped = bool(current().limit)
        return Answer(point.x, error, descent.costs(point), out_of_iterations=is_stopped)


class _Descent:
    """One solve."""

    def __init__(
        self,
        method: CoordinateDescent,
        shared: _Shared,
        weights: Array,
        rhs: RightHandSide,
        goal: Goal,
    ) -> None:
        self._method, self._shared, self._squares = method, shared, shared.squares
        self._weights, self._rhs, self._goal = weights, rhs, goal
        self._pieces = pieces = np.zeros((method.model.size, 4))
        for k, penalty in method.penalties.items():
            pieces[:, 0] += weights[k] / 2 * penalty.sizes
            if (target := rhs.terms[k]) is not None:
                pieces[penalty.unknowns, 1] = penalty.centres(target)
        pieces[:, 2], pieces[:, 3] = method.model.bounds or (-np.inf, np.inf)
        if method.model.bounds:
            pieces[:, 1] = np.clip(pieces[:, 1], pieces[:, 2], pieces[:, 3])
        self._thresholds = pieces[:, 0].copy()
        self._is_seen = self._squares.squares > 0
        self._free = np.flatnonzero((self._thresholds == 0) & self._is_seen)
        self._passes = 0

    def costs(self, point: _Point) -> Array:
        costs = {k: reading.cost for k, reading in point.readings.items()}
        costs |= {k: p.cost(point.x, self._rhs.terms[k]) for k, p in self._method.penalties.items()}
        return np.array([costs[k] for k in sorted(costs)])

    @np.errstate(over="ignore", invalid="ignore")
    def run(self, point: _Point | None) -> tuple[_Point, float]:
        goal, pieces, monitor = self._goal, self._pieces, current()
        if point is None:
            x = pieces[:, 1].copy()
            if goal.start is not None:
                x = np.where(self._is_seen, np.clip(goal.start, pieces[:, 2], pieces[:, 3]), x)
            point = self._read(x, None)
        elif not self._is_seen.all() and (point.x != pieces[:, 1])[~self._is_seen].any():
            point = self._read(np.where(self._is_seen, point.x, pieces[:, 1]), None)
        at = self._squares.combined(point.readings)
        if not is_moderate(np.array([at.size])):
            raise Unsuited("the data are of extreme size")
        stage, least, waited, is_settled = math.inf, math.inf, 0.0, False
        best = point, math.inf
        while True:
            excess = excesses(pieces, point.x, at.downhill)
            is_entering = np.isfinite(excess) & (excess > self._slack(at))
            error = self._error(point, at, self._free)
            if is_settled and not is_entering.any() and not error <= goal.tol:
                error = min(error, self._error(point, at, np.flatnonzero(np.isinf(excess))))
            if error < least / 2:
                least, waited = error, 0.0
            if error <= best[1]:
                best = point, error
            is_spent = waited >= PATIENCE * (3 if goal.is_forced else 1)
            if error <= goal.tol or monitor.is_stopped or is_spent:
                return best
            with np.errstate(divide="ignore"):
                ratios = np.where(np.isinf(excess), np.inf, 1 + excess / self._thresholds)
            furthest = ratios[np.isfinite(ratios)].max(initial=1.0)
            stage = max(min(stage, furthest) / STAGE, 1.0)
            x = point.x.copy()
            wait = self._descend(self._wanted(ratios, stage, furthest), stage, x, at)
            waited += wait if stage == 1 else 0.0
            if not np.abs(x) @ self._squares.lengths < 1e100:
                return best
            # If nothing enters and the gap is still open, the Gram matrix's rounding may be why.
            point = self._read(x, None if is_settled and not is_entering.any() else point)
            at, is_settled = self._squares.combined(point.readings), stage == 1

    def _read(self, x: Array, near: _Point | None) -> _Point:
        readings = {
            k: term.read(x, self._rhs.terms[k], near.readings[k] if near else None)
            for k, term in self._method.terms.items()
        }
        return _Point(x, readings)

    def _slack(self, at: Reading) -> Array:
        """A slope that is this close to its threshold leaves the gap well within `tol`."""
        noise = ROUNDING * at.size * self._squares.lengths
        return np.maximum(self._goal.tol / 4 * self._thresholds, noise)

    def _wanted(self, ratios: Array, stage: float, furthest: float) -> Array:
        """The support, and the unknowns whose slopes are nearest to moving them."""
        # As in the strong rule (Tibshirani et al., 2012), slopes move about as far as thresholds.
        wanted = (ratios >= stage * max(2 - furthest / stage, 0.5) ** 0.5) & self._is_seen
        wanted |= (ratios > stage) & self._is_seen
        support = int(np.count_nonzero(np.isinf(ratios)))
        if np.count_nonzero(wanted) > (most := support + max(support, LEAST_GROWTH)):
            wanted[np.argpartition(np.where(wanted, -ratios, np.inf), most)[most:]] = False
        return np.asarray(wanted)

    def _descend(self, wanted: Array, stage: float, x: Array, at: Reading) -> float:
        """Changes x, and returns how much that tries the patience."""
        pieces, slack, squares = self._pieces, self._slack(at), self._squares
        if stage > 1:
            pieces = pieces * [stage, 1, 1, 1]
            slack = np.maximum(slack, 0.05 * pieces[:, 0])
        working, count = self._shared.working, np.count_nonzero(wanted)
        missing = working.missing(wanted)
        if squares.is_sparse:  # Passes go on until they have cost as much as a factor would.
            pass_cost = np.diff(squares.stacked.indptr)[wanted].sum() + PASS_OVERHEAD
            factor_cost = count**2 * (2 + missing / 50) if count <= MAX_FACTORED else math.inf
            passes = int(min(factor_cost / pass_cost - self._passes, PASSES_PER_CHECK))
            if count > LARGE and (passes < 10 or self._passes > PATIENT_PASSES / 2):
                self._give_way()
            if passes >= 10:
                target = squares.target(self._rhs.terms)
                passes = max(
                    descend_by_columns(squares, wanted, pieces, slack, x, target, passes), 10
                )
                self._passes += passes
                return PATIENCE * passes / PATIENT_PASSES
        return 0.1 if working.descend(wanted, pieces, slack, x, at.downhill) and missing else 1.0

    def _give_way(self) -> None:
        if not (self._goal.is_forced or self._method.model.has_high_fill_in):
            raise Postponed("it is slow here, and a sparse factor would be small")

    def _error(self, point: _Point, at: Reading, exact: Array) -> float:
        """With those of the `exact` unknowns that no bound holds."""
        shared, pieces, is_least = self._shared, self._pieces, exact is self._free
        exact = exact[self._is_seen[exact]]
        if self._method.model.bounds:
            is_idle = np.abs(at.downhill) <= IDLE * at.size * self._squares.lengths
            is_inside = (point.x > pieces[:, 2]) & (point.x < pieces[:, 3])
            exact = exact[(is_inside | (is_idle & (self._thresholds == 0)))[exact]]
        if exact.size > MAX_FACTORED:
            if is_least:
                raise Unsuited("too many unknowns have no l1 penalty")
            return math.inf
        certificate = shared.certificate
        if certificate is None or not np.array_equal(certificate.exact, exact):
            certificate = Certificate(self._squares, exact)
        if is_least:
            shared.certificate = certificate
            if not certificate.is_possible:
                raise Unsuited("the columns with no l1 penalty are linearly dependent")
        gap, total = 2 * certificate.gap(pieces, at), dot(self._weights, self.costs(point))
        return gap / (total - gap) if gap < total else math.inf if gap else 0.0
