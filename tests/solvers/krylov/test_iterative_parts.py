"""The edge preconditioner, the Lanczos basis and the cache of set-ups, each by itself."""

import numpy as np
import pytest

import lsqfront as lf
from lsqfront_server.engine.linalg.krylov_space import KrylovSpace
from lsqfront_server.engine.linalg.nearby import Nearby
from lsqfront_server.engine.solvers.krylov.edges import Edges


def preconditioned(grid, kernel, boundary, weights):
    """The eigenvalues of M⁻¹H for a blur, differences and the identity."""
    size = np.prod(grid)
    operators = [
        lf.ops.Convolution(grid, kernel, boundary),
        lf.ops.GridDifferences(grid),
        lf.ops.Identity(size),
    ]
    edges, weights = Edges(grid, operators), np.array(weights)
    inverse = edges.inverse(weights, edges.factors(weights), 1.0, 1.0)
    matrices = [operator.to_sparse() for operator in operators]
    normal = sum(w * m.T @ m for w, m in zip(weights, matrices, strict=True)).toarray()
    return np.linalg.eigvals([inverse(column) for column in normal]).real


@pytest.mark.parametrize("boundary", ["reflect", "mirror", "nearest", "constant", "wrap"])
@pytest.mark.parametrize(
    ("grid", "taps"), [((30,), (6,)), ((9, 8), (4, 3)), ((3, 5, 4), (2, 3, 5))]
)
def test_the_edges_of_a_grid_that_is_one_patch_are_its_inverse(grid, taps, boundary):
    kernel = np.random.default_rng(0).random(taps)
    weights = [1, 0 if boundary == "wrap" else 0.3, 0.1]
    np.testing.assert_allclose(preconditioned(grid, kernel, boundary, weights), 1, atol=1e-3)


@pytest.mark.parametrize("boundary", ["reflect", "constant"])
@pytest.mark.parametrize("grid", [(5, 70), (23, 25)])
def test_the_edges_of_a_slanted_blur_leave_few_iterations(grid, boundary):
    rows, columns = np.mgrid[-2:3, -3:3]
    kernel = np.exp(-((rows + columns) ** 2) / 8 - (rows - columns) ** 2)
    values = preconditioned(grid, kernel / kernel.sum(), boundary, [1, 1e-3, 0])
    assert 0.5 < values.min() <= values.max() < 3


def test_one_krylov_space_solves_a_graded_system_at_every_shift():
    diagonal = 1e8 * np.arange(1.0, 4001) ** -2
    b = np.random.default_rng(0).standard_normal(diagonal.size)
    space = KrylovSpace(b, 600)
    for shift in (1.0, 100.0, 1e6):
        u = space.combined(space.solve(diagonal.__mul__, shift, 0.0)[0])
        u += space.correction(shift, 600, b - (diagonal + shift) * u)
        np.testing.assert_allclose(u * (diagonal + shift), b, atol=1e-9)


def test_a_set_up_serves_nearby_weights_of_any_size():
    nearby, first = Nearby(capacity=2), np.array([1.0, 1.0])
    assert nearby.at(first, 5, tuple).spread == 1
    near = nearby.at(np.array([10.0, 40.0]), 5, tuple)
    assert near.value == (1, 1)
    assert (near.scale, near.slack, near.spread) == pytest.approx((20, 2, 4))
    assert nearby.at(np.array([1.0, 6.0]), 5, tuple).value == (1, 6)
    assert [near.value for near in nearby.matches(np.array([1.0, 2.0]))] == [(1, 1), (1, 6)]
    assert nearby.at(np.array([1.0, 0.0]), 5, tuple).value == (1, 0)
    assert list(nearby) == [(1, 6), (1, 0)]
