"""The least-norm minimiser of Σ λ‖Ax − b‖² subject to Cx = d, for sparse matrices of any rank.

This is the KKT method with two additions. Where the minimiser is not unique, a last round minimises
‖x‖ while keeping Ax, and the rank is counted if it is clear. Where scikit-sparse is installed,
SuiteSparseQR (Davis, 2011) joins the factors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors import suitesparse
from lsqfront_server.engine.linalg.householder import LeastNorm
from lsqfront_server.engine.problem.model import Model
from lsqfront_server.engine.solvers.contract import Sharing
from lsqfront_server.engine.solvers.direct.factors import Factors
from lsqfront_server.engine.solvers.direct.kkt import KKT, Planning
from lsqfront_server.engine.solvers.direct.rounds import Round, Rounds, saddle_for
from lsqfront_server.engine.solvers.direct.rows import Rows
from lsqfront_server.engine.solvers.direct.saddle import Saddle


class SparseQR(KKT):
    sharing = Sharing.NONE

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.uses_qr = suitesparse.is_usable()

    def shortcuts(self, planning: Planning) -> Iterator[Callable[[], Rounds]]:
        if planning.rows.matrix.shape[0] < self.model.size:
            yield partial(_meeting_every_row, planning)

    def least_norm(self, planning: Planning) -> tuple[Round, int | None]:
        round = planning.round(None)[0]
        if round.loose is None:
            return round, round.fixed.size
        return round, _rank(planning.rows)


def _meeting_every_row(planning: Planning) -> Rounds:
    """Independent rows can all hold exactly, which leaves only ‖x‖ to minimise."""
    rows = planning.rows
    if not rows.matrix.shape[0]:
        nothing = LeastNorm(rows.matrix.toarray(), rows.curvature)
        return Rounds(
            rows, [Round(saddle_for(rows, np.arange(0), None), nothing, np.arange(0), None)], 0
        )
    round = planning.round(None)[0]
    if round.loose is not None:
        raise Unsuited("the rows are dependent")
    return Rounds(rows, [round], round.fixed.size)


def _rank(rows: Rows) -> int | None:
    matrix = rows.matrix
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T.tocsr()
    unweighted = Saddle(tall, 0, Pair.of(np.ones(tall.shape[0])))
    nullity = Factors(unweighted, 1.0, rows.model.memory_bytes).nullity()
    return None if nullity is None else int(tall.shape[1] - nullity)
