"""Everything in a problem but its right-hand sides, which is all that a factor depends on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.ops.base import External

SAMPLED_ENTRIES = 64
"""Of each array. Different matrices nearly always differ in these, and are not read further."""


class Structure:
    """Problems that `with_data` makes from one another hold the same object.

    `description` is a nest of tuples, mappings, dataclasses, arrays and plain values.
    """

    def __init__(self, description: Any) -> None:
        self._description = description
        self._class = object()
        """Common to structures that have been found equal, so that they are compared once."""

    def equals(self, other: Structure) -> bool:
        """Whether they hold the same numbers. A user's own operator is code, and equals nothing."""
        if self._class is other._class:
            return True
        (summary, arrays), (other_summary, other_arrays) = self._contents, other._contents
        is_equal = summary == other_summary and all(map(_are_equal, arrays, other_arrays))
        if is_equal:
            self._class = other._class
        return is_equal

    @cached_property
    def _contents(self) -> tuple[list[Any], list[Array]]:
        """What is quick to compare, and the arrays that it only samples."""
        leaves = list(_leaves(self._description))
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        return [_sample(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves], arrays


def _leaves(value: Any) -> Iterator[Any]:
    if value is None or isinstance(value, str | int | float | np.generic | np.ndarray):
        yield value
    elif isinstance(value, tuple):
        yield len(value)
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Mapping):
        yield from _leaves(tuple(value.items()))
    elif sp.issparse(value):
        yield from ("csr", value.shape, value.indptr, value.indices, value.data)
    elif type(value).__module__.startswith("lsqfront.") and not isinstance(value, External):
        yield type(value)
        for field in dataclasses.fields(value):
            yield from _leaves(getattr(value, field.name))
    else:
        yield object()  # It may have changed since another problem was made from it.


def _sample(array: Array) -> tuple[Any, ...]:
    entries = array.flat[:: array.size // SAMPLED_ENTRIES + 1]
    return array.shape, array.dtype, entries.tobytes()


def _are_equal(left: Array, right: Array) -> bool:
    return left is right or left.size < SAMPLED_ENTRIES or bool((left == right).all())
