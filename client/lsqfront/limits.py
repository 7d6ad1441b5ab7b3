"""The constraints that leave some room: l ≤ Gx ≤ u, and ‖Fx − c‖ ≤ r."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

from lsqfront.arrays import Array, as_finite_real, as_real, changed, frozen
from lsqfront.errors import ProblemError
from lsqfront.groups import as_groups, group_count, group_labels
from lsqfront.ops.base import Operator, as_operator, checked_operator
from lsqfront.rows import Shape, for_each_row


@dataclass(frozen=True, eq=False)
class Inequality:
    """The constraint lower ≤ Gx ≤ upper. A side is a number, one for each row, or None.

    A row's multiplier is positive on its upper limit and negative on its lower one. In a
    `Problem` each side is a flat array, of one entry or one for each row, with ±inf for none.
    """

    G: Any
    lower: Any = None
    upper: Any = None
    multipliers: bool = True

    DATA: ClassVar[tuple[str, ...]] = ("lower", "upper")

    @property
    def operator(self) -> Any:
        return self.G

    @property
    def right_hand_side(self) -> tuple[Any, Any]:
        return self.lower, self.upper

    def checked(self, x_shape: Shape = None) -> Inequality:
        part = Inequality(_real_operator(self.G), multipliers=bool(self.multipliers))
        return part.with_right_hand_side(self.right_hand_side, x_shape)

    def with_data(self, values: Any, x_shape: Shape = None) -> Inequality:
        """From a pair (lower, upper), or a dict with either."""
        if isinstance(values, Mapping):
            values = _updated(self, values)
        elif not isinstance(values, tuple | list) or len(values) != 2:
            raise ProblemError("Give a pair (lower, upper), or a dict such as {'upper': 1}.")
        return self.with_right_hand_side(values, x_shape)

    def with_right_hand_side(self, side: tuple[Any, Any], x_shape: Shape = None) -> Inequality:
        lower, upper = side
        if lower is None and upper is None:
            raise ProblemError("It needs a lower or an upper side; to lift it, give upper=inf.")
        if lower is self.lower and upper is self.upper:
            return self
        if lower is None or lower is not self.lower:
            lower = self._side(lower, "lower", -np.inf, x_shape)
        if upper is None or upper is not self.upper:
            upper = self._side(upper, "upper", np.inf, x_shape)
        if (crossed := lower > upper).any():
            row = crossed.argmax()
            low, high = (np.broadcast_to(s, crossed.shape)[row] for s in (lower, upper))
            raise ProblemError(f"lower exceeds upper at row {row}: {low} > {high}.")
        return changed(self, lower=lower, upper=upper)

    def _side(self, given: Any, name: str, absent: float, x_shape: Shape) -> Array:
        side = as_real(absent if given is None else given, name)
        side = for_each_row(side, name, self.G, x_shape)
        if not (is_valid := side < np.inf if absent < 0 else side > -np.inf).all():
            row = is_valid.argmin()
            held = "NaN" if np.isnan(side[row]) else side[row]
            raise ProblemError(f"{name} holds {held} at row {row}; {absent} means no limit.")
        return side


@dataclass(frozen=True, eq=False)
class NormLimit:
    """The length of Fx − centre, or of each group of its rows, is at most `at_most`.

    `groups` is a whole number k, for runs of k rows, or a label for each row. Groups come in the
    sorted order of their labels. `at_most` is a number, or one for each group.

    A group's multiplier z is never negative. Raising its `at_most` by d lowers the weighted cost
    by about 2zd.
    """

    F: Any
    at_most: Any
    centre: Any = None
    groups: Any = None
    multipliers: bool = True

    DATA: ClassVar[tuple[str, ...]] = ("at_most", "centre")

    @property
    def operator(self) -> Any:
        return self.F

    @property
    def right_hand_side(self) -> tuple[Any, Any]:
        return self.at_most, self.centre

    @cached_property
    def count(self) -> int:
        """The number of groups."""
        rows = as_operator(self.F).shape[0]
        groups = as_groups(self.groups, rows)
        return 1 if groups is None else group_count(groups, rows)

    def labels(self) -> Array:
        """The number of each row's group, from 0 to `count` − 1."""
        rows = as_operator(self.F).shape[0]
        groups = as_groups(self.groups, rows)
        if groups is None:
            return np.zeros(rows, np.int64)
        return group_labels(groups, rows).astype(np.int64, copy=False)

    def checked(self, x_shape: Shape = None) -> NormLimit:
        operator = _real_operator(self.F)
        groups = as_groups(self.groups, operator.shape[0])
        part = NormLimit(operator, None, None, groups, bool(self.multipliers))
        return part.with_right_hand_side(self.right_hand_side, x_shape)

    def with_data(self, values: Any, x_shape: Shape = None) -> NormLimit:
        """From `at_most`, or a dict with that or `centre`."""
        side = _updated(self, values) if isinstance(values, Mapping) else (values, self.centre)
        return self.with_right_hand_side(side, x_shape)

    def with_right_hand_side(self, side: tuple[Any, Any], x_shape: Shape = None) -> NormLimit:
        at_most, centre = side
        if at_most is None:
            raise ProblemError("It needs at_most; to lift it, give at_most=inf.")
        if at_most is self.at_most and centre is self.centre:
            return self
        if at_most is not self.at_most:
            at_most = self._radii(at_most)
        if centre is not None and centre is not self.centre:
            centre = for_each_row(as_finite_real(centre, "centre"), "centre", self.F, x_shape)
            if centre.size != self.F.shape[0]:
                centre = frozen(np.full(self.F.shape[0], centre[0]))
        return changed(self, at_most=at_most, centre=centre)

    def _radii(self, given: Any) -> Array:
        radii = as_real(given, "at_most").ravel()
        if radii.size not in (1, self.count):
            held = "all rows are one group" if self.groups is None else f"there are {self.count}"
            raise ProblemError(
                f"at_most has {radii.size} entries; give one number, or one for each group: {held}."
            )
        if not (is_valid := radii >= 0).all():
            group = is_valid.argmin()
            raise ProblemError(
                f"at_most is {radii[group]} for group {group}; a length cannot be negative or NaN."
            )
        return radii


AnyLimit: TypeAlias = Inequality | NormLimit


def _real_operator(value: Any) -> Operator:
    operator = checked_operator(value)
    if operator.is_complex:
        raise ProblemError("A limit needs a real matrix, not a complex one.")
    return operator


def _updated(limit: AnyLimit, values: Mapping[str, Any]) -> tuple[Any, Any]:
    """The limit's right-hand side, with the fields that `values` names replaced."""
    first, second = limit.DATA
    for name in values:
        if name not in limit.DATA:
            raise ProblemError(f"Its data are {first!r} and {second!r}, not {name!r}.")
    return values.get(first, getattr(limit, first)), values.get(second, getattr(limit, second))
