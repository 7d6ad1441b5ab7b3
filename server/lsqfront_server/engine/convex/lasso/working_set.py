"""Minimises over a few of the unknowns, with the others held at their kinks."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend import lapack
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.convex.lasso import kernels
from lsqfront_server.engine.convex.lasso.squares import Squares

MAX_ROUNDS = 60
"""Each round ends on the minimum over a new support. Only rounding makes it need more."""
SPARE = 500
"""Idle unknowns are kept, with their products, until they are this many and outnumber the rest."""
DEPTH = 5
"""Passes to an extrapolation, as in Bertrand and Massias (AISTATS 2021)."""


class WorkingSet:
    """Their Gram matrix, and a Cholesky factor of the support's. Both serve every weight."""

    def __init__(self, squares: Squares, memory_bytes: int) -> None:
        self._squares, self._memory_bytes = squares, memory_bytes
        self._clear()

    @property
    def nbytes(self) -> int:
        return self._gram.nbytes + self._upper.nbytes

    def missing(self, wanted: Array) -> int:
        return int(np.count_nonzero(wanted & ~self._is_held))

    def descend(
        self, wanted: Array, pieces: Array, slack: Array, x: Array, downhill: Array
    ) -> bool:
        """Changes x until each slope is within its `slack`, and says whether it got there."""
        self._admit(wanted)
        held, monitor = self._held, current()
        own, pieces, slack, downhill = x[held], pieces[held], slack[held], downhill[held]
        factor = self._upper, self._order, self._is_factored
        given, is_settled = (self._gram, pieces, slack, own, downhill, self._is_factored), False
        # After a change of weight, slopes say little of what should enter until the support moves.
        if self._is_factored[: held.size][own != pieces[:, 1]].all():
            kernels.solve_on_support(self._gram, pieces, own, downhill, *factor)
        for _ in range(MAX_ROUNDS):
            if not monitor.step() or (is_settled := kernels.gram_passes(*given)):
                break
            while not kernels.solve_on_support(self._gram, pieces, own, downhill, *factor):
                if not monitor.step():
                    break
        x[held] = own
        return is_settled

    def _clear(self) -> None:
        self._held, self._is_held = np.zeros(0, int), np.zeros(self._squares.squares.size, bool)
        self._gram = self._upper = np.zeros((0, 0))
        self._order, self._is_factored = np.zeros(0, int), np.zeros(0, bool)

    def _admit(self, wanted: Array) -> None:
        if (whole := self._squares.whole_gram) is not None:
            if self._gram is not whole:  # It needs no copy, so every unknown may as well be in.
                self._gram, self._upper, self._is_held[:] = whole, np.empty(whole.shape), True
                self._held, self._order = np.arange(len(whole)), np.zeros(len(whole), int)
                self._is_factored = np.zeros(len(whole), bool)
            return
        if len(self._held) > 3 * np.count_nonzero(wanted) + SPARE:
            self._clear()
        if not (new := np.flatnonzero(wanted & ~self._is_held)).size:
            return
        held, known = np.concatenate([self._held, new]), len(self._held)
        if (count := len(held)) > len(self._gram):
            capacity = min(2 * count, wanted.size)
            require_fit(24 * capacity**2, self._memory_bytes, "the working set's Gram matrix")
            self._gram = _enlarged(self._gram[:known, :known], capacity)
            self._upper = _enlarged(self._upper[:known, :known], capacity)
            self._order = np.resize(self._order, capacity)
            self._is_factored = np.pad(self._is_factored[:known], (0, capacity - known))
        rows = self._squares.gram_rows(held, known)
        self._gram[known:count, :count], self._gram[:known, known:count] = rows, rows[:, :known].T
        self._held, self._is_held[new] = held, True


def descend_by_columns(
    squares: Squares,
    wanted: Array,
    pieces: Array,
    slack: Array,
    x: Array,
    target: Array,
    passes: int,
) -> int:
    """The same for a sparse A, with no Gram matrix. Returns how many of the `passes` it took."""
    held, monitor = np.flatnonzero(wanted), current()
    matrix, residual = squares.stacked[:, held], target - squares.stacked @ x
    own, pieces = x[held], pieces[held]
    given = matrix.indptr, matrix.indices, matrix.data, squares.squares[held], pieces, slack[held]
    thresholds, centres, lower, upper = np.array(pieces.T)
    history, count = np.empty((DEPTH + 1, held.size)), 0

    def cost(values: Array, misfit: Array) -> float:
        return dot(misfit, misfit) / 2 + dot(thresholds, np.abs(values - centres))

    while count < passes and monitor.step():
        count += 1
        if kernels.column_pass(*given, own, residual):
            break
        history[(count - 1) % len(history)] = own
        if count % len(history):
            continue
        changes = np.diff(history, axis=0)
        _, shares, failed = lapack.dposv(np.einsum("ik,jk", changes, changes), np.ones(DEPTH))
        if not failed:
            guess = own + np.einsum("i,ik", shares / shares.sum(), history[1:] - own)
            # It keeps to the present signs, so a zero stays exact.
            guess = np.where((guess - centres) * (own - centres) > 0, guess, centres)
            misfit = residual - matrix @ (np.clip(guess, lower, upper, out=guess) - own)
            if cost(guess, misfit) < cost(own, residual):
                own, residual = guess, misfit
    x[held] = own
    return count


def _enlarged(block: Array, size: int) -> Array:
    larger = np.empty((size, size))
    larger[: len(block), : len(block)] = block
    return larger
