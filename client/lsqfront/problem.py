"""The linear model: minimise Σₖ λₖ lossₖ(Aₖx − bₖ) subject to Cx = d, limits and bounds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from lsqfront.arrays import Array, as_count, as_real, as_shape, assign, changed
from lsqfront.errors import ProblemError
from lsqfront.first_move import LAST_INPUT, first_moves, first_name, has_first_move
from lsqfront.limits import AnyLimit, Inequality, NormLimit
from lsqfront.ops.dynamics import Outputs
from lsqfront.parts import Equality, Term
from lsqfront.rows import Shape, reference_rows
from lsqfront.structure import Structure

Constraint: TypeAlias = Equality | Inequality | NormLimit
Part: TypeAlias = Term | Constraint

CONSTRAINT_KINDS = (Equality, Inequality, NormLimit)
"""In the order in which a problem keeps them."""


@dataclass(frozen=True)
class Block:
    """A named run of variables: the entries of the flat x from `start`, in C order."""

    start: int
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        start = as_count(self.start, "A block's start", minimum=0)
        assign(self, start=start, shape=as_shape(self.shape, "A block's size"))

    @cached_property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def of(self, x: Array) -> Any:
        """This block's entries of x, in its shape: a scalar where that is ()."""
        return x.reshape(-1)[self.span].reshape(self.shape)[()]


