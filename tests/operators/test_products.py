"""Each quick way to a term's products agrees with SciPy, at a size that takes that way."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.ndimage import convolve

import lsqfront as lf
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.operators.ray_products import symmetric_rays
from lsqfront_server.engine.problem.products import Products

BOUNDARIES = ["reflect", "mirror", "nearest", "wrap", "constant"]


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) <= 1e-11 * np.linalg.norm(expected)


def check(operator, row_weights=None):
    matrix, products = (
        operator.to_sparse(),
        Products(WeightedOperator("term", operator, row_weights)),
    )
    x, b, total = normal(matrix.shape[1]), normal(matrix.shape[0], 1), normal(matrix.shape[1], 2)
    assert_close(products.quick.apply(x), matrix @ x)
    assert_close(products.quick.adjoint(b), matrix.T @ b)
    for target in (None, b):
        misfit = matrix @ x - (0 if target is None else target)
        pull = misfit if row_weights is None else row_weights * misfit
        gradient, cost = products.add_gradient(total.copy(), 0.3, x, target)
        assert_close(gradient, total + 0.3 * (matrix.T @ pull))
        assert cost == pytest.approx(pull @ misfit, rel=1e-11)


def beams(degrees, shape, center=None):
    sinogram = np.zeros((len(degrees), 80))
    return lf.models.tomography(sinogram, degrees, shape, center).terms["fit"].A


@pytest.mark.parametrize("row_weights", [None, normal(30_001) > 0, normal(30_001) ** 2])
def test_a_sparse_matrix_with_empty_and_long_rows(row_weights):
    scattered = sp.random_array((30_000, 5000), density=8e-4, rng=np.random.default_rng(0))
    check(2 * lf.ops.Matrix(sp.vstack([scattered, normal((1, 5000))])), row_weights)


def test_a_matrix_whose_entries_are_all_in_one_row():
    check(lf.ops.Matrix(sp.vstack([normal((1, 120_000)), sp.csr_array((2, 120_000))])))


@pytest.mark.parametrize("grid", [(10_001,), (101, 103), (21, 1, 22, 23)])
def test_grid_differences(grid):
    check(lf.ops.GridDifferences(grid))


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(("grid", "taps"), [((3, 3400), (8, 3)), ((21, 22, 23), (2, 3, 2))])
def test_a_blur_of_few_taps(grid, taps, boundary):
    check(lf.ops.Convolution(grid, normal(taps), boundary), normal(np.prod(grid)) > 0)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_the_normal_product_of_a_large_blur(boundary):
    kernel, x, y = normal((4, 7)), normal((389, 397), 1), normal((389, 397), 2)
    products = Products(WeightedOperator("fit", lf.ops.Convolution(x.shape, kernel, boundary)))
    expected = np.vdot(*(convolve(image, kernel, mode=boundary) for image in (x, y)))
    assert products.gradient(x.ravel())[0] @ y.ravel() == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(
    ("angles", "shape", "center"),
    [(60, (70, 70), None), (61, (71, 64), 39.5), (60, (64, 75), 41.3)],
)
def test_evenly_spaced_beams(angles, shape, center):
    rays = beams(np.linspace(0, 180, angles, endpoint=False), shape, center)
    assert symmetric_rays(rays) is not None
    check(rays)


def test_beams_that_are_only_nearly_copies_are_not_taken_as_one():
    check(beams(np.arange(0, 180, 3) + 1e-8 * normal(60) * (np.arange(60) % 5 == 1), (70, 70)))
