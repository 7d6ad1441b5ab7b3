"""Algebraic multigrid for H = diag(masses) + L, where the weights of L's edges vary.

Coarse nodes are pairs of pairs that follow the strong edges, so no aggregate straddles an edge of
the picture (Napov and Notay, SIAM J. Sci. Comput. 34, 2012). Two steps of flexible CG on a coarse
level make up for such crude interpolation: the K-cycle (Notay and Vassilevski, Numer. Linear
Algebra Appl. 15, 2008). The classical hierarchy of pyamg takes about twice as long, and stalls
where the weights vary at random over six decades.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.norms import dot
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.solvers.grid.multigrid import graph_kernels as kernels
from lsqfront_server.engine.solvers.grid.multigrid.graph_kernels import NONE, Edges

COARSEST = 1000
"""So few nodes are factored: more levels would spend longer in calls than in arithmetic."""
DOMINANT = 0.5
"""Relaxation alone settles a node whose mass is this share of its edges' weights."""
LEAST_COARSENING = 1.15
"""Levels that shrink by less would make a cycle cost as much as dozens of products."""
K_CYCLE_FROM = 2.5
"""A level is visited twice only if it is this many times smaller, which keeps the cost linear."""


class Hierarchy:
    """One level, which holds the next."""

    def __init__(self, edges: Edges, masses: Array, above: int = 0) -> None:
        """`above` is the size of the last level that ran CG, if this one does not."""
        self._edges, self._masses = edges, masses
        degrees = kernels.edge_sums(edges, None)
        diagonal, size = masses + degrees, masses.size
        self._factor = _factor(edges, diagonal) if size <= COARSEST else None
        if self._factor is not None:
            return
        self._inverses = 1 / diagonal
        # With equal weights, a pair's quality is half its number of neighbours.
        limit = max(8.0, 4 * edges.ends.size / size)
        pairs, count = kernels.paired(edges, diagonal, masses >= DOMINANT * degrees, limit)
        edges, masses = _contracted(edges, masses, pairs, count)
        diagonal = np.bincount(pairs + 1, diagonal)[1:]
        fours, self._count = kernels.paired(edges, diagonal, np.zeros(count, bool), limit)
        self._aggregates = np.append(fours, np.int32(NONE))[pairs]
        if LEAST_COARSENING * self._count > size:
            raise Unsuited("the weights of the differences leave too few cells to merge")
        edges, masses = _contracted(edges, masses, fours, self._count)
        above = above or size
        self._repeats = COARSEST < self._count <= above / K_CYCLE_FROM
        self._coarse = Hierarchy(edges, masses, 0 if self._repeats else above) if count else None

    def steps(self, residual: Array) -> Iterator[tuple[Array, Array]]:
        """Flexible CG from zero: x and its residual after each step, in arrays that it reuses."""
        x, residual = np.zeros(residual.size), residual.copy()
        direction, image, curvature = x, x, 0.0
        while True:
            step = self._cycle(residual)
            if curvature:
                kernels.subtract(step, dot(step, image) / curvature, direction)
            direction, image = step, kernels.multiply(self._edges, self._masses, step)
            curvature = dot(direction, image)
            if not curvature > 0:
                yield x, residual
                return
            length = dot(direction, residual) / curvature
            kernels.subtract(x, -length, direction)
            kernels.subtract(residual, length, image)
            yield x, residual

    def _cycle(self, residual: Array) -> Array:
        if self._factor is not None:
            return np.asarray(self._factor.solve(residual))
        level, coarse = (self._edges, self._inverses, self._aggregates), self._coarse
        x, step = kernels.descend(*level, self._count, residual)
        if coarse is not None and self._repeats:
            *_, (step, _) = islice(coarse.steps(step), 2)
        elif coarse is not None:
            step = coarse._cycle(step)
        return np.asarray(kernels.ascend(*level, step, residual, x))


def _contracted(edges: Edges, masses: Array, aggregates: Array, count: int) -> tuple[Edges, Array]:
    """PᵀHP for the aggregates P. An edge to a node that is left out becomes a mass."""
    one, other = aggregates.repeat(np.diff(edges.starts)), aggregates[edges.ends]
    is_loose = np.minimum(one, other) == NONE
    owners = np.append(aggregates, np.maximum(one, other)[is_loose])
    merged = np.bincount(owners + 1, np.append(masses, edges.weights[is_loose]), count + 1)[1:]
    (kept,) = np.nonzero((one != other) & ~is_loose)
    return Edges.between(one[kept], other[kept], edges.weights[kept], count), merged


def _factor(edges: Edges, diagonal: Array) -> sp.linalg.SuperLU:
    upper = edges.upper()
    matrix = (sp.diags_array(diagonal) - upper - upper.T).tocsc()
    try:
        return splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    except RuntimeError:
        raise Unsuited("the data's weights are lost beside those of the differences") from None
