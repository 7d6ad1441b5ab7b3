"""The nonlinear model: minimise λ Σᵢ ρ(|rᵢ(x)|²) + Σₖ λₖ‖Aₖx − bₖ‖², with Cx = d and bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import (
    Array,
    Sparse,
    as_numbers,
    as_real,
    as_sparse,
    assign,
    frozen,
    require_finite,
)
from lsqfront.callback import Callback, PythonCallback
from lsqfront.errors import ProblemError
from lsqfront.losses import checked_loss
from lsqfront.ops.base import Operator, as_operator
from lsqfront.parts import Equality, Term
from lsqfront.problem import (
    CONSTRAINT_KINDS,
    Block,
    checked_bounds,
    checked_parts,
    naming,
    require_columns,
)
from lsqfront.solution import Minimum, Solution, Status

FIT = "fit"
"""The name of the nonlinear term."""
LOSSES = ("squared", "huber", "cauchy")
MAX_STARTS = 100_000
OUT_OF_TIME = "The time ran out before the search for a minimum was done; raise time_limit."


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearProblem:
    """A nonlinear term named "fit", with optional linear terms, constraints and bounds.

    A formula names the entries of the dicts `start` and `data`. A callable is called as
    `residual(x, **data)`, where x has the form of `start`: an array, or a dict of them.
    Linear terms and constraints act on the flat x, which holds the parameters in order.
    The parameters are real; the residuals and `data` may be complex.
    """

    residual: Any
    """A formula, a Python callable or a `Callback`."""
    start: Any
    jacobian: Any = None
    """For a callable: returns the dense or sparse derivatives of the residuals by the flat x."""
    data: Any = None
    """By name: arrays, and for `@` also sparse matrices and operators."""
    sparsity: Any = None
    """For a callable without a Jacobian: a matrix that is zero where the Jacobian always is."""
    terms: Mapping[str, Term] = field(default_factory=dict)
    constraints: Mapping[str, Equality] = field(default_factory=dict)
    bounds: tuple[Any, Any] | None = None
    """Lower and upper: each a number, one for each unknown, or a dict by parameter."""
    loss: str = "squared"
    """"huber" and "cauchy" give less say to residuals beyond `loss_scale`."""
    loss_scale: float = 1.0
    region: tuple[Any, Any] | None = None
    """The box, given like `bounds`, in which a multistart draws. It scales a sampled model too."""

    def __post_init__(self) -> None:
        assign(self, start=_checked_start(self.start))
        self._check_residual()
        terms = checked_parts(self.terms or {}, (Term,))
        constraints = checked_parts(self.constraints or {}, CONSTRAINT_KINDS)
        _require_plain_parts(terms, constraints)
        require_columns(terms, constraints, self.size)
        assign(self, terms=terms, constraints=constraints, bounds=self._checked_box(self.bounds))
        with naming("The region"):
            assign(self, region=self._checked_box(self.region))
        if self.sparsity is not None:
            assign(self, sparsity=_checked_sparsity(self.sparsity, self.size))
        assign(self, loss_scale=checked_loss(self.loss, self.loss_scale, LOSSES))

    @cached_property
    def flat_start(self) -> Array:
        parts = self.start.values() if isinstance(self.start, Mapping) else [self.start]
        return frozen(np.concatenate([part.ravel() for part in parts]))

    @cached_property
    def blocks(self) -> Mapping[str, Block]:
        """Where each named parameter lies in the flat x."""
        blocks, offset = {}, 0
        for name, value in self.start.items() if isinstance(self.start, Mapping) else ():
            blocks[name] = Block(offset, value.shape)
            offset += value.size
        return blocks

    @cached_property
    def callback(self) -> Callback | None:
        """The way to a residual that is code; None for a formula."""
        if isinstance(self.residual, str):
            return None
        if isinstance(self.residual, Callback):
            return self.residual
        return PythonCallback(self.residual, self.jacobian, self.data, self.x_shape, self.blocks)

    @property
    def size(self) -> int:
        return self.flat_start.size

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of a start of several dimensions, in which x comes back."""
        return None if self.blocks or self.start.ndim < 2 else self.start.shape

    @property
    def has_losses(self) -> bool:
        """As for a `Problem`, whether errors are those of the cost. Here they are always of x."""
        return False

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.shape or (self.size,)

    @property
    def default_weights(self) -> dict[str, float]:
        return {FIT: 1.0} | {name: term.weight for name, term in self.terms.items()}

    def search_box(self) -> tuple[Array, Array]:
        """The `region`; where it has no side, the bound; failing that, start ± max(|start|, 1)."""
        lower, upper = self.bounds or (-np.inf, np.inf)
        centre = np.clip(self.flat_start, lower, upper)
        reach = np.maximum(np.abs(centre), 1.0)
        low, high = np.array(lower), np.array(upper)
        if self.region is not None:
            low, high = (np.clip(side, lower, upper) for side in self.region)
        low = np.where(np.isfinite(low), low, np.minimum(centre, high) - reach)
        return low, np.where(np.isfinite(high), high, np.maximum(centre, low) + reach)

    def extended(
        self,
        terms: Mapping[str, Term] | None = None,
        constraints: Mapping[str, Equality] | None = None,
        bounds: tuple[Any, Any] | None = None,
    ) -> NonlinearProblem:
        """A copy with more terms or constraints (a known name is replaced), or other bounds."""
        more_terms = dict(self.terms) | dict(terms or {})
        more_constraints = dict(self.constraints) | dict(constraints or {})
        box = self.bounds if bounds is None else bounds
        return replace(self, terms=more_terms, constraints=more_constraints, bounds=box)

    def __reduce__(self) -> tuple[Any, ...]:
        values = (getattr(self, item.name) for item in fields(self))
        return NonlinearProblem, tuple(dict(v) if isinstance(v, Mapping) else v for v in values)

    def __repr__(self) -> str:
        return f"NonlinearProblem({self.size} unknowns, terms={list(self.default_weights)})"

    def _check_residual(self) -> None:
        data = {} if self.data is None else self.data
        if not isinstance(data, Mapping) or not all(isinstance(name, str) for name in data):
            raise ProblemError("data goes in a dict by name, such as {'t': times}.")
        if isinstance(self.residual, str):
            if not isinstance(self.start, Mapping):
                raise ProblemError("A formula needs its start as a dict, such as {'b1': 1.0}.")
            if self.jacobian is not None or self.sparsity is not None:
                raise ProblemError("A formula needs no jacobian or sparsity; leave them out.")
            if shared := sorted(set(data) & set(self.start)):
                raise ProblemError(f"{shared[0]!r} is in both start and data; rename one.")
            data = {name: _checked_data(value, name) for name, value in data.items()}
        elif not (callable(self.residual) or isinstance(self.residual, Callback)):
            kind = type(self.residual).__name__
            raise ProblemError(f"The residual must be a formula or a callable, not {kind}.")
        if self.jacobian is not None and not callable(self.jacobian):
            raise ProblemError("The jacobian must be a callable that returns a matrix.")
        assign(self, data=MappingProxyType(dict(data)))

    def _checked_box(self, box: Any) -> tuple[Array, Array] | None:
        if isinstance(box, tuple | list) and len(box) == 2:
            box = self._flat_side(box[0], -np.inf), self._flat_side(box[1], np.inf)
        return checked_bounds(box, self.size, self.shape)

    def _flat_side(self, side: Any, default: float) -> Any:
        if not isinstance(side, Mapping):
            return side
        flat = np.full(self.size, default)
        for name, given in side.items():
            if name not in self.blocks:
                raise ProblemError(f"A bound names {name!r}, which is not a parameter.")
            block, value = self.blocks[name], as_real(given, f"The bound of {name!r}")
            try:
                flat[block.span] = np.broadcast_to(value, block.shape).ravel()
            except ValueError:
                raise ProblemError(
                    f"The bound of {name!r} has shape {value.shape}, not {block.shape}."
                ) from None
        return flat


