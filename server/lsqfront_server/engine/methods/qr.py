"""The least-norm minimiser of Σ λ‖Ax − b‖² subject to Cx = d, for sparse matrices of any rank.

This is the KKT method with two additions. Where the minimiser is not unique, a last round minimises
‖x‖ while keeping Ax. Where scikit-sparse is installed, SuiteSparseQR (Davis, 2011) joins the
factors and counts the rank; without it, a rank below both dimensions goes unreported.
"""

from __future__ import annotations

import numpy as np

from lsqfront_server.engine.direct.factors import orthogonal_triangle
from lsqfront_server.engine.direct.rows import Rows
from lsqfront_server.engine.linalg import cholesky
from lsqfront_server.engine.method import Sharing
from lsqfront_server.engine.methods.kkt import KKT


class SparseQR(KKT):
    sharing = Sharing.NONE

    @property
    def uses_qr(self) -> bool:  # type: ignore[override]
        return cholesky.BACKEND == "CHOLMOD"

    def allow_low_rank(self) -> None:
        pass

    def rank(self, rows: Rows) -> int | None:
        matrix = rows.matrix
        tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T.tocsr()
        lengths = np.diff(tall.indptr).astype(float)
        if not self.uses_qr or lengths.max() > 5000:
            return None
        triangle = orthogonal_triangle(tall, None)[0]
        return int(np.count_nonzero(triangle.diagonal()))
