"""Groups of rows: None for no grouping, a whole number k for runs of k rows, or a label a row."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from lsqfront.arrays import Array, as_count, frozen, snapshot
from lsqfront.errors import ProblemError

Groups: TypeAlias = int | Array


def as_groups(groups: Any, rows: int) -> Groups | None:
    """Labels of any kind become the numbers from 0, in the labels' sorted order."""
    if groups is None:
        return None
    try:
        labels = np.asarray(groups)
    except ValueError as error:
        raise ProblemError(f"groups is not an array of labels: {error}") from error
    if labels.ndim == 0:
        length = as_count(groups, "groups, the number of rows in each,")
        if rows % length:
            raise ProblemError(f"The {rows} rows do not divide into groups of {length}.")
        return length
    if labels.size != rows:
        raise ProblemError(
            f"groups has {labels.size} labels for {rows} rows; give one for each row, "
            "or one number k for runs of k rows."
        )
    labels, index = labels.ravel(), label_type(rows)
    if _are_numbered(labels) and not np.ma.is_masked(groups):
        return snapshot(labels, index)
    try:
        if (missing := (labels != labels) | np.ma.getmaskarray(groups).ravel()).any():
            raise ProblemError(f"groups has no label at row {missing.argmax()}.")
        return frozen(np.unique(labels, return_inverse=True)[1].astype(index))
    except TypeError:
        raise ProblemError("The labels in groups must be all numbers or all text.") from None


def label_type(rows: int) -> type:
    """An image has two labels a pixel, so their width matters."""
    return np.int32 if rows < 2**31 else np.int64


def group_count(groups: Groups, rows: int) -> int:
    return rows // groups if isinstance(groups, int) else int(groups.max(initial=-1)) + 1


def group_labels(groups: Groups, rows: int) -> Array:
    """The number of each row's group."""
    return np.arange(rows, dtype=np.int64) // groups if isinstance(groups, int) else groups


def _are_numbered(labels: Array) -> bool:
    """Whether they run from 0 with none left out, which spares a sort."""
    if labels.dtype.kind != "i" or not labels.size:
        return False
    if labels.min() != 0 or (last := int(labels.max())) >= labels.size:
        return False
    is_used = np.zeros(last + 1, bool)
    is_used[labels] = True
    return bool(is_used.all())