def merge_starts(solutions: Sequence[Solution], problem: NonlinearProblem) -> Solution:
    """The best of the solutions from several starts, listing each distinct minimum once.

    If time ran out for any, the search is unfinished, and its result is the lowest point of all.
    """
    low, high = problem.search_box()
    resolution = 1e-7 * (high - low).reshape(problem.x_shape)
    distinct: list[Minimum] = []
    for found in sorted((m for s in solutions for m in s.minima), key=lambda m: m.cost):
        for index, known in enumerate(distinct):
            if np.allclose(found.x, known.x, rtol=1e-4, atol=resolution):
                distinct[index] = replace(known, starts=known.starts + found.starts)
                break
        else:
            distinct.append(found)
    if any(OUT_OF_TIME in solution.message for solution in solutions):
        best = replace(min(solutions, key=_total_cost), status=Status.LIMIT, message=OUT_OF_TIME)
    else:
        best = min(solutions, key=lambda s: (not s.minima, _total_cost(s)))
    return replace(best, minima=tuple(distinct), iterations=sum(s.iterations for s in solutions))


def _total_cost(solution: Solution) -> float:
    """A term of infinite weight is a constraint, unless it is the only one: `fit`."""
    weights = dict(solution.weights)
    weights[FIT] = weights[FIT] if weights[FIT] < np.inf else 1.0
    total = sum(w * solution.costs[name] for name, w in weights.items() if 0 < w < np.inf)
    return np.inf if np.isnan(total) else total


