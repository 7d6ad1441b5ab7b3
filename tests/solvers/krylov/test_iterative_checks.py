"""Problems on which CG's quick products and its probe could hide an error."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.fft import dctn, idctn
from scipy.ndimage import convolve

import lsqfront as lf
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.products import Products

LAPLACIAN = np.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def scattered(rows, columns):
    random = np.random.default_rng(1)
    shape, density = (rows, columns), 6 / columns
    return sp.random_array(shape, density=density, rng=random, data_sampler=random.standard_normal)


def error(x, expected):
    return np.linalg.norm(x - expected) / np.linalg.norm(expected)


def test_the_cost_of_a_large_filter_on_a_nearly_flat_image():
    ripples = 2.0**-30 * np.round(8 * normal((390, 390)))
    products = Products(WeightedOperator("bend", lf.ops.Convolution(ripples.shape, LAPLACIAN)))
    cost = products.gradient(1 + ripples.ravel())[1]
    assert cost == pytest.approx(np.sum(convolve(ripples, LAPLACIAN) ** 2), rel=1e-6, abs=0)


def test_a_large_image_under_a_heavy_filter(local):
    image, weight = 5 + normal((390, 390)), 1e10
    fit = lf.Term(lf.ops.Identity(image.size), image.ravel())
    bend = lf.Term(lf.ops.Convolution(image.shape, LAPLACIAN), weight=weight)
    solution = local.solve(lf.Problem({"fit": fit, "bend": bend}), tol=1e-6, method="cg")
    waves = 2 - 2 * np.cos(np.pi * np.arange(390) / 390)
    gains = np.add.outer(waves, waves)
    expected = dctn(image, norm="ortho") / (1 + weight * gains**2)
    assert error(solution.x, idctn(expected, norm="ortho").ravel()) <= 1e-6
    assert solution.costs["bend"] == pytest.approx(np.sum((gains * expected) ** 2), 1e-4, abs=0)


def test_a_repeated_column_along_which_the_probe_is_faint(local):
    noise = normal(1200)  # The probe's own.
    order = np.argsort(noise)
    place = abs(np.diff(noise[order]) - 1e-4).argmin()
    one, other = order[place : place + 2]
    matrix = scattered(5000, 1200).toarray()
    matrix[:, other] = 3 * matrix[:, one]
    x = local.solve(lf.Problem({"fit": lf.Term(sp.csr_array(matrix), normal(5000, 2))})).x
    assert x[other] == pytest.approx(3 * x[one], rel=1e-5)


@pytest.mark.parametrize("weight", [1e-4, 0.1, 10])
def test_a_diagonal_term_on_a_wide_matrix(local, weight):
    matrix, target, scales = scattered(150, 200), normal(150), 1 + normal(200) ** 2
    size = lf.Term(lf.ops.Diagonal(scales), weight=weight)
    solution = local.solve(lf.Problem({"fit": lf.Term(matrix, target), "size": size}), method="cg")
    gram = (matrix.T @ matrix).toarray() + np.diag(weight * scales**2)
    assert error(solution.x, np.linalg.solve(gram, matrix.T @ target)) <= solution.error <= 1e-8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unit", [1e-170, 1e160])
def test_data_whose_squares_leave_the_range(local, unit):
    blur = lf.ops.Convolution((15, 16), normal((3, 3)) ** 2)
    smooth, target = lf.ops.GridDifferences(blur.grid), normal(240)
    problem = lf.Problem({"fit": lf.Term(blur, unit * target), "smooth": lf.Term(smooth)})
    stack = sp.vstack([blur.to_sparse(), smooth.to_sparse()]).toarray()
    expected = np.linalg.lstsq(stack, np.r_[target, np.zeros(smooth.shape[0])])[0]
    assert error(local.solve(problem, method="cg").x / unit, expected) <= 1e-8


def test_rays_across_a_long_strip():
    across = np.arange(60_000.0)
    starts, ends = (np.c_[np.full(across.size, row), across] for row in (-1.0, 6.0))
    image = normal((6, across.size))
    products = Products(WeightedOperator("fit", lf.ops.Rays(image.shape, starts, ends)))
    assert error(products.quick.apply(image.ravel()), image.sum(axis=0)) <= 1e-12


@pytest.mark.parametrize("unit", [1e-170, 1e-200])
def test_a_gradient_that_underflows_is_not_taken_for_zero(local, unit):
    blur = lf.ops.Convolution((34,), 1e-150 * np.array([1.0, 4, 2]))
    with pytest.raises(lf.SolveError):
        local.solve(lf.Problem({"fit": lf.Term(blur, unit * normal(34))}), method="cg")


@pytest.mark.parametrize("weight", [1e14, 1e16])
def test_a_pin_on_a_rigid_curve_bears_the_whole_misfit(local, weight):
    target = normal(86)
    terms = {
        "fit": lf.Term(lf.ops.Identity(86), target),
        "smooth": lf.Term(lf.ops.GridDifferences((86,)), weight=weight),
    }
    problem = lf.Problem(terms, {"pin": lf.Equality(np.eye(1, 86, 7), [0.3])})
    solution = local.solve(problem, method="cg")
    assert solution.multipliers["pin"] == pytest.approx(np.sum(target - 0.3), rel=1e-7)


@pytest.mark.parametrize("weight", [1e4, 1e10, 1e16])
@pytest.mark.parametrize("method", ["cg", None])
def test_slopes_that_cannot_be_met_leave_a_pin_its_multiplier(local, weight, method):
    target, edges = normal(240), lf.ops.GridDifferences((15, 16))
    terms = {
        "fit": lf.Term(lf.ops.Identity(240), target),
        "smooth": lf.Term(edges, normal(edges.shape[0], 1), weight),
    }
    problem = lf.Problem(terms, {"pin": lf.Equality(np.eye(1, 240, 7), [0.3])})
    if method and weight > 1e4:
        with pytest.raises(lf.SolveError, match="multipliers"):
            local.solve(problem, method=method)
    else:
        solution = local.solve(problem, method=method)
        # The differences exert no net force, so the pin balances the fit alone.
        expected = np.sum(target - solution.x)
        assert solution.multipliers["pin"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("boundary", ["reflect", "wrap"])
def test_a_sweep_of_a_filter_that_barely_sees_a_constant(local, boundary):
    kernel = normal((3, 4), 1)
    blur = lf.ops.Convolution((12, 13), kernel - kernel.mean() + 1e-6, boundary)
    smooth, target, seen = lf.ops.GridDifferences(blur.grid), normal(156, 5), normal(156, 6) > -0.5
    fit = lf.Term(blur, target, row_weights=seen)
    problem = lf.Problem({"fit": fit, "smooth": lf.Term(smooth)})
    for point in local.sweep(problem, "smooth", np.logspace(-2, 3, 12), tol=1e-5, method="cg"):
        root = point.weights["smooth"] ** 0.5
        stack = sp.vstack([blur.to_sparse()[seen], root * smooth.to_sparse()]).toarray()
        expected = np.linalg.lstsq(stack, np.r_[target[seen], np.zeros(smooth.shape[0])])[0]
        assert point.status.ok
        assert error(point.x, expected) <= 1e-5


@pytest.mark.parametrize("weight", [1, np.inf])
def test_a_unique_answer_has_full_rank(local, weight):
    problem = lf.models.restore_image(normal((9, 8)), psf=normal((2, 3)) ** 2)
    assert local.solve(problem, {"smooth": weight}, method="cg").rank == 72
