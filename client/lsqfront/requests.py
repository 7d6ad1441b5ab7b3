"""What can be asked of a solver. A request checks itself when it is made."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lsqfront.arrays import Array, as_count, as_finite, as_real, assign, frozen
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.parts import as_weight
from lsqfront.problem import Problem
from lsqfront.rules import Budget, Knee, Rule

AnyProblem: TypeAlias = Problem | NonlinearProblem

MAX_POINTS = 100_000


@dataclass(frozen=True, eq=False)
class Options:
    """How to solve, and what to send back beside x."""

    tol: float | None = None
    """The relative error allowed: in each block of x, or with a loss other than the square, in the
    total cost. By default it is 1e-8, or 1e-4 for the `splitting` method.
    """
    method: str | None = None
    """Forces one method in place of the planner's choice."""
    x0: Any = None
    """A start. For a linear problem it never changes the answer beyond `tol`."""
    null_space: bool = False
    """Asks for an orthonormal basis of the directions that change no cost or constraint."""
    standard_errors: bool = False
    """Asks for sqrt(s² diag(H⁻¹)), with H = Σ λAᵀA and s² the cost per degree of freedom."""
    covariance: Any = None
    """Index pairs (i, j) into the flat x: asks for those entries of H⁻¹, without the s²."""
    linearisation: str | None = None
    """Nonlinear: "sampled" fits an affine model to samples in place of a Jacobian."""
    max_iterations: int | None = None
    """The most iterations for one point; for a nonlinear problem, steps from one start."""
    starts: int = 1
    """Nonlinear: how many starts to try, the problem's own first."""
    first_start: int = 0
    """Nonlinear: where in the seeded sequence of starts to begin."""
    seed: int = 0
    time_limit: float | None = None
    """The seconds that the whole solve, sweep or choice may take."""

    def __post_init__(self) -> None:
        if self.tol is not None:
            tol = np.float64(self.tol) if type(self.tol) is float else as_real(self.tol, "tol")
            if tol.size != 1 or not 0 < tol.item() < 1:
                raise ProblemError(f"tol must lie between 0 and 1, not {self.tol}.")
            assign(self, tol=tol.item())
        assign(self, starts=as_count(self.starts, "starts"))
        assign(self, seed=as_count(self.seed, "seed", minimum=0))
        assign(self, first_start=as_count(self.first_start, "first_start", minimum=0))
        if self.max_iterations is not None:
            assign(self, max_iterations=as_count(self.max_iterations, "max_iterations"))
        if self.time_limit is not None:
            seconds = as_real(self.time_limit, "time_limit")
            if seconds.size != 1 or not seconds.item() > 0:
                raise ProblemError(f"time_limit must be positive seconds, not {self.time_limit}.")
            assign(self, time_limit=seconds.item())
        if self.x0 is not None:
            assign(self, x0=as_finite(self.x0, "x0"))
        if self.covariance is not None:
            pairs = np.array(self.covariance)
            if pairs.dtype.kind not in "iu" or pairs.ndim != 2 or pairs.shape[1] != 2:
                raise ProblemError("covariance is a list of index pairs, such as [(0, 0), (0, 1)].")
            assign(self, covariance=frozen(pairs.astype(np.int64)))

    @property
    def tolerance(self) -> float:
        return self.tol or 1e-8

    @property
    def first_order_tolerance(self) -> float:
        return self.tol or 1e-4

    @property
    def wants_statistics(self) -> bool:
        return self.null_space or self.standard_errors or self.covariance is not None

    def check_against(self, problem: AnyProblem) -> None:
        if self.x0 is not None and self.x0.size != math.prod(problem.x_shape):
            raise ProblemError(f"x0 has shape {self.x0.shape} but x has shape {problem.x_shape}.")
        pairs = self.covariance
        if pairs is not None and ((pairs < 0) | (pairs >= problem.size)).any():
            raise ProblemError(f"covariance indices must lie between 0 and {problem.size - 1}.")


@dataclass(frozen=True, eq=False)
class SolveRequest:
    problem: AnyProblem
    weights: Mapping[str, float] = field(default_factory=dict)
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        assign(self, weights=_all_weights(self.problem, self.weights))
        _require_one_infinite([name for name, w in self.weights.items() if w == math.inf])
        self.options.check_against(self.problem)


@dataclass(frozen=True, eq=False)
class Axis:
    """One swept term. With no weights, the solver picks them."""

    term: str
    weights: Any = None

    def __post_init__(self) -> None:
        if self.weights is None:
            return
        what = f"The weights of {self.term!r}"
        weights = as_real(self.weights, what).ravel()
        if weights.size == 0:
            raise ProblemError(f"{what} are empty; leave them out and the solver picks them.")
        as_weight(weights.min(), f"A weight of {self.term!r}")
        assign(self, weights=weights)