def _checked_start(start: Any) -> Any:
    if not isinstance(start, Mapping):
        return np.atleast_1d(_real_array(start, "The start"))
    if not start or not all(isinstance(name, str) and name for name in start):
        raise ProblemError("The start needs at least one parameter, each named by text.")
    checked = {name: _real_array(value, f"The start of {name!r}") for name, value in start.items()}
    return MappingProxyType(checked)


def _real_array(values: Any, what: str) -> Array:
    return _filled_array(as_real(values, what), what)


def _filled_array(values: Any, what: str) -> Array:
    array = as_numbers(values, what)
    if array.size == 0:
        raise ProblemError(f"{what} is empty.")
    require_finite(np.atleast_1d(array), what)
    return array


def _checked_data(value: Any, name: str) -> Array | Operator:
    if not (isinstance(value, Operator) or sp.issparse(value)):
        array = _filled_array(value, f"Data {name!r}")
        return frozen(array != 0) if np.asarray(value).dtype == bool else array
    with naming(f"Data {name!r}"):
        return as_operator(value)


def _checked_sparsity(given: Any, size: int) -> Sparse:
    matrix = given if sp.issparse(given) else as_real(given, "The sparsity")
    if matrix.ndim != 2 or matrix.shape[1] != size:
        raise ProblemError(
            f"The sparsity has shape {matrix.shape}; it needs a row for each residual "
            f"and {size} columns."
        )
    return as_sparse(matrix if sp.issparse(matrix) else sp.csr_array(matrix), "The sparsity")


def _require_plain_parts(terms: Mapping[str, Term], constraints: Mapping[str, Equality]) -> None:
    if FIT in terms:
        raise ProblemError(
            f"The nonlinear term is named {FIT!r}; give the linear one another name."
        )
    if limits := [name for name, part in constraints.items() if not isinstance(part, Equality)]:
        raise ProblemError(
            f"Constraint {limits[0]!r}: a nonlinear problem takes equalities and bounds, but no "
            "Inequality or NormLimit."
        )
    for name, term in terms.items():
        if term.loss != "squared":
            raise ProblemError(
                f"Term {name!r}: the linear terms of a nonlinear problem are squared, and cannot "
                f"have the loss {term.loss!r}. Only its residual takes a `loss`."
            )
    parts = [(name, term.A, term.b) for name, term in terms.items()]
    parts += [(name, part.C, part.d) for name, part in constraints.items()]
    for name, operator, target in parts:
        values = np.zeros(0) if target is None else target
        if operator.is_complex or values.dtype.kind == "c" or values.shape[1:] not in ((), (1,)):
            raise ProblemError(
                f"In a nonlinear problem {name!r} must be real, with one right-hand side."
            )
