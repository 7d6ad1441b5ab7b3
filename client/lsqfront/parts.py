"""The parts of a problem that have a right-hand side: terms, and equality constraints.

Every kind of part, limits too, names in `DATA` the fields that are data and not structure.
`with_data` takes them as people shape them, and `with_right_hand_side` as the constructor does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lsqfront.arrays import Array, as_finite, as_real, changed, frozen, snapshot
from lsqfront.errors import ProblemError
from lsqfront.groups import as_groups
from lsqfront.losses import Loss, checked_loss
from lsqfront.ops.base import checked_operator
from lsqfront.rows import Shape, as_rows


@dataclass(frozen=True, eq=False)
class Term:
    """One objective: Σᵢ row_weightsᵢ (Ax − b)ᵢ², or another `loss` of those residuals.

    With ρ the length of a group's residual and w its row weight, "l1" costs Σ wρ, "max" the
    largest wρ, and "huber" Σ w(ρ² up to s, then 2sρ − s²), where s is `loss_scale`. `groups` is a
    whole number k, for runs of k rows, or a label for each row. By default each row stands alone.

    `b` defaults to zero, and several columns of it are several problems with one matrix. A row
    that is masked in `A` or `b` is left out. `weight` holds where a call names no other.
    The `Problem` checks and copies the arrays, so that its errors can name the term.
    """

    A: Any
    b: Any = None
    weight: float = 1.0
    row_weights: Any = None
    loss: str = "squared"
    loss_scale: float = 1.0
    groups: Any = None

    DATA: ClassVar[tuple[str, ...]] = ("b",)

    @property
    def operator(self) -> Any:
        return self.A

    @property
    def right_hand_side(self) -> Any:
        return self.b

    def checked(self, x_shape: Shape = None) -> Term:
        """This term with an `Operator`, read-only arrays, and masks turned into row weights."""
        matrix, target = self.A, self.b
        masks = [np.ma.getmaskarray(a) for a in (matrix, target) if np.ma.is_masked(a)]
        if np.ma.is_masked(target) and target.ndim == 2 and (masks[-1] != masks[-1][:, :1]).any():
            raise ProblemError("The columns of b are masked differently; solve them one by one.")
        operator = checked_operator(_unmasked(matrix))
        rows = operator.shape[0]
        target = _checked_target(_unmasked(target), rows, "b")
        row_weights = _checked_row_weights(self.row_weights, rows)
        for mask in masks:
            kept = ~mask.reshape(rows, -1).any(axis=1)
            row_weights = frozen(kept if row_weights is None else row_weights * kept)
        weight, scale = (
            as_weight(self.weight, "The weight"),
            checked_loss(self.loss, self.loss_scale),
        )
        groups = as_groups(self.groups, rows)
        term = Term(operator, target, weight, row_weights, self.loss, scale, groups)
        if loss := term.other_loss:
            loss.require_shared_weights(row_weights)
        return term

    @property
    def other_loss(self) -> Loss | None:
        """None for the square, on which groups have no effect."""
        return None if self.loss == "squared" else Loss(self.loss, self.loss_scale, self.groups)

    def with_data(self, values: Any, x_shape: Shape = None) -> Term:
        return changed(self, b=as_rows(values, self.A, self.row_weights, x_shape))

    def with_right_hand_side(self, b: Any, x_shape: Shape = None) -> Term:
        return self if b is self.b else changed(self, b=_checked_target(b, self.A.shape[0], "b"))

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

    DATA: ClassVar[tuple[str, ...]] = ("d",)

    @property
    def operator(self) -> Any:
        return self.C

    @property
    def right_hand_side(self) -> Any:
        return self.d

    def checked(self, x_shape: Shape = None) -> Equality:
        operator = checked_operator(self.C)
        target = _checked_target(self.d, operator.shape[0], "d")
        return Equality(operator, target, bool(self.multipliers))

    def with_data(self, values: Any, x_shape: Shape = None) -> Equality:
        return changed(self, d=as_rows(values, self.C, None, x_shape))

    def with_right_hand_side(self, d: Any, x_shape: Shape = None) -> Equality:
        return self if d is self.d else changed(self, d=_checked_target(d, self.C.shape[0], "d"))


def as_weight(value: Any, what: str) -> float:
    if type(value) is float and value > 0:
        return value
    weight = as_real(value, what)
    if weight.size != 1:
        raise ProblemError(f"{what} must be one number; use sweep for several.")
    if not weight.item() >= 0:
        raise ProblemError(f"{what} is {weight.item()}; a weight cannot be negative or NaN.")
    return abs(float(weight.item()))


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
