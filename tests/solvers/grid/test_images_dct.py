"""The cosine transform, against dense solves of matrices that SciPy's own filters build."""

import math

import numpy as np
import pytest
import scipy.ndimage

import lsqfront as lf
from lsqfront.models import restore_image
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Goal
from lsqfront_server.engine.solvers.grid.dct import CosineTransform
from tests.solvers.grid.test_images import (
    assert_vouched_for,
    factored,
    neighbour_differences,
    picture,
)

BINOMIAL = np.outer([1, 3, 1], [1, 4, 7, 4, 1]) / 85


def blur_matrix(shape, psf):
    impulses = np.eye(math.prod(shape)).reshape(-1, *shape)
    return np.array([scipy.ndimage.convolve(cell, psf).ravel() for cell in impulses]).T


@pytest.mark.parametrize("shape", [(211,), (1, 307), (263, 257), (7, 11, 13), (3, 5, 4, 6)])
def test_denoising(solver, shape):
    image, differences = picture(shape), neighbour_differences(shape)
    problem = restore_image(image, pixel_weights=np.full(shape, 3.0))
    sweep = {"term": "smooth", "weights": [1e-3, 1e3], "fixed": {"size": 0.1}}
    without_x = {p.weights["smooth"]: p for p in solver.sweep(problem, **sweep, solutions=False)}
    for point in solver.sweep(problem, **sweep):
        expected = factored(image, np.full(shape, 3.0), point.weights["smooth"], 0.1)
        assert point.method == "dct"
        assert_vouched_for(point, expected)
        assert without_x[point.weights["smooth"]].costs == pytest.approx(
            {
                "fit": 3 * np.sum((expected - image) ** 2),
                "smooth": np.sum((differences @ expected.ravel()) ** 2),
                "size": np.sum(expected**2),
            }
        )


def test_the_misfit_at_a_tiny_weight_suffers_no_cancellation(local):
    image, differences = picture((20, 21)), neighbour_differences((20, 21))
    bends = differences.T @ (differences @ image.ravel())
    cost = local.solve(restore_image(image), {"smooth": 1e-20}).costs["fit"]
    assert cost * 1e40 == pytest.approx(bends @ bends)


@pytest.mark.parametrize(("shape", "psf"), [((15, 17), BINOMIAL), ((2, 105), np.ones((5, 3)) / 15)])
@pytest.mark.parametrize("weight", [0.0, 1e-4, 10.0])
def test_a_symmetric_blur_also_where_it_is_singular(local, shape, psf, weight):
    image, differences = picture(shape), neighbour_differences(shape).toarray()
    stacked = np.vstack([blur_matrix(shape, psf), weight**0.5 * differences])
    target = np.r_[image.ravel(), np.zeros(len(differences))]
    expected = np.linalg.lstsq(stacked, target, rcond=1e-12)[0].reshape(shape)
    solution = local.solve(restore_image(image, psf=psf), {"smooth": weight})
    assert solution.method == "dct"
    np.testing.assert_allclose(solution.x, expected, atol=1e-9 * abs(expected).max())


def test_an_image_from_its_gradients(local):
    image, differences = picture((20, 21)), lf.ops.GridDifferences((20, 21))
    gradients = np.r_[np.diff(image, axis=0).ravel(), np.diff(image, axis=1).ravel()]
    solution = local.solve(lf.Problem({"slopes": lf.Term(differences, gradients)}, shape=(20, 21)))
    assert solution.method == "dct"
    assert_vouched_for(solution, image - image.mean())


@pytest.mark.parametrize("change", [{"diagonals": True}, {"psf": [[0.2, 0.5, 0.3]]}])
def test_what_it_cannot_make_diagonal_is_refused(local, change):
    with pytest.raises(lf.ProblemError, match="does not make"):
        local.solve(restore_image(picture((20, 21)), **change), method="dct")


@pytest.mark.parametrize(("weights", "rank"), [((1.0, 1.0), 42), ((0.0, 1.0), 41), ((0.0, 0.0), 0)])
def test_the_rank_counts_the_frequencies_that_some_term_sees(weights, rank):
    terms = (
        WeightedOperator("fit", lf.ops.Identity(42)),
        WeightedOperator("smooth", lf.ops.GridDifferences((6, 7))),
    )
    system = CosineTransform(Model(42, terms)).at(Weights(weights))
    assert system.solve(RightHandSide((np.ones(42), None)), Goal(1e-8)).rank == rank


@pytest.mark.parametrize("weight", [1e-3, 5.0])
def test_residual_dof_are_the_rows_less_the_trace_of_the_hat_matrix(weight):
    blur, differences = blur_matrix((6, 7), BINOMIAL), neighbour_differences((6, 7)).toarray()
    hat = blur @ np.linalg.solve(blur.T @ blur + weight * differences.T @ differences, blur.T)
    terms = (
        WeightedOperator("fit", lf.ops.Convolution((6, 7), BINOMIAL)),
        WeightedOperator("smooth", lf.ops.GridDifferences((6, 7))),
    )
    system = CosineTransform(Model(42, terms)).at(Weights((1.0, weight)))
    assert system.residual_dof(0) == pytest.approx(42 - np.trace(hat))