@dataclass(frozen=True, eq=False)
class SweepRequest:
    """Every combination of the axes' weights, with the other terms at `fixed`."""

    problem: AnyProblem
    axes: tuple[Axis, ...]
    fixed: Mapping[str, float] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    solutions: bool = True
    delivered: Any = None
    """Points to leave out when a sweep is resumed: a row of swept weights for each."""

    def __post_init__(self) -> None:
        assign(self, fixed=_fixed_weights(self.problem, self.fixed, self.terms))
        if not self.axes or len(set(self.terms)) < len(self.axes):
            raise ProblemError("A sweep needs at least one term, and each term once.")
        if len(self.axes) > 1 and self.count is None:
            raise ProblemError("A sweep over several terms needs weights for each of them.")
        require_few_points(self.count or 0)
        _require_one_infinite(
            [name for name, weight in self.fixed.items() if weight == math.inf]
            + [a.term for a in self.axes if a.weights is not None and np.isinf(a.weights).any()]
        )
        self.options.check_against(self.problem)
        if self.delivered is not None:
            delivered = as_real(self.delivered, "delivered")
            if delivered.ndim != 2 or delivered.shape[1] != len(self.axes):
                raise ProblemError("delivered needs a row for each point, a column for each axis.")
            assign(self, delivered=delivered)

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(axis.term for axis in self.axes)

    @property
    def count(self) -> int | None:
        """The number of points, or None where the solver picks them."""
        if any(axis.weights is None for axis in self.axes):
            return None
        return math.prod(axis.weights.size for axis in self.axes)

    def delivered_points(self) -> Counter[tuple[float, ...]]:
        return Counter(map(tuple, [] if self.delivered is None else self.delivered.tolist()))

    def pending_points(self) -> Array:
        """A row of swept weights for each point still to be sent. Needs given weights."""
        pending = pending_points(self.axes, self.delivered_points().elements())
        return np.array(pending).reshape(-1, len(self.axes))


@dataclass(frozen=True, eq=False)
class ChooseRequest:
    problem: AnyProblem
    term: str
    rule: Rule
    fixed: Mapping[str, float] = field(default_factory=dict)
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        assign(self, fixed=_fixed_weights(self.problem, self.fixed, (self.term,)))
        _require_one_infinite([name for name, w in self.fixed.items() if w == math.inf])
        self.options.check_against(self.problem)
        if not isinstance(self.rule, Rule):
            raise ProblemError(
                "The rule must be lf.Auto(), lf.Knee(), lf.GCV(), lf.Discrepancy(sigma) or "
                f"lf.Budget(term, at_most), not {self.rule!r}."
            )
        if not any(self.fixed.values()):
            raise ProblemError(f"Nothing opposes {self.term!r}: give another term a weight.")
        if isinstance(self.rule, Budget):
            _require_term(self.problem, self.rule.term)
        elif not isinstance(self.rule, Knee) and not self.fixed.get(self.fit):
            raise ProblemError(f"The data term {self.fit!r} must be another term, with a weight.")

    @property
    def fit(self) -> str:
        """The term that holds the data."""
        first = next(name for name, weight in self.fixed.items() if weight)
        return getattr(self.rule, "fit", None) or first


@dataclass(frozen=True, eq=False)
class ExplainRequest(SolveRequest):
    """Asks which methods that solve would try, or with `sweep`, a sweep or a choice."""

    sweep: bool = False


Request: TypeAlias = SolveRequest | SweepRequest | ChooseRequest


def sweep_axes(term: str | Mapping[str, Any], weights: Any) -> tuple[Axis, ...]:
    """The axes that the arguments of `sweep` describe."""
    if not isinstance(term, Mapping):
        return (Axis(term, weights),)
    if weights is not None:
        raise ProblemError("Give the weights inside the dict of terms, not beside it.")
    return tuple(Axis(name, values) for name, values in term.items())


def require_few_points(count: int) -> None:
    if count > MAX_POINTS:
        raise ProblemError(f"The sweep has {count} points; the limit is {MAX_POINTS}.")


def pending_points(
    axes: Iterable[Axis], delivered: Iterable[tuple[float, ...]]
) -> list[tuple[float, ...]]:
    """Each combination of the axes' weights, less those delivered. Repeats count."""
    points = Counter(itertools.product(*(axis.weights.tolist() for axis in axes)))
    return list((points - Counter(delivered)).elements())


def _require_term(problem: AnyProblem, name: Any) -> None:
    if not isinstance(name, str) or name not in problem.default_weights:
        known = ", ".join(map(repr, problem.default_weights))
        raise ProblemError(f"Unknown term {name!r}; this problem has {known}.")


def _all_weights(problem: AnyProblem, given: Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(problem, Problem | NonlinearProblem):
        raise ProblemError(f"Expected an lf.Problem, not {type(problem).__name__}.")
    if not isinstance(given, Mapping | None):
        raise ProblemError("Weights go in a dict by term, such as {'smooth': 0.1}.")
    weights = problem.default_weights
    for name, weight in (given or {}).items():
        _require_term(problem, name)
        weights[name] = as_weight(weight, f"The weight of {name!r}")
    return weights


def _fixed_weights(
    problem: AnyProblem, given: Mapping[str, float] | None, swept: tuple[str, ...]
) -> dict[str, float]:
    weights = _all_weights(problem, given)
    for name in swept:
        _require_term(problem, name)
        if name in (given or {}):
            raise ProblemError(f"Term {name!r} cannot be both swept and fixed.")
    return {name: weight for name, weight in weights.items() if name not in swept}


def _require_one_infinite(names: list[str]) -> None:
    if len(names) > 1:
        raise ProblemError(
            f"Terms {names[0]!r} and {names[1]!r} both have an infinite weight, so neither "
            "comes first; make one finite, or make it a constraint."
        )
