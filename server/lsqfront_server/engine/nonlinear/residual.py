"""What the minimiser asks of a residual, and the residual whose Jacobian is given."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse
from lsqfront.callback import Callback
from lsqfront.errors import ProblemError
from lsqfront_server.engine.backend.norms import EPS

Matrix: TypeAlias = Array | Sparse


class CheckedCallback:
    """The user's function as real arrays of a fixed shape, for all the descents of one start.

    A complex residual becomes two rows: its real part, and then its imaginary part.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback, self._rows = callback, 0
        self.has_jacobian = callback.has_jacobian
        self.is_probing = False
        """While set, the errors of `math.exp` and its like count as NaN."""
        self.is_complex = False
        """Known from the first evaluation on."""
        self.precision = EPS
        """The relative rounding error of the values."""

    def residuals(self, points: Array) -> Array:
        """A row of residuals for each point."""
        table = self._evaluate(points, False, (len(points), self._rows))
        if table.size == 0:
            raise ProblemError("The residual is empty.")
        self._rows = self._rows or table.shape[-1]
        if table.shape != (len(points), self._rows):
            raise ProblemError("The residual changes its length from one point to another.")
        if table.dtype in (np.float32, np.complex64):
            self.precision = float(np.finfo(np.float32).eps)
        return np.ascontiguousarray(table, complex if self.is_complex else float).view(float)

    def jacobian(self, x: Array) -> Matrix:
        shape = self._rows, x.size
        matrix = self._evaluate(x, True, shape)
        if matrix.ndim < 2 and 1 in shape and matrix.size == self._rows * x.size:
            matrix = matrix.reshape(shape)
        if matrix.shape != shape:
            raise ProblemError(
                f"The Jacobian has shape {matrix.shape}, not {shape}: it needs a row for each "
                "residual and a column for each unknown."
            )
        return split_rows(matrix) if self.is_complex else matrix

    def _evaluate(self, points: Array, jacobian: bool, shape: tuple[int, int]) -> Any:
        values = self._callback.evaluate(points, jacobian, self.is_probing)
        self.is_complex |= not self._rows and values.dtype.kind == "c"
        is_stray = values.dtype.kind == "c" and not self.is_complex
        if self.is_probing and (is_stray or 0 in values.shape):
            values = np.full(shape, np.nan)
        elif is_stray:
            what = "its Jacobian is complex" if jacobian else "turns complex elsewhere"
            raise ProblemError(
                f"The residual is real at the start, but {what}. Return a complex array at "
                "every point, or set bounds that keep it real."
            )
        return values


def split_rows(matrix: Matrix) -> Matrix:
    """Each row's real part above its imaginary part, both with that row's pattern."""
    if isinstance(matrix, np.ndarray):
        return np.stack([matrix.real, matrix.imag], axis=1).reshape(-1, matrix.shape[1])
    twice = matrix[np.arange(2 * matrix.shape[0]) // 2]
    is_imaginary = np.repeat(np.arange(twice.shape[0]) % 2, np.diff(twice.indptr))
    entries = np.where(is_imaginary, twice.data.imag, twice.data.real)
    return sp.csr_array((entries, twice.indices, twice.indptr), shape=twice.shape)


class Residual:
    """r(x) and its own Jacobian, for one run from one start. Values may be NaN or inf."""

    roughness = 0.0
    """The norm of any error in the values beyond rounding."""

    def __init__(self, callback: CheckedCallback) -> None:
        self.callback = callback

    @property
    def precision(self) -> float:
        return self.callback.precision

    def values(self, x: Array) -> Array:
        return np.asarray(self.callback.residuals(x[None])[0])

    def jacobian(self, x: Array, values: Array) -> Matrix:
        """Dense or CSR, at the very point that `values` was last called with."""
        return self.callback.jacobian(x)

    @property
    def resolution(self) -> float:
        """The least singular value of unit columns that stands well above the Jacobian's error."""
        return float(self.precision**0.7)

    def sharpen(self) -> bool:
        """Moves on to a more exact linearisation, if there is one."""
        return False
