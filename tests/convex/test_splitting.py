"""The splitting method, against closed forms and Clarabel."""

import numpy as np
import pytest

import lsqfront as lf


def total(solution):
    return sum(solution.weights[name] * cost for name, cost in solution.costs.items())


@pytest.mark.parametrize("weight", [1e-3, 1.0, 30.0, 1e4])
def test_a_straight_edge_loses_the_contrast_that_theory_gives(local, weight):
    """Each side of width w moves by λ / 2w, until the two meet at their mean."""
    image = np.tile(1.0 * (np.arange(90) >= 30), (70, 1))
    low, high = min(weight / 60, 2 / 3), max(1 - weight / 120, 2 / 3)
    least = 70 * (30 * low**2 + 60 * (1 - high) ** 2 + weight * (high - low))
    solution = local.solve(lf.models.restore_image(image, penalty="tv"), {"smooth": weight})
    assert solution.method == "splitting"
    assert -1e-12 <= total(solution) / least - 1 <= solution.error <= 1e-4
