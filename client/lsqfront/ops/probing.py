"""Finds out from a few seeded products what kind of map a SciPy or PyLops operator is.

Its adjoint must pass the dot test, Re⟨v, Au⟩ = Re⟨Aᴴv, u⟩, which also holds for a map that is
linear over the real numbers only.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from lsqfront.arrays import Array, as_finite
from lsqfront.errors import ProblemError

MOST_ROUNDING = 1e-3
"""Single precision that cancels three digits stays below this. Anything more is not rounding."""
MARGIN = 100.0
"""A test fails this far above the rounding that the operator's own products show."""
DOUBLE, SINGLE = 1e-8, 1e-5
"""The least mismatch that fails, by declared precision. Tabulated filters may be this rough."""
SHARES = 0.7, -1.9
"""No power of two, so that rounding shows; not adding up to 1, so that a constant term does."""


@dataclass(frozen=True)
class Probed:
    """An operator's products, each called only with the kind of number that it takes."""

    wrapped: Any
    is_complex: bool = False
    has_real_domain: bool = False
    has_real_range: bool = False
    is_complex_linear: bool = True
    """Whether A(ix) = iAx. A real operator is extended to complex x in that way."""

    def apply(self, x: Array) -> Array:
        return self._product("matvec", x, self.has_real_domain)

    def adjoint(self, y: Array) -> Array:
        try:
            return self._product("rmatvec", y, self.has_real_range)
        except NotImplementedError:
            raise _NoAdjoint("The operator needs an rmatvec, its adjoint.") from None

    def _product(self, name: str, vector: Array, takes_real: bool) -> Array:
        if self.is_complex:
            vector = vector.real.astype(float) if takes_real else vector.astype(complex)
        elif np.iscomplexobj(vector):
            return self._product(name, vector.real, True) + 1j * self._product(
                name, vector.imag, True
            )
        else:
            vector = vector.astype(float)  # A copy, which the operator is free to overwrite.
        if not hasattr(self.wrapped, name):
            raise NotImplementedError
        return as_finite(getattr(self.wrapped, name)(vector), f"The operator's {name}").flatten()


class _NoAdjoint(ProblemError):  # noqa: N818 - a ProblemError to everyone else
    """Raised only when a method asks for the adjoint, since some can do without."""


def probed(wrapped: Any) -> Probed:
    """Raises `ProblemError` if the operator is not linear, or rmatvec is not its adjoint."""
    random, (rows, columns) = np.random.default_rng(0), wrapped.shape
    us, vs = (random.standard_normal((2, n, 2)).view(complex)[..., 0] for n in (columns, rows))
    operator = _classified(wrapped, us[0], vs[0])
    if not operator.is_complex or operator.has_real_domain:
        us = us.real
    if not operator.is_complex or operator.has_real_range:
        vs = vs.real
    images, size, rounding = _linear(operator.apply, us, "matvec")
    is_single = np.dtype(getattr(wrapped, "dtype", None)).name in ("float32", "complex64")
    allowed = max(MARGIN * rounding, (SINGLE if is_single else DOUBLE) * size)
    if operator.is_complex:
        turned = _length(operator.apply(1j * us[0]) - 1j * images[0])
        is_whole = not (operator.has_real_domain or operator.has_real_range)
        operator = replace(operator, is_complex_linear=is_whole and turned <= allowed)
    try:
        backs, other_size, rounding = _linear(operator.adjoint, vs, "rmatvec")
    except _NoAdjoint:
        return operator
    mismatch = np.abs((vs.conj() @ images.T - backs.conj() @ us.T).real).max()
    if not mismatch <= max(allowed, MARGIN * rounding):
        raise ProblemError(
            "The operator's rmatvec is not the adjoint of its matvec: for random u and v, "
            f"⟨v, Au⟩ and ⟨Aᴴv, u⟩ differ by {mismatch / max(size, other_size):.1e} of their usual "
            "size. Check its scale, boundaries and conjugates, or pass a matrix."
        )
    return operator


def _classified(wrapped: Any, u: Array, v: Array) -> Probed:
    """A side is real if the product to it gives real numbers, or that from it takes no others."""
    real, whole = Probed(wrapped), Probed(wrapped, is_complex=True)
    if np.dtype(getattr(wrapped, "dtype", None)).kind != "c" and not (
        _kind(real.apply, u.real) == "c" or _kind(real.adjoint, v.real) == "c"
    ):
        return real
    forward, backward = _kind(whole.apply, u), _kind(whole.adjoint, v)
    return replace(
        whole,
        has_real_domain=backward == "f" or forward == "refused",
        has_real_range=forward == "f" or backward == "refused",
    )


def _kind(product: Callable[[Array], Array], vector: Array) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        try:
            return str(product(vector).dtype.kind)
        except _NoAdjoint:
            return "missing"
        except TypeError:
            return "refused"


def _linear(
    product: Callable[[Array], Array], vectors: Array, name: str
) -> tuple[Array, float, float]:
    """The images of two vectors, and the usual length of an image and of its rounding error."""
    images = np.array([product(vector) for vector in vectors])
    size = max(map(_length, images))
    rounding = _length(product(SHARES @ vectors) - SHARES @ images)
    if not rounding <= MOST_ROUNDING * size or product(np.zeros_like(vectors[0])).any():
        raise ProblemError(
            f"The operator's {name} is not linear: it does not map zero to zero and sums to sums. "
            "Move a constant into b, or use lf.NonlinearProblem."
        )
    return images, size, rounding


def _length(vector: Array) -> float:
    """BLAS scales as it sums, so no square overflows."""
    return float(scipy.linalg.norm(vector, check_finite=False))
