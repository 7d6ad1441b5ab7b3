"""The operator interface, and the operators that wrap or combine others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array, Sparse, as_finite, as_real, as_sparse, assign, require_finite
from lsqfront.errors import ProblemError
from lsqfront.ops.probing import Probed, probed

MAX_REPEATS = 32
"""A composition whose parts recur more often than this, on average, is replaced by its matrix."""
MAX_CONDENSED_ENTRIES, MAX_UNFOLDED = 2e7, 100_000


class Operator(ABC):
    """A linear map, held as a description so that the planner can see its structure.

    Subclasses are frozen dataclasses whose fields match their message in the .proto. Their
    `__post_init__` checks the fields and allocates nothing in proportion to a declared size.
    """

    __array_ufunc__ = None  # Makes NumPy hand `array @ operator` and `scalar * operator` to us.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""

    @abstractmethod
    def apply(self, x: Array) -> Array:
        """A x, for a flat vector."""

    @abstractmethod
    def adjoint(self, y: Array) -> Array:
        """Aᴴ y, for a flat vector."""

    @abstractmethod
    def to_sparse(self) -> Sparse:
        """The entries as a CSR array, which the caller must not change."""

    @property
    @abstractmethod
    def entries(self) -> float:
        """About how many entries `to_sparse` would store; inf where it should be avoided."""

    @property
    def parts(self) -> tuple[Operator, ...]:
        """The operators that this one combines."""
        return ()

    @property
    def is_complex(self) -> bool:
        return False

    @property
    def is_complex_linear(self) -> bool:
        """False if it is linear over the reals only, as a conjugate is."""
        return True

    @property
    def has_real_domain(self) -> bool:
        """Whether it is complex but takes only real x, as the transform of a real signal does."""
        return False

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Operator) or sp.issparse(other) or np.ndim(other) == 2:
            return Product(self, other)
        vector = as_finite(other, "The vector")
        if vector.shape != (self.shape[1],):
            raise ProblemError(f"A {self.shape} operator cannot multiply shape {vector.shape}.")
        return self.apply(vector)

    def __rmatmul__(self, other: Any) -> Operator:
        return Product(other, self)

    def __mul__(self, factor: float) -> Operator:
        return Scaled(self, factor)

    __rmul__ = __mul__

    def __neg__(self) -> Operator:
        return Scaled(self, -1.0)


class Composition(Operator):
    """An operator made of `parts`. It remembers what it asks them, so nesting adds no time."""

    @cached_property
    def is_complex(self) -> bool:
        return any(part.is_complex for part in self.parts)

    @cached_property
    def is_complex_linear(self) -> bool:
        return all([part.is_complex_linear for part in self.parts])  # noqa: C419 - tests them all

    @cached_property
    def has_real_domain(self) -> bool:
        return any(part.has_real_domain for part in self.parts)

    @cached_property
    def _unfolded(self) -> int:
        """How many operators a product visits, and a request holds."""
        return sum(1 + (p._unfolded if isinstance(p, Composition) else 0) for p in self.parts)

    @cached_property
    def _condensed(self) -> Matrix | None:
        """Its matrix, where it reuses its parts so often that visiting them is out of proportion.

        Each `op = op @ op` doubles the visits, but adds only one product of matrices.
        """
        seen: set[int] = set()
        written, pending = 0, [self.parts]
        while pending and MAX_REPEATS * written < self._unfolded:
            parts = pending.pop()
            written += len(parts)
            pending += {id(p): p.parts for p in parts if id(p) not in seen}.values()
            seen.update(map(id, parts))
        if MAX_REPEATS * written >= self._unfolded:
            return None
        if self.entries <= MAX_CONDENSED_ENTRIES and self.is_complex_linear:
            return Matrix(self.to_sparse())
        if self._unfolded > MAX_UNFOLDED:
            raise ProblemError(
                f"The operator reuses its parts so that it stands for {self._unfolded} of them, "
                "and its matrix is too large to form; describe it with fewer."
            )
        return None


def as_operator(value: Any) -> Operator:
    """An operator from an operator, a matrix of any kind, or anything with `matvec`."""
    if isinstance(value, Composition):
        return value._condensed or value
    if isinstance(value, Operator):
        return value
    return External(value) if hasattr(value, "matvec") else Matrix(value)


def checked_operator(value: Any) -> Operator:
    """As `as_operator`, running the tests of any external code in it."""
    operator = as_operator(value)
    _ = operator.is_complex_linear
    return operator


@dataclass(frozen=True, eq=False)
class Matrix(Operator):
    """A dense array or a CSR array."""

    values: Any

    def __post_init__(self) -> None:
        convert = as_sparse if sp.issparse(self.values) else as_finite
        values = convert(self.values, "The matrix")
        if values.ndim != 2:
            raise ProblemError(
                f"The matrix must have two dimensions, not shape {values.shape}; "
                "use a[:, None] for one column or a[None, :] for one row."
            )
        assign(self, values=values)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.values.shape
        return int(rows), int(columns)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @property
    def is_complex(self) -> bool:
        return bool(self.values.dtype.kind == "c")

    @property
    def entries(self) -> float:
        return float(self.values.size)

    def apply(self, x: Array) -> Array:
        return np.asarray(self.values @ x)

    def adjoint(self, y: Array) -> Array:
        return np.asarray(self._transposed @ y.conj()).conj()

    def to_sparse(self) -> Sparse:
        return sp.csr_array(self.values) if self.is_dense else self.values

    @cached_property
    def _transposed(self) -> Any:
        """A view, which for a small sparse matrix takes longer to make than to multiply."""
        return self.values.T


@dataclass(frozen=True, eq=False)
class External(Operator):
    """A SciPy `LinearOperator` or PyLops operator. It is code, so it works only in `local()`."""

    wrapped: Any

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.wrapped.shape
        return int(rows), int(columns)

    @property
    def is_complex(self) -> bool:
        return self._probed.is_complex

    @property
    def is_complex_linear(self) -> bool:
        return self._probed.is_complex_linear

    @property
    def has_real_domain(self) -> bool:
        return self._probed.has_real_domain

    @property
    def entries(self) -> float:
        rows, columns = self.shape
        return float(rows * columns) if columns <= 2000 else np.inf

    def apply(self, x: Array) -> Array:
        return self._probed.apply(x)

    def adjoint(self, y: Array) -> Array:
        return self._probed.adjoint(y)

    def to_sparse(self) -> Sparse:
        if not (self.is_complex_linear or self.has_real_domain):
            raise ProblemError("The operator is linear over the reals only, so it has no matrix.")
        size = self.shape[1]
        columns = [sp.csr_array(self.apply(np.eye(1, size, j)[0])[None]) for j in range(size)]
        return sp.vstack(columns).T.tocsr()

    @cached_property
    def _probed(self) -> Probed:
        return probed(self.wrapped)


@dataclass(frozen=True, eq=False)
class Scaled(Composition):
    """An operator times a real number: `2 * operator`."""

    operator: Operator
    factor: float

    def __post_init__(self) -> None:
        factor = as_real(self.factor, "The factor")
        if factor.size != 1:
            raise ProblemError("An operator is scaled by one number; use Diagonal(v) @ operator.")
        require_finite(factor, "The factor")
        assign(self, operator=as_operator(self.operator), factor=factor.item())

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def parts(self) -> tuple[Operator, ...]:
        return (self.operator,)

    @cached_property
    def entries(self) -> float:
        return self.operator.entries

    def apply(self, x: Array) -> Array:
        return self.factor * self.operator.apply(x)

    def adjoint(self, y: Array) -> Array:
        return self.factor * self.operator.adjoint(y)

    def to_sparse(self) -> Sparse:
        return self.factor * self.operator.to_sparse()


@dataclass(frozen=True, eq=False)
class Product(Composition):
    """One operator after another: `left @ right`."""

    left: Operator
    right: Operator

    def __post_init__(self) -> None:
        assign(self, left=as_operator(self.left), right=as_operator(self.right))
        if self.left.shape[1] != self.right.shape[0]:
            raise ProblemError(
                f"Cannot multiply operators of shapes {self.left.shape} and {self.right.shape}."
            )

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def parts(self) -> tuple[Operator, ...]:
        return self.left, self.right

    @cached_property
    def has_real_domain(self) -> bool:
        return (self.right if self.right.is_complex else self.left).has_real_domain

    @cached_property
    def entries(self) -> float:
        left, right = self.left.entries, self.right.entries
        product = left * right / max(self.right.shape[0], 1)
        return max(left, right, min(product, float(self.shape[0]) * self.shape[1]))

    def apply(self, x: Array) -> Array:
        return self.left.apply(self.right.apply(x))

    def adjoint(self, y: Array) -> Array:
        return self.right.adjoint(self.left.adjoint(y))

    def to_sparse(self) -> Sparse:
        return (self.left.to_sparse() @ self.right.to_sparse()).sorted_indices()


@dataclass(frozen=True, eq=False)
class Stack(Composition):
    """Operators with the same columns, one above the next."""

    operators: tuple[Operator, ...]

    def __post_init__(self) -> None:
        assign(self, operators=tuple(as_operator(part) for part in self.operators))
        columns = [part.shape[1] for part in self.operators]
        if len(set(columns)) != 1:
            raise ProblemError(f"Stacked operators need the same columns; these have {columns}.")

    @cached_property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.operators), self.operators[0].shape[1]

    @property
    def parts(self) -> tuple[Operator, ...]:
        return self.operators

    @cached_property
    def entries(self) -> float:
        return sum(part.entries for part in self.operators)

    def apply(self, x: Array) -> Array:
        return np.concatenate([part.apply(x) for part in self.operators])

    def adjoint(self, y: Array) -> Array:
        pieces = np.split(y, np.cumsum([part.shape[0] for part in self.operators])[:-1])
        pairs = zip(self.operators, pieces, strict=True)
        return np.asarray(sum(part.adjoint(piece) for part, piece in pairs))

    def to_sparse(self) -> Sparse:
        return sp.vstack([part.to_sparse() for part in self.operators], format="csr")
