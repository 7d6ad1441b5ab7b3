"""Linear operators that travel as descriptions. They compose with `*`, `@` and `Stack`."""

from lsqfront.ops.base import External, Matrix, Operator, Product, Scaled, Stack, as_operator
from lsqfront.ops.channels import Channels
from lsqfront.ops.convolution import Convolution
from lsqfront.ops.diagonal import Diagonal, Identity
from lsqfront.ops.differences import Differences
from lsqfront.ops.dynamics import Dynamics, Outputs
from lsqfront.ops.grid import GridDifferences
from lsqfront.ops.lags import Lags
from lsqfront.ops.rays import Rays

__all__ = [
    "Channels",
    "Convolution",
    "Diagonal",
    "Differences",
    "Dynamics",
    "External",
    "GridDifferences",
    "Identity",
    "Lags",
    "Matrix",
    "Operator",
    "Outputs",
    "Product",
    "Rays",
    "Scaled",
    "Stack",
    "as_operator",
]
