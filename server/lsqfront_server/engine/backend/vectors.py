"""A growing list of long vectors, and the passes that read them all."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.memory import with_row
from lsqfront_server.engine.backend.norms import norm

KERNELS_FROM = 100_000
"""With this many entries the vectors outgrow the cache, and each byte of a pass counts."""


class Vectors:
    """Keeps directions: a vector may come back scaled, and a short one rounded."""

    def __init__(self, size: int, capacity: int) -> None:
        self.capacity = capacity
        self._is_long = size >= KERNELS_FROM
        self._double = _Shelf(size, capacity, np.float64)
        self._single = _Shelf(size, capacity, np.float32)

    def __len__(self) -> int:
        return len(self._double.places) + len(self._single.places)

    def __getitem__(self, place: int) -> Array:
        shelf = self._double if place in self._double.places else self._single
        return np.asarray(shelf.filled[shelf.places.index(place)], dtype=float)

    @property
    def nbytes(self) -> int:
        return self._double.filled.nbytes + self._single.filled.nbytes

    def append(self, vector: Array, minus: Array | float, short: float) -> bool:
        """Says whether the list grew. A difference shorter than `short` needs few digits."""
        if len(self) == self.capacity:
            return False
        row = np.subtract(vector, minus, out=self._double.spare())
        if not 1e-300 < (length := norm(row)) < np.inf:
            return False
        shelf = self._single if self._is_long and length < short else self._double
        if shelf is self._single or not 1e-30 < length < 1e30:
            np.multiply(row, 1 / length, out=shelf.spare())
        shelf.places.append(len(self))
        return True

    def combination(self, shares: Array) -> Array:
        double, single = self._double, self._single
        if not self._is_long:
            return np.asarray(shares @ double.filled)
        from lsqfront_server.engine.backend import vector_kernels

        return vector_kernels.combination(
            shares[double.places], double.filled, shares[single.places], single.filled
        )

    def inner_products(self, others: list[Array], count: int) -> Array:
        """A row for each of the others, with its products with the first `count` vectors."""
        if not self._is_long:
            return np.array([self._double.filled[:count] @ other for other in others])
        from lsqfront_server.engine.backend import vector_kernels

        products = np.empty((len(others), count))
        for shelf in (self._double, self._single):
            if places := [place for place in shelf.places if place < count]:
                rows = shelf.filled[: len(places)]
                products[:, places] = vector_kernels.inner_products(rows, others)
        return products


class _Shelf:
    """The vectors of one precision, and the place of each in the list."""

    def __init__(self, size: int, capacity: int, precision: type) -> None:
        self._capacity = capacity
        self._rows: Array = np.empty((0, size), precision)
        self.places: list[int] = []

    @property
    def filled(self) -> Array:
        return self._rows[: len(self.places)]

    def spare(self) -> Array:
        self._rows = with_row(self._rows, len(self.places), self._capacity)
        return np.asarray(self._rows[len(self.places)])
