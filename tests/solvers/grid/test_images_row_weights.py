"""Multigrid with weights on the grid's edges, against a factor refined in long double."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import splu

import lsqfront as lf
from lsqfront.ops import Diagonal, GridDifferences, Identity

GRIDS = {
    "image": GridDifferences((61, 70)),
    "volume": GridDifferences((12, 13, 14), spacing=(1, 3, 0.5)),
    "diagonals": GridDifferences((45, 50), diagonals=True),
    "strip": GridDifferences((3, 900)),
}


def picture(D, seed=0):
    """Noisy steps, and weights that spare their edges."""
    rng, size = np.random.default_rng(seed), D.shape[1]
    waves = np.sin(np.indices(D.grid) / 5).sum(axis=0).ravel()
    y = np.floor(waves) + 3 + rng.normal(0, 0.05, size)
    return rng, y, np.exp(-((D.apply(y) / 0.15) ** 2)) + 1e-7


def exact(D, edges, masses, y, slopes=0.0):
    D = D.to_sparse()
    factor = splu(
        (sp.diags_array(masses) + D.T @ sp.diags_array(edges) @ D).tocsc(), diag_pivot_thresh=0
    )
    x = np.zeros(y.size, np.longdouble)
    for _ in range(6):
        x += factor.solve((masses * (y - x) + D.T @ (edges * (slopes - D @ x))).astype(float))
    return x.astype(float)


def posed(D, edges, y, known=None, slopes=None, **more):
    fit = lf.Term(Identity(y.size), y, row_weights=known)
    return lf.Problem({"fit": fit, "smooth": lf.Term(D, slopes, row_weights=edges)}, **more)


def assert_right(found, x, tol=1e-8):
    assert found.method == "multigrid"
    assert np.linalg.norm(found.x - x) <= found.error * np.linalg.norm(x)
    assert found.error <= tol


@pytest.mark.parametrize("D", GRIDS.values(), ids=GRIDS)
@pytest.mark.parametrize("share", [0.2, 1.0])
def test_strong_contrasts_take_few_iterations_and_the_error_is_bounded(local, D, share):
    rng, y, edges = picture(D)
    known = rng.random(y.size) < share
    for weight, tol in (1e-4, 1e-8), (30, 1e-3), (1e6, 1e-8):
        found = local.solve(posed(D, edges, y, known), {"smooth": weight}, tol=tol)
        assert_right(found, exact(D, weight * edges, 1.0 * known, y), tol)
        assert found.iterations <= 60


def test_a_sweep_reaches_both_limits(local):
    rng, y, edges = picture(D := GRIDS["image"])
    known, weights = rng.random(y.size) < 0.5, [0, 0.1, 1, 10, 1e4, math.inf]
    front = local.sweep(posed(D, edges, y, known), "smooth", weights, method="multigrid")
    found = {solution.weights["smooth"]: solution for solution in front}
    for weight in weights[:-1]:
        assert_right(found[weight], exact(D, max(weight, 1e-30) * edges, 1.0 * known, y))
    np.testing.assert_allclose(found[math.inf].x, y[known].mean(), rtol=1e-12)


def test_zeros_cut_the_grid_into_parts_that_are_smoothed_apart(local):
    _, y, edges = picture(D := GRIDS["image"])
    scales = 2.0 * (edges > 1e-3)
    found = local.solve(posed(Diagonal(scales) @ D, None, y), {"smooth": 50})
    assert_right(found, exact(D, 50 * scales**2, np.ones(y.size), y))


def test_a_part_without_data_is_declined(local):
    _, y, _ = picture(D := GRIDS["image"])
    known = np.arange(y.size) >= 2 * D.grid[1]
    with pytest.raises(lf.SolveError, match="some part of the grid free"):
        local.solve(posed(D, D.apply(1.0 * known) == 0, y, known), method="multigrid")


def test_weighted_slopes_alone_give_the_surface_of_mean_zero(local):
    rng, y, _ = picture(D := GRIDS["image"])
    edges, slopes = rng.uniform(0.01, 1, D.shape[0]), D.apply(y) + rng.normal(0, 0.1, D.shape[0])
    found = local.solve(lf.Problem({"slopes": lf.Term(D, slopes, row_weights=edges)}))
    x = exact(D, edges, np.eye(1, y.size)[0], y, slopes)
    assert_right(found, x - x.mean())


def test_pinned_cells_have_their_multipliers(local):
    _, y, edges = picture(D := GRIDS["image"])
    pins, edges = sp.eye_array(y.size, format="csr")[::500], 40 * edges
    found = local.solve(posed(D, edges, y, constraints={"pins": lf.Equality(pins)}))
    is_pinned = pins.sum(axis=0) > 0
    x = exact(D, edges, np.where(is_pinned, 1e30, 1.0), y * ~is_pinned)
    assert_right(found, x)
    gradient = x - y + D.adjoint(edges * D.apply(x))
    np.testing.assert_allclose(found.multipliers["pins"], -pins @ gradient, rtol=1e-6)


@pytest.mark.parametrize("side", [40, 10, 2])
def test_an_infinite_weight_leaves_the_mean_of_each_piece(local, side):
    D, rng = GridDifferences((80, 80)), np.random.default_rng(0)
    tiles = np.add.outer(np.arange(80) // side * (80 // side), np.arange(80) // side).ravel()
    edges = (D.apply(1.0 * tiles) == 0) * 10 ** rng.uniform(-30, 0, D.shape[0])
    y = rng.normal(size=tiles.size)
    found = local.solve(posed(D, edges, y), {"smooth": math.inf}, method="multigrid")
    assert_right(found, (np.bincount(tiles, y) / side**2)[tiles])
