"""Exact elimination on a grid with a small cross-section, whose matrix is a narrow band.

Each pivot is a cell's mass plus its remaining links, so all terms are positive and no small mass
cancels away (Grassmann, Taksar and Heyman, Operations Research 33, 1985). Each cell waits for the
one before it, so the kernels hand that one's part on in a register.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.threads import kernel, unsigned

BANDWIDTHS = (1, 2, 4, 8, 12)
"""The kernels are compiled for each, since loops this short are quick only when unrolled."""

Lanes = tuple[int, ...]
"""Its length is the bandwidth, which Numba thereby knows when it compiles."""


class Band:
    """Factors of diag(mass) + L. Cell k links to cell k + 1 + j by `links[k % len(links), j]`.

    Links past the last cell are left out. A padded vector ends in a zero for each lane.
    """

    def __init__(self, links: Array, size: int) -> None:
        width = next(width for width in BANDWIDTHS if width >= links.shape[1])
        self.size, self.lanes = size, (0,) * width
        self.links = np.pad(links, ((0, 0), (0, width - links.shape[1])))
        self.masses = np.zeros(size + width)
        """Elimination replaces a cell's mass by one over its pivot."""
        self._fill = np.empty((size + width) * width)
        """The links that elimination has added to a cell, and then its share of each link."""

    @property
    def nbytes(self) -> int:
        return self.links.nbytes + self._fill.nbytes + self.masses.nbytes

    def inverse(self, masses: Array, is_singular: bool = False) -> Callable[[Array], Array]:
        """The solver at these masses. One that `is_singular` has its last cell grounded."""
        self.masses[: self.size] = masses
        self.eliminate()
        if is_singular:
            self.masses[self.size - 1] = self._fill[(self.size - 1) * len(self.lanes) :] = 0

        def apply(side: Array) -> Array:
            self.substitute(x := np.concatenate([side, self.lanes], dtype=float))
            return x[: self.size]

        return apply

    def eliminate(self) -> None:
        _eliminate(self.lanes, self.links, self.masses, self._fill)

    def substitute(self, x: Array) -> None:
        """Overwrites a padded right-hand side with its solution."""
        _substitute(self.lanes, self.masses, self._fill, x)


@kernel
def _eliminate(lanes: Lanes, links: Array, masses: Array, fill: Array) -> None:
    """Each cell in turn hands its mass and its links on to its neighbours, in shares."""
    width = len(lanes)
    size = masses.size - width
    place, handed, fill[: width * width] = 0, 0.0, 0.0
    for k in range(size):
        own = k * width
        mass, total = masses[unsigned(k)] + handed, 0.0
        for j in range(width):
            link = fill[unsigned(own + j)] + links[unsigned(place), j]
            fill[unsigned(own + j)] = link = link if k + 1 + j < size else 0.0
            fill[unsigned(own + width * width + j)] = 0
            total += link
        masses[unsigned(k)] = inverse = 1 / (mass + total)
        for i in range(width):
            fill[unsigned(own + i)] = share = fill[unsigned(own + i)] * inverse
            if i:
                masses[unsigned(k + 1 + i)] += share * mass
            else:
                handed = share * mass
            for j in range(width):
                if j > i:
                    at = unsigned(own + (i + 1) * (width - 1) + j)
                    fill[at] += share * fill[unsigned(own + j)]
        place = place + 1 if place + 1 < len(links) else 0


@kernel
def _substitute(lanes: Lanes, inverses: Array, shares: Array, x: Array) -> None:
    width = len(lanes)
    value = share = 0.0
    for k in range(x.size - width):
        value = x[unsigned(k)] + share * value
        x[unsigned(k)], share = value * inverses[unsigned(k)], shares[unsigned(k * width)]
        for j in range(1, width):
            x[unsigned(k + 1 + j)] += shares[unsigned(k * width + j)] * value
    value = 0.0
    for k in range(x.size - width - 1, -1, -1):
        total = x[unsigned(k)]
        for j in range(width - 1, 0, -1):
            total += shares[unsigned(k * width + j)] * x[unsigned(k + 1 + j)]
        x[unsigned(k)] = value = total + shares[unsigned(k * width)] * value
