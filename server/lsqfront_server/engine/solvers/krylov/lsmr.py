"""As `lsqr`, with the iteration of LSMR (Fong and Saunders, SIAM J. Sci. Comput., 2011)."""

from __future__ import annotations

from scipy.sparse.linalg import LinearOperator, lsmr

from lsqfront.arrays import Array
from lsqfront_server.engine.solvers.krylov.lsqr import BACKWARD_ERROR, LSQR, RAN_OUT, Run


class LSMR(LSQR):
    def run(self, matrix: LinearOperator, b: Array, limit: int) -> Run:
        result = lsmr(matrix, b, 0, BACKWARD_ERROR, BACKWARD_ERROR, conlim=0, maxiter=limit)
        return Run(result[0], result[1] == RAN_OUT, result[5])
