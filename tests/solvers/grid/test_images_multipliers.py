"""Constrained images and their multipliers, against 250-digit arithmetic."""

import math

import numpy as np
import pytest

import lsqfront as lf
from lsqfront.models import restore_image
from tests.exact_grid import exact_solution
from tests.solvers.grid.test_images import error, picture, scattered
from tests.solvers.grid.test_images_structure import picking

SHAPE, SIZE = (16, 13), 208
PIN = {"pin": lf.Equality(3 * picking([70], SIZE), 290.0)}
MEAN = {"mean": lf.Equality(np.ones((1, SIZE)) / SIZE, 90.0)}
LEVEL_PINS = {"pins": lf.Equality(picking([5, 70, 150], SIZE), 95.0)}


def inpainting(constraints, shape=SHAPE):
    return restore_image(picture(shape), scattered(shape, 0.3)).extended(constraints=constraints)


def assert_exact(problem, point):
    weights = {name: min(weight, 1e40) for name, weight in point.weights.items()}
    x, multipliers, _ = exact_solution(problem, weights)
    assert error(point.x.ravel(), x) < 1e-8
    for name, z in multipliers.items():
        assert error(point.multipliers[name], z) < 1e-7


@pytest.mark.parametrize("shape", [SHAPE, (52, 4)])
@pytest.mark.parametrize("constraints", [PIN, MEAN], ids=["pin", "mean"])
def test_one_row_stays_on_multigrid_at_any_weight(local, constraints, shape):
    problem = inpainting(constraints, shape)
    for point in local.sweep(problem, "smooth", [1e-16, 1, 1e16, math.inf]):
        assert point.method == "multigrid"
        assert_exact(problem, point)


@pytest.mark.parametrize("constraints", [LEVEL_PINS, PIN | MEAN], ids=["pins", "pin and mean"])
def test_several_rows_have_right_multipliers_whoever_answers(local, constraints):
    problem = inpainting(constraints)
    for point in local.sweep(problem, "smooth", [1e-8, 1, 1e4, 1e8, 1e12, 1e16]):
        assert_exact(problem, point)


def test_multipliers_lost_in_rounding_are_refused_only_if_wanted(local):
    with pytest.raises(lf.SolveError, match="in the multipliers of 'pins'"):
        local.solve(inpainting(LEVEL_PINS), {"smooth": 1e16}, method="multigrid")
    assert "pins" in local.solve(inpainting(LEVEL_PINS), {"smooth": math.inf}).multipliers

    unwanted = {"pins": lf.Equality(picking([5, 70, 150], SIZE), 95.0, multipliers=False)}
    for weight in (1e16, math.inf):
        solution = local.solve(inpainting(unwanted), {"smooth": weight})
        assert solution.method == "multigrid"
        np.testing.assert_allclose(solution.x, 95, rtol=1e-8)


def test_a_heavy_fit_feels_the_rounding_of_a_pinned_value(local):
    cells = np.flatnonzero(scattered(SHAPE, 0.3))[:9]
    pins = lf.Equality(0.3 * picking(cells, SIZE), 0.3 * picture(SHAPE).flat[cells])
    problem = inpainting({"pins": pins})
    assert_exact(problem, local.solve(problem, {"fit": 1e16}, method="multigrid"))


def test_a_pin_that_only_settles_the_constant_bears_no_force(local):
    differences = lf.ops.GridDifferences(SHAPE)
    slopes = lf.Term(differences, picture(differences.shape[0]))
    solution = local.solve(lf.Problem({"slopes": slopes}, PIN))
    assert (solution.method, solution.multipliers["pin"].tolist()) == ("multigrid", [0])


def test_complex_data_with_no_imaginary_part_stays_on_multigrid(local):
    problem = restore_image(picture(SHAPE) + 0j, scattered(SHAPE, 0.3)).extended(constraints=MEAN)
    solution = local.solve(problem, method="multigrid")
    assert not solution.x.imag.any()
    assert_exact(inpainting(MEAN), solution)


@pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")
def test_rounding_in_the_force_of_a_tie_does_not_move_the_mean_unseen(local):
    random, shape = np.random.default_rng(0), (21, 2, 3)
    for weight in np.logspace(9, 10.5, 12):
        gap = random.uniform(1, 100)
        tie = lf.Equality(picking([0], 126) - picking([63], 126), gap, multipliers=False)
        problem = restore_image(random.standard_normal(shape), scattered(shape, 0.5), colour=False)
        problem = problem.extended(constraints={"tie": tie})
        (point,) = local.sweep(problem, "smooth", [weight], method="multigrid")
        x, *_ = exact_solution(problem, point.weights)
        assert error(point.x.ravel(), x) <= point.error < 1e-3
