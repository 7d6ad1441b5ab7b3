"""The linear model: minimise Σₖ λₖ‖Aₖx − bₖ‖² subject to Cx = d and bounds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from lsqfront.arrays import (
    Array,
    as_count,
    as_finite,
    as_real,
    as_shape,
    assign,
    frozen,
    snapshot,
)
from lsqfront.errors import ProblemError
from lsqfront.ops.base import as_operator
from lsqfront.ops.dynamics import Outputs
from lsqfront.rows import as_rows, reference_rows
from lsqfront.structure import Structure


@dataclass(frozen=True, eq=False)
class Term:
    """One objective, Σᵢ row_weightsᵢ (Ax − b)ᵢ².

    `b` defaults to zero, and several columns of it are several problems with one matrix. A row
    that is masked in `A` or `b` is left out. `weight` holds where a call names no other.
    The `Problem` checks and copies the arrays, so that its errors can name the term.
    """

    A: Any
    b: Any = None
    weight: float = 1.0
    row_weights: Any = None

    def checked(self) -> Term:
        """This term with an `Operator`, read-only arrays, and masks turned into row weights."""
        matrix, target = self.A, self.b
        masks = [np.ma.getmaskarray(a) for a in (matrix, target) if np.ma.is_masked(a)]
        if np.ma.is_masked(target) and target.ndim == 2 and (masks[-1] != masks[-1][:, :1]).any():
            raise ProblemError("The columns of b are masked differently; solve them one by one.")
        operator = _checked_operator(_unmasked(matrix))
        rows = operator.shape[0]
        target = _checked_target(_unmasked(target), rows, "b")
        row_weights = _checked_row_weights(self.row_weights, rows)
        for mask in masks:
            kept = ~mask.reshape(rows, -1).any(axis=1)
            row_weights = frozen(kept if row_weights is None else row_weights * kept)
        return Term(operator, target, as_weight(self.weight, "The weight"), row_weights)

    @property
    def observed_rows(self) -> int:
        """How many rows count towards the cost."""
        rows = self.A.shape[0] if self.row_weights is None else np.count_nonzero(self.row_weights)
        return int(rows)


@dataclass(frozen=True, eq=False)
class Equality:
    """The constraint Cx = d. `d` defaults to zero.

    `multipliers=False` keeps this constraint's multipliers out of the solution, which saves
    sending one number a row.
    """

    C: Any
    d: Any = None
    multipliers: bool = True

    def checked(self) -> Equality:
        operator = _checked_operator(self.C)
        target = _checked_target(self.d, operator.shape[0], "d")
        return Equality(operator, target, bool(self.multipliers))


@dataclass(frozen=True)
class Block:
    """A named run of variables: the entries of the flat x from `start`, in C order."""

    start: int
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        start = as_count(self.start, "A block's start", minimum=0)
        assign(self, start=start, shape=as_shape(self.shape, "A block's size"))

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def of(self, x: Array) -> Any:
        """This block's entries of x, in its shape: a scalar where that is ()."""
        return x.reshape(-1)[self.span].reshape(self.shape)[()]


