"""Checks on the entries of a sparse matrix from a file, and the mirroring of a stored triangle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError

LONGEST_EMPTY_SIDE = 10**8
"""A row or a column takes memory even if it is empty, so a file must back a longer side."""
MIRRORS: dict[str, Callable[[Array], Array]] = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conj,
}


def require_plausible(shape: tuple[int, ...], count: int, symmetry: str = "general") -> None:
    size = " × ".join(f"{side:,}" for side in shape)
    if max(shape) > max(LONGEST_EMPTY_SIDE, count):
        raise ProblemError(f"it claims a size of {size}, far more than its {count:,} entries fill.")
    if symmetry in MIRRORS and shape[0] != shape[1]:
        raise ProblemError(f"a {symmetry} matrix is square, but its size is {size}.")


def checked(matrix: Any) -> Any:
    """SciPy's compiled code trusts the indices of a compressed matrix, and a file's may be bad."""
    require_plausible(matrix.shape, matrix.nnz)
    if matrix.format in ("csr", "csc", "bsr"):
        matrix.check_format(full_check=True)
    return matrix


def mirrored(stored: sp.coo_array, symmetry: str, place: Callable[[int], str]) -> sp.coo_array:
    """The whole matrix from either triangle. `place` says where the file has an entry."""
    if symmetry not in MIRRORS:
        return stored
    (rows, columns), values = stored.coords, stored.data
    images, below, above = MIRRORS[symmetry](values), rows > columns, rows < columns
    if below.any() and above.any():
        raise ProblemError(
            f"{place(max(below.argmax(), above.argmax()))} is across the diagonal from earlier "
            f"entries, but a {symmetry} file holds one triangle. Drop the other, or mark the "
            "matrix as general."
        )
    off = below | above
    # Rounding leaves a computed matrix with a trace on its diagonal.
    wrong = ~off & (np.abs(images - values) > 1e-14 * np.abs(values).max(initial=0))
    if wrong.any():
        kind = "real" if symmetry == "hermitian" else "zero"
        raise ProblemError(
            f"{place(int(wrong.argmax()))} is on the diagonal, where a {symmetry} matrix is {kind}."
        )
    coordinates = np.r_[rows, columns[off]], np.r_[columns, rows[off]]
    return sp.coo_array((np.r_[values, images[off]], coordinates), stored.shape)
