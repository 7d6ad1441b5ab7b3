"""How the engine reaches a residual that is code, in this process or over a connection."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_numbers
from lsqfront.errors import ProblemError
from lsqfront.problem import Block


class Callback(ABC):
    """A residual function of the flat x. Its values may be NaN or inf: the engine judges them."""

    @property
    @abstractmethod
    def has_jacobian(self) -> bool:
        """Whether `jacobian` may be called."""

    @abstractmethod
    def residuals(self, points: Array) -> Array:
        """A row of residuals, real or complex, for each row of `points`, in their own precision."""

    @abstractmethod
    def jacobian(self, x: Array) -> Array | Sparse:
        """The derivatives at x, dense or CSR, with a row for each residual."""

    @np.errstate(all="ignore")  # The engine judges each value.
    def evaluate(self, points: Array, jacobian: bool, probe: bool) -> Array | Sparse:
        """Either of those. At a `probe`, an error such as `math.exp`'s gives an empty array."""
        try:
            return self.jacobian(points) if jacobian else self.residuals(points)
        except (ArithmeticError, ValueError):
            if not probe:
                raise
            return np.empty((0, 0))


@dataclass(frozen=True, eq=False)
class PythonCallback(Callback):
    """The user's functions, each call with its own copy of x in the form of the start."""

    function: Callable[..., Any]
    derivative: Callable[..., Any] | None
    data: Mapping[str, Any]
    shape: tuple[int, ...]
    blocks: Mapping[str, Block]

    @property
    def has_jacobian(self) -> bool:
        return self.derivative is not None

    def residuals(self, points: Array) -> Array:
        rows = [_as_residuals(self.function(self._argument(x), **self.data)) for x in points]
        if len(rows) > 1 and len({row.size for row in rows}) > 1:
            raise ProblemError("The residual changes its length from one point to another.")
        return np.array(rows)

    def jacobian(self, x: Array) -> Array | Sparse:
        assert self.derivative is not None
        matrix = self.derivative(self._argument(x), **self.data)
        if not sp.issparse(matrix):
            return as_numbers(matrix, "The Jacobian")
        if matrix.ndim != 2:
            raise ProblemError("The Jacobian must be a matrix.")
        dtype = complex if matrix.dtype.kind == "c" else float
        result = sp.csr_array(matrix, dtype=dtype, copy=True)
        result.sum_duplicates()
        return result

    def _argument(self, x: Array) -> Any:
        x = np.array(x)
        if not self.blocks:
            return x.reshape(self.shape)
        return {name: block.of(x) for name, block in self.blocks.items()}


def _as_residuals(values: Any) -> Array:
    """A flat copy, since the function may reuse its buffer. Masked entries are left out."""
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values.flatten()
    if values is None:
        raise ProblemError("The residual function returned None; it must return an array.")
    if np.ma.isMaskedArray(values):
        values = values.compressed()
    residuals, dtype = as_numbers(values, "The residual").ravel(), np.asarray(values).dtype
    return residuals.astype(dtype) if dtype in (np.float32, np.complex64) else residuals