@dataclass(frozen=True, eq=False)
class Problem:
    """Named terms, with optional equality constraints and bounds `(lower, upper)`.

    A problem holds read-only copies of its arrays. `shape` is the shape in which x comes back,
    and `blocks` names parts of x. With several right-hand sides x gains a last axis.
    """

    terms: Mapping[str, Term]
    constraints: Mapping[str, Equality] = field(default_factory=dict)
    bounds: tuple[Any, Any] | None = None
    shape: tuple[int, ...] | None = None
    blocks: Mapping[str, Block] = field(default_factory=dict)

    def __post_init__(self) -> None:
        terms = checked_parts(self.terms, Term)
        constraints = checked_parts(self.constraints or {}, Equality)
        if not terms and not constraints:
            raise ProblemError("A problem needs at least one term or constraint.")
        assign(self, terms=terms, constraints=constraints)
        assign(self, blocks=MappingProxyType(dict(self.blocks or {})))
        if self.shape is not None:
            assign(self, shape=as_shape(self.shape, "A size in the problem's shape"))
        if self.size == 0:
            raise ProblemError("The problem has no unknowns: its matrices have no columns.")
        require_columns(terms, constraints, self.size)
        for name, block in self.blocks.items():
            if not isinstance(block, Block) or block.span.stop > self.size:
                raise ProblemError(f"Block {name!r} must be a Block within {self.size} unknowns.")
        assign(self, bounds=checked_bounds(self.bounds, self.size, self.shape))
        self._check_data()

    @property
    def size(self) -> int:
        """The number of unknowns for each right-hand side."""
        return math.prod(self.shape) if self.shape else int(self._operators()[0].shape[1])

    @property
    def columns(self) -> int | None:
        """The number of right-hand sides, or None where they are plain vectors."""
        return max((t.shape[1] for t in self._targets() if t.ndim == 2), default=None)

    @property
    def x_shape(self) -> tuple[int, ...]:
        """The shape of a solution's x."""
        return (self.shape or (self.size,)) + ((self.columns,) if self.columns else ())

    @property
    def default_weights(self) -> dict[str, float]:
        return {name: term.weight for name, term in self.terms.items()}

    @property
    def is_complex(self) -> bool:
        """Whether x is."""
        if any(operator.has_real_domain for operator in self._operators()):
            return False
        return any(operator.is_complex for operator in self._operators()) or any(
            target.dtype.kind == "c" for target in self._targets()
        )

    @cached_property
    def structure(self) -> Structure:
        """All but each b and d. Solvers keep their factors and uploads under it."""
        terms = {name: replace(term, b=None) for name, term in self.terms.items()}
        constraints = {name: replace(part, d=None) for name, part in self.constraints.items()}
        return Structure((terms, constraints, self.bounds, self.shape, self.blocks))

    @property
    def right_hand_sides(self) -> list[Array | None]:
        """Each term's b, and then each constraint's d."""
        return [t.b for t in self.terms.values()] + [c.d for c in self.constraints.values()]

    def with_data(self, data: Mapping[str, Any]) -> Problem:
        """A problem with another `b` or `d` for the named terms and constraints.

        It shares this one's structure, so a solver reuses its factors, plans and uploads. Values
        may be shaped as their builder takes them, such as an image for `fit`. For a trajectory,
        `"start"` moves the start and `"reference"` the reference. Gaps stay where they are.
        """
        if not isinstance(data, Mapping):
            raise ProblemError("Data goes in a dict by name, such as {'fit': b}.")
        sides, names = self.right_hand_sides, [*self.terms, *self.constraints]
        for name, values in data.items():
            if name in self.terms and name in self.constraints:
                raise ProblemError(f"{name!r} names both a term and a constraint; rename one.")
            if name in self.terms:
                with naming(f"Term {name!r}"):
                    term = self.terms[name]
                    sides[names.index(name)] = as_rows(values, term.A, term.row_weights, self.shape)
            elif name in self.constraints:
                with naming(f"Constraint {name!r}"):
                    operator = self.constraints[name].C
                    sides[names.index(name)] = as_rows(values, operator, None, self.shape)
            elif name == "reference" and (outputs := self._state_cost()):
                if "state" in data:
                    raise ProblemError("'reference' and 'state' set the same b; give only one.")
                sides[names.index("state")] = reference_rows(values, outputs)
            else:
                known = ", ".join(map(repr, names))
                raise ProblemError(f"No term or constraint {name!r}; this problem has {known}.")
        return self.with_right_hand_sides(sides)

    def with_right_hand_sides(self, sides: Sequence[Any]) -> Problem:
        """As `with_data`, from all the `right_hand_sides` as `Term` and `Equality` take them."""
        terms, constraints = dict(self.terms), dict(self.constraints)
        for (name, term), b in zip(self.terms.items(), sides[: len(terms)], strict=True):
            if b is not term.b:
                with naming(f"Term {name!r}"):
                    terms[name] = replace(term, b=_checked_target(b, term.A.shape[0], "b"))
        for (name, part), d in zip(self.constraints.items(), sides[len(terms) :], strict=True):
            if d is not part.d:
                with naming(f"Constraint {name!r}"):
                    constraints[name] = replace(part, d=_checked_target(d, part.C.shape[0], "d"))
        problem = object.__new__(Problem)  # The structure has passed its checks already.
        vars(problem).update(vars(self), structure=self.structure)
        assign(problem, terms=MappingProxyType(terms), constraints=MappingProxyType(constraints))
        problem._check_data()
        return problem

    def extended(
        self,
        terms: Mapping[str, Term] | None = None,
        constraints: Mapping[str, Equality] | None = None,
        bounds: tuple[Any, Any] | None = None,
    ) -> Problem:
        """A copy with more terms or constraints (a known name is replaced), or other bounds."""
        return replace(
            self,
            terms={**self.terms, **(terms or {})},
            constraints={**self.constraints, **(constraints or {})},
            bounds=self.bounds if bounds is None else bounds,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Mapping proxies cannot be copied or sent to another process.
        terms, constraints, blocks = map(dict, (self.terms, self.constraints, self.blocks))
        return Problem, (terms, constraints, self.bounds, self.shape, blocks)

    def __repr__(self) -> str:
        return (
            f"Problem({self.size} unknowns, terms={list(self.terms)}, "
            f"constraints={list(self.constraints)}, bounded={self.bounds is not None})"
        )

    def _operators(self) -> list[Any]:
        return [t.A for t in self.terms.values()] + [c.C for c in self.constraints.values()]

    def _targets(self) -> list[Array]:
        return [target for target in self.right_hand_sides if target is not None]

    def _check_data(self) -> None:
        if len({t.shape[1] for t in self._targets() if t.ndim == 2} - {1}) > 1:
            raise ProblemError("The right-hand sides differ in their number of columns.")
        if self.bounds is not None and self.is_complex:
            raise ProblemError("Bounds need real data: complex numbers have no order.")

    def _state_cost(self) -> Outputs | None:
        """The operator of a trajectory's term `state`."""
        operator = self.terms["state"].A if "state" in self.terms else None
        return operator if isinstance(operator, Outputs) and operator.times is None else None


PartT = TypeVar("PartT", Term, Equality)


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts the name of a term or constraint in front of any `ProblemError` raised inside."""
    try:
        yield
    except ProblemError as error:
        raise ProblemError(f"{subject}: {error}") from None


def checked_parts(parts: Mapping[str, PartT], kind: type[PartT]) -> Mapping[str, PartT]:
    """A read-only mapping of checked terms or constraints."""
    label = "Term" if kind is Term else "Constraint"
    if not isinstance(parts, Mapping):
        raise ProblemError(f"{label}s go in a dict by name: {{'name': lf.{kind.__name__}(...)}}.")
    result = {}
    for name, part in parts.items():
        if not isinstance(name, str) or not name:
            raise ProblemError(f"{label} names must be non-empty text, not {name!r}.")
        if not isinstance(part, kind):
            raise ProblemError(f"{label} {name!r} must be an lf.{kind.__name__}.")
        with naming(f"{label} {name!r}"):
            result[name] = part.checked()
    return MappingProxyType(result)


def require_columns(
    terms: Mapping[str, Term], constraints: Mapping[str, Equality], size: int
) -> None:
    operators = [(f"Term {name!r}", term.A) for name, term in terms.items()]
    operators += [(f"Constraint {name!r}", part.C) for name, part in constraints.items()]
    for subject, operator in operators:
        if operator.shape[1] != size:
            raise ProblemError(
                f"{subject} has {operator.shape[1]} columns but x has {size} entries; "
                f"rebuild it with {size} columns."
            )


def checked_bounds(
    bounds: Any, size: int, shape: tuple[int, ...] | None = None
) -> tuple[Array, Array] | None:
    """Two flat arrays, each of one entry or of `size`; None where nothing is bounded."""
    if bounds is None:
        return None
    if not isinstance(bounds, Collection) or len(bounds) != 2:
        raise ProblemError("Bounds are a pair (lower, upper); use None for a side with no bound.")
    sides = []
    for given, name, default in zip(bounds, ("lower", "upper"), (-np.inf, np.inf), strict=True):
        side = as_real(default if given is None else given, f"The {name} bound")
        if side.size != 1 and side.shape not in ((size,), (size, 1), shape):
            raise ProblemError(
                f"The {name} bound has shape {side.shape} but x has {size} entries; "
                "give one number, or one for each unknown."
            )
        if np.isnan(side).any() or (side == -default).any():
            raise ProblemError(f"The {name} bound holds NaN or {-default}; {default} means none.")
        sides.append(side.ravel())
    lower, upper = sides
    if (crossed := lower > upper).any():
        raise ProblemError(f"The lower bound exceeds the upper one at index {crossed.argmax()}.")
    return (lower, upper) if np.isfinite(lower).any() or np.isfinite(upper).any() else None


def as_weight(value: Any, what: str) -> float:
    weight = as_real(value, what)
    if weight.size != 1:
        raise ProblemError(f"{what} must be one number; use sweep for several.")
    if not weight.item() >= 0:
        raise ProblemError(f"{what} is {weight.item()}; a weight cannot be negative or NaN.")
    return abs(float(weight.item()))


def _checked_operator(value: Any) -> Any:
    operator = as_operator(value)
    _ = operator.is_complex_linear  # Runs the tests of any external code in it.
    return operator


def _unmasked(values: Any) -> Any:
    return values.filled(0) if np.ma.isMaskedArray(values) else values


def _checked_target(values: Any, rows: int, what: str) -> Array | None:
    if values is None:
        return None
    target = as_finite(values, what)
    if target.ndim == 0:
        return frozen(np.full(rows, target))
    if target.ndim > 2 or len(target) != rows or target.shape[1:] == (0,):
        raise ProblemError(
            f"{what} has shape {target.shape} but the matrix has {rows} rows; "
            f"give it shape ({rows},), or ({rows}, k) for k right-hand sides."
        )
    return target


def _checked_row_weights(values: Any, rows: int) -> Array | None:
    if values is None:
        return None
    if type(values) is np.ndarray and values.dtype == bool:
        weights = snapshot(values, bool)  # A mask travels at one byte a row.
    else:
        weights = as_finite(_unmasked(values), "row_weights")
        if weights.dtype.kind == "c" or (weights < 0).any():
            raise ProblemError("row_weights must be real and cannot be negative.")
    if weights.size != rows:
        raise ProblemError(f"row_weights has {weights.size} entries for {rows} rows.")
    return weights.ravel()
