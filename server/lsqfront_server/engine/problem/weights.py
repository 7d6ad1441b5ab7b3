"""The weights of one point, limits included."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array


@dataclass(frozen=True)
class Weights:
    """A weight for each term of a model, in order.

    0 drops a term, unless its index is in `vanishing`: then it is the limit from above, and the
    term is minimised after the others. `inf` is minimised before the others. ‖x‖ comes last.
    """

    values: tuple[float, ...]
    vanishing: frozenset[int] = frozenset()

    @property
    def array(self) -> Array:
        return np.array(self.values)

    @property
    def is_limit(self) -> bool:
        return bool(self.vanishing) or math.inf in self.values

    def lexicographic_levels(self) -> list[Array]:
        """Finite weights for each level, which is minimised among the earlier ones' minimisers."""
        first = [value == math.inf for value in self.values]
        finite = [0.0 if value == math.inf else value for value in self.values]
        last = [index in self.vanishing for index in range(len(self.values))]
        return [np.array(level, dtype=float) for level in (first, finite, last) if any(level)]