@dataclass(frozen=True, eq=False)
class Problem:
    """Named terms, with optional constraints and bounds `(lower, upper)`.

    A problem holds read-only copies of its arrays. It keeps its constraints in order of kind:
    each `Equality`, each `Inequality`, and then each `NormLimit`. `shape` is the shape in which x
    comes back, and `blocks` names parts of x. With several right-hand sides x gains a last axis,
    and the same limits hold for each.
    """

    terms: Mapping[str, Term]
    constraints: Mapping[str, Any] = field(default_factory=dict)
    bounds: tuple[Any, Any] | None = None
    shape: tuple[int, ...] | None = None
    blocks: Mapping[str, Block] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.shape is not None:
            assign(self, shape=as_shape(self.shape, "A size in the problem's shape"))
        terms = checked_parts(self.terms, (Term,))
        constraints = checked_parts(self.constraints or {}, CONSTRAINT_KINDS, self.shape)
        if not terms and not constraints:
            raise ProblemError("A problem needs at least one term or constraint.")
        assign(self, terms=terms, constraints=constraints)
        assign(self, blocks=MappingProxyType(dict(self.blocks or {})))
        if self.size == 0:
            raise ProblemError("The problem has no unknowns: its matrices have no columns.")
        require_columns(terms, constraints, self.size)
        for name, block in self.blocks.items():
            if not isinstance(block, Block) or block.span.stop > self.size:
                raise ProblemError(f"Block {name!r} must be a Block within {self.size} unknowns.")
        assign(self, bounds=checked_bounds(self.bounds, self.size, self.shape))
        self._check_data()

    @cached_property
    def size(self) -> int:
        """The number of unknowns for each right-hand side."""
        return math.prod(self.shape) if self.shape else int(self.parts[0].operator.shape[1])

    @cached_property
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

    @cached_property
    def is_complex(self) -> bool:
        """Whether x is."""
        return self._holds_complex() and not any(p.operator.has_real_domain for p in self.parts)

    @cached_property
    def has_losses(self) -> bool:
        """Whether some cost is not a sum of squares."""
        return any(term.loss != "squared" for term in self.terms.values())

    @cached_property
    def equalities(self) -> Mapping[str, Equality]:
        pairs = self.constraints.items()
        return MappingProxyType({n: part for n, part in pairs if isinstance(part, Equality)})

    @cached_property
    def limits(self) -> Mapping[str, AnyLimit]:
        """The inequalities, and then the norm limits."""
        pairs = self.constraints.items()
        return MappingProxyType({n: part for n, part in pairs if not isinstance(part, Equality)})

    @property
    def parts(self) -> list[Part]:
        """Each term, and then each constraint."""
        return [*self.terms.values(), *self.constraints.values()]

    @cached_property
    def structure(self) -> Structure:
        """All but the `right_hand_sides`. Solvers keep their factors and uploads under it."""
        terms, constraints = map(without_data, (self.terms, self.constraints))
        return Structure((terms, constraints, self.bounds, self.shape, self.blocks))

    @property
    def right_hand_sides(self) -> list[Any]:
        """Each b, each d, each (lower, upper), and then each (at_most, centre)."""
        return [part.right_hand_side for part in self.parts]

    def with_data(self, data: Mapping[str, Any]) -> Problem:
        """A problem with other numbers for the named terms and constraints.

        It shares this one's structure, so a solver reuses its factors, plans and uploads. Values
        may be shaped as their builder takes them, such as an image for `fit`. An `Inequality`
        takes (lower, upper), a `NormLimit` takes `at_most`, and either takes a dict by field.
        For a trajectory, `"start"`, `"reference"` and `"last_input"` are as its builder takes
        them. Gaps stay where they are.
        """
        if not isinstance(data, Mapping):
            raise ProblemError("Data goes in a dict by name, such as {'fit': b}.")
        terms, constraints, has_last_input = {}, {}, False
        for name, values in data.items():
            if name in self.terms and name in self.constraints:
                raise ProblemError(f"{name!r} names both a term and a constraint; rename one.")
            if name in self.terms:
                with naming(f"Term {name!r}"):
                    terms[name] = self.terms[name].with_data(values, self.shape)
            elif name in self.constraints:
                with naming(f"Constraint {name!r}"):
                    constraints[name] = self.constraints[name].with_data(values, self.shape)
            elif name == "reference" and (outputs := self._state_cost()):
                if "state" in data:
                    raise ProblemError("'reference' and 'state' set the same b; give only one.")
                b = reference_rows(values, outputs)
                terms["state"] = self.terms["state"].with_right_hand_side(b)
            elif name == LAST_INPUT:
                has_last_input = True
            else:
                known = ", ".join(map(repr, [*self.terms, *self.constraints]))
                raise ProblemError(f"No term or constraint {name!r}; this problem has {known}.")
        if has_last_input:
            limits = {name: constraints.get(name, limit) for name, limit in self.limits.items()}
            constraints = first_moves(limits, data[LAST_INPUT]) | constraints
        for name in constraints:
            if has_first_move(self.limits, name) and first_name(name) not in constraints:
                raise ProblemError(
                    f"Give {LAST_INPUT!r} with {name!r}, so that the first move follows it."
                )
        return self._with_parts(terms, constraints)

    def with_right_hand_sides(self, sides: Sequence[Any]) -> Problem:
        """As `with_data`, from all the `right_hand_sides` as the parts' constructors take them."""
        count = len(self.terms)
        return self._with_parts(
            _with_sides(self.terms, sides[:count], "Term", self.shape),
            _with_sides(self.constraints, sides[count:], "Constraint", self.shape),
        )

    def extended(
        self,
        terms: Mapping[str, Term] | None = None,
        constraints: Mapping[str, Constraint] | None = None,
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

    def _with_parts(self, terms: dict[str, Any], constraints: dict[str, Any]) -> Problem:
        """With parts that differ only in their data. What they leave true stays cached."""
        problem = changed(
            self, structure=self.structure, columns=self.columns, is_complex=self.is_complex
        )
        fields, is_alike = vars(problem), True
        for attribute, parts in (("terms", terms), ("constraints", constraints)):
            if not parts:
                continue
            merged = fields[attribute].copy()
            for name, part in parts.items():
                if isinstance(part, (Term, Equality)):
                    is_alike &= _form(part.right_hand_side) == _form(merged[name].right_hand_side)
                merged[name] = part
            fields[attribute] = MappingProxyType(merged)
        for name, part in constraints.items():
            view = "equalities" if isinstance(part, Equality) else "limits"
            fields[view] = MappingProxyType(getattr(problem, view) | {name: part})
        if not is_alike:
            del fields["columns"], fields["is_complex"]
            problem._check_data()
        return problem

    def _targets(self) -> list[Array]:
        sides = [t.b for t in self.terms.values()] + [c.d for c in self.equalities.values()]
        return [side for side in sides if side is not None]

    def _holds_complex(self) -> bool:
        return any(part.operator.is_complex for part in self.parts) or any(
            target.dtype.kind == "c" for target in self._targets()
        )

    def _check_data(self) -> None:
        if len({t.shape[1] for t in self._targets() if t.ndim == 2} - {1}) > 1:
            raise ProblemError("The right-hand sides differ in their number of columns.")
        if self.bounds is not None and self.is_complex:
            raise ProblemError("Bounds need real data: complex numbers have no order.")
        if self.limits and self._holds_complex():
            raise ProblemError(
                f"The limit {next(iter(self.limits))!r} needs a problem with real matrices and "
                "data; write the real and imaginary parts as rows and unknowns of their own."
            )

    def _state_cost(self) -> Outputs | None:
        """The operator of a trajectory's term `state`."""
        operator = self.terms["state"].A if "state" in self.terms else None
        return operator if isinstance(operator, Outputs) and operator.times is None else None


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts the name of a term or constraint in front of any `ProblemError` raised inside."""
    try:
        yield
    except ProblemError as error:
        raise ProblemError(f"{subject}: {error}") from None


def checked_parts(
    parts: Mapping[str, Any], kinds: tuple[type, ...], x_shape: Shape = None
) -> Mapping[str, Any]:
    """A read-only mapping of checked terms or constraints, in the order of their `kinds`."""
    label, names = "Term" if Term in kinds else "Constraint", [f"lf.{k.__name__}" for k in kinds]
    if not isinstance(parts, Mapping):
        raise ProblemError(f"{label}s go in a dict by name: {{'name': {names[0]}(...)}}.")
    result = {}
    for name, part in parts.items():
        if not isinstance(name, str) or not name:
            raise ProblemError(f"{label} names must be non-empty text, not {name!r}.")
        if not isinstance(part, kinds):
            raise ProblemError(f"{label} {name!r} must be an {' or '.join(names)}.")
        with naming(f"{label} {name!r}"):
            result[name] = parts[name].checked(x_shape)
    return MappingProxyType(dict(sorted(result.items(), key=lambda e: kinds.index(type(e[1])))))


def without_data(parts: Mapping[str, Part]) -> dict[str, Part]:
    return {name: changed(part, **dict.fromkeys(part.DATA)) for name, part in parts.items()}


def require_columns(
    terms: Mapping[str, Term], constraints: Mapping[str, Constraint], size: int
) -> None:
    operators = [(f"Term {name!r}", term.A) for name, term in terms.items()]
    operators += [(f"Constraint {name!r}", part.operator) for name, part in constraints.items()]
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


def _with_sides(
    parts: Mapping[str, Any], sides: Sequence[Any], label: str, x_shape: Shape
) -> dict[str, Any]:
    """Those of the parts that `sides` changes."""
    moved = {}
    for (name, part), side in zip(parts.items(), sides, strict=True):
        try:
            if (other := part.with_right_hand_side(side, x_shape)) is not part:
                moved[name] = other
        except ProblemError as error:  # Entering `naming` for each part would double the time.
            raise ProblemError(f"{label} {name!r}: {error}") from None
    return moved


def _form(target: Array | None) -> tuple[tuple[int, ...], bool]:
    """The columns of a right-hand side, and whether it is complex."""
    return ((), False) if target is None else (target.shape[1:], target.dtype.kind == "c")
