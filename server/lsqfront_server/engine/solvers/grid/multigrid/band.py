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

    Links past the last cell are left out. The steps work in place on the cells from `first` to
    `stop`, and their vectors end in `width` zeros.
    """

    def __init__(self, links: Array, size: int) -> None:
        self.size, self.width = size, compiled_bandwidth(links.shape[1])
        self._lanes, self._links = (0,) * self.width, np.zeros((len(links), self.width))
        self._links[:, : links.shape[1]] = links
        self.masses = np.zeros(size + self.width)
        """Elimination replaces a cell's mass by one over its pivot."""
        self.fill = np.empty((size + self.width, self.width))
        """The links that elimination has added to a cell, and then its share of each link."""

    @property
    def nbytes(self) -> int:
        return self._links.nbytes + self.fill.nbytes + self.masses.nbytes

    def inverse(self, masses: Array, is_singular: bool = False) -> Callable[[Array], Array]:
        """All the steps, at these masses. One that `is_singular` has its last cell grounded."""
        size = self.size
        self.masses[:size] = masses
        self.eliminate(0, size)
        if is_singular:
            self.masses[size - 1] = self.fill[size - 1] = 0

        def apply(side: Array) -> Array:
            x = np.zeros(self.masses.size)
            x[:size] = side
            self.forward(0, size, x)
            self.backward(0, size, x)
            return x[:size]

        return apply

    def eliminate(self, first: int, stop: int) -> None:
        if first == 0:
            self.fill[: self.width] = 0
        _eliminate(first, stop, self._lanes, self._links, self.masses, self.fill.ravel())

    def forward(self, first: int, stop: int, x: Array) -> None:
        _forward(first, stop, self._lanes, self.masses, self.fill.ravel(), x)

    def backward(self, first: int, stop: int, x: Array) -> None:
        _backward(first, stop, self._lanes, self.fill.ravel(), x)

    def add_flows(self, stop: int, x: Array, side: Array) -> float:
        """Takes Lx from `side` and returns xᵀLx, for the links that start before `stop`."""
        return _add_flows(stop, self._lanes, self._links, x, side)


def compiled_bandwidth(bandwidth: int) -> int:
    return next(width for width in BANDWIDTHS if width >= bandwidth)


@kernel
def _eliminate(
    first: int, stop: int, lanes: Lanes, links: Array, masses: Array, fill: Array
) -> None:
    """Each cell in turn hands its mass and its links on to its neighbours, in shares."""
    width = len(lanes)
    size = masses.size - width
    place, handed = first % len(links), 0.0
    for k in range(first, stop):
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
    masses[stop] += handed


@kernel
def _forward(first: int, stop: int, lanes: Lanes, inverses: Array, shares: Array, x: Array) -> None:
    width = len(lanes)
    value = share = 0.0
    for k in range(first, stop):
        value = x[unsigned(k)] + share * value
        x[unsigned(k)], share = value * inverses[unsigned(k)], shares[unsigned(k * width)]
        for j in range(1, width):
            x[unsigned(k + 1 + j)] += shares[unsigned(k * width + j)] * value
    x[stop] += share * value


@kernel
def _backward(first: int, stop: int, lanes: Lanes, shares: Array, x: Array) -> None:
    width = len(lanes)
    x[x.size - width :] = 0
    value = x[stop]
    for k in range(stop - 1, first - 1, -1):
        total = x[unsigned(k)]
        for j in range(width - 1, 0, -1):
            total += shares[unsigned(k * width + j)] * x[unsigned(k + 1 + j)]
        x[unsigned(k)] = value = total + shares[unsigned(k * width)] * value


@kernel
def _add_flows(stop: int, lanes: Lanes, links: Array, x: Array, side: Array) -> float:
    size = x.size - len(lanes)
    place, handed, roughness = 0, 0.0, 0.0
    for k in range(stop):
        inflow, squares = -handed, 0.0
        for j in range(len(lanes)):
            other = unsigned(k + 1 + j)
            rise = x[other] - x[k]
            flow = links[unsigned(place), j] * rise if k + 1 + j < size else 0.0
            inflow += flow
            squares += flow * rise
            if j:
                side[other] -= flow
            else:
                handed = flow
        side[k] += inflow
        roughness += squares
        place = place + 1 if place + 1 < len(links) else 0
    side[stop] -= handed
    return roughness
