"""A trajectory cut at knots into pieces, each with its inputs and inner states eliminated.

With the costate p (the multiplier of the dynamics), a piece from knot a to knot b obeys

    s_b = Φ s_a + G p_b,    p_a = Φᵀ p_b − H s_a,

so all of it follows from its pair (s_a, p_b). Its block is the symmetric [[H, −Φᵀ], [−Φ, −G]].
A path is an array with the row (p, s) for each knot.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array

RUN_ENTRIES = 1 << 16
"""Work proceeds in runs of about this many numbers, which stay in the processor's cache."""


@dataclass(frozen=True, eq=False)
class Trace:
    sizes: Array
    """The norm of each block of x."""
    rounding: Array
    """A bound on the rounding error that `fill` leaves in each block."""
    running_costs: Array
    fill: Callable[[], Array]
    """Forms x."""


class Pieces(ABC):
    times: Array
    """The time of each knot, from 0 to the last."""
    scales: Array
    """For each knot, about how far a unit of cost moves each state."""
    final_cost: Array
    """The matrix of the cost on the last state."""
    inversion_error: float
    """The relative error that comes from inverting the cost on the inputs."""

    @abstractmethod
    def blocks(self, run: slice) -> Array:
        """The blocks of a run of pieces, in double precision."""

    @abstractmethod
    def act(self, pairs: Array, coarsely: bool) -> Array:
        """Each block times its pair, in wide precision or the coarser copy of it."""

    @abstractmethod
    def forcing(self) -> Array:
        """The right-hand side that drift and references give, in the shape of a path."""

    @abstractmethod
    def norms(self, path: Array, is_change: bool) -> Array:
        """The norm of each block of x, or of what adding this path would change in it."""

    @abstractmethod
    def trace(self, path: Array) -> Trace:
        """The trajectory that follows from a path."""

    @abstractmethod
    def costates(self, path: Array) -> Array:
        """The multipliers of the dynamics."""


def pairs_of(path: Array) -> Array:
    """A view of a path with the row (s_a, p_b) for each piece."""
    states = path.shape[1] // 2
    return path.reshape(-1)[states:-states].reshape(-1, 2 * states)


def runs(count: int, entries_each: int) -> Iterator[slice]:
    length = max(1, RUN_ENTRIES // entries_each)
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def block_of(transition: Array, gramian: Array, cost: Array) -> Array:
    """The block, or stack of blocks, for Φ, G and H."""
    *stack, n, _ = np.broadcast_shapes(transition.shape, gramian.shape, cost.shape)
    block = np.empty((*stack, 2 * n, 2 * n), cost.dtype)
    block[..., :n, :n], block[..., :n, n:] = cost, -transition.mT
    block[..., n:, :n], block[..., n:, n:] = -transition, -gramian
    return block
