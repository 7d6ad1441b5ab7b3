"""What the minimiser asks of a residual, and the residual whose Jacobian is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np

from lsqfront.arrays import Array, Sparse
from lsqfront.callback import Callback
from lsqfront.errors import ProblemError
from lsqfront_server.engine.model import EPS

Matrix: TypeAlias = Array | Sparse


class Residual(ABC):
    """r(x) and its linearisation, for one run from one start. Values may be NaN or inf."""

    precision = EPS
    """The relative rounding error of the values."""
    roughness = 0.0
    """The norm of any further error in the values."""

    @abstractmethod
    def values(self, x: Array) -> Array:
        """The flat residuals."""

    @abstractmethod
    def jacobian(self, x: Array, values: Array) -> Matrix:
        """Dense or CSR, at the very point that `values` was last called with."""

    @property
    def resolution(self) -> float:
        """The least singular value of unit columns that stands well above the Jacobian's error."""
        return float(self.precision**0.7)

    def sharpen(self) -> bool:
        """Moves on to a more exact linearisation, if there is one."""
        return False


class Guarded(Callback):
    """Turns the errors of `math.exp` and its like into NaN, at points that are only probes."""

    def __init__(self, callback: Callback) -> None:
        self._callback, self._rows = callback, 0
        self.is_probing = False

    @property
    def has_jacobian(self) -> bool:
        return self._callback.has_jacobian

    def residuals(self, points: Array) -> Array:
        table: Array = self._guarded(points, False, (len(points), self._rows))
        self._rows = table.shape[-1]
        return table

    def jacobian(self, x: Array) -> Matrix:
        return self._guarded(x, True, (self._rows, x.size))

    def _guarded(self, points: Array, jacobian: bool, shape: tuple[int, int]) -> Any:
        values = self._callback.evaluate(points, jacobian, self.is_probing)
        return np.full(shape, np.nan) if self.is_probing and 0 in values.shape else values


class Calls(Residual):
    """A callable with its own Jacobian."""

    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        self.rows = 0

    def at_each(self, points: Array) -> Array:
        """A row of residuals for each point."""
        table = self.callback.residuals(points)
        if table.size == 0:
            raise ProblemError("The residual is empty.")
        if table.shape != (len(points), self.rows):
            if self.rows or table.shape[:-1] != (len(points),):
                raise ProblemError("The residual changes its length from one point to another.")
            self.rows = table.shape[1]
        if table.dtype == np.float32:
            self.precision = float(np.finfo(np.float32).eps)
        return np.asarray(table, float)

    def values(self, x: Array) -> Array:
        return np.asarray(self.at_each(x[None])[0])

    def jacobian(self, x: Array, values: Array) -> Matrix:
        matrix, shape = self.callback.jacobian(x), (values.size, x.size)
        if matrix.ndim < 2 and 1 in shape and matrix.size == values.size * x.size:
            return matrix.reshape(shape)
        if matrix.shape != shape:
            raise ProblemError(
                f"The Jacobian has shape {matrix.shape}, not {shape}: it needs a row for each "
                "residual and a column for each unknown."
            )
        return matrix
