"""Linear operators that travel as descriptions. They compose with `*`, `@` and `Stack`."""

from lsqfront.ops.base import External, Matrix, Operator, Product, Scaled, Stack, as_operator
from lsqfront.ops.diagonal import Diagonal, Identity

__all__ = [
    "Diagonal",
    "External",
    "Identity",
    "Matrix",
    "Operator",
    "Product",
    "Scaled",
    "Stack",
    "as_operator",
]
