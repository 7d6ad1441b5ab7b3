"""Thin grids, constraints, blocks and channels, against independent solves."""

import dataclasses
import math

import numpy as np
import pytest
import scipy.ndimage
import scipy.sparse as sp
from scipy.sparse.linalg import splu

import lsqfront as lf
from lsqfront.models import restore_image
from tests.solvers.grid.test_images import (
    assert_vouched_for,
    error,
    factored,
    neighbour_differences,
    picture,
    scattered,
)


def constrained(image, weights, smooth, matrix, sides):
    """x and the multipliers, by refined LU of the KKT matrix."""
    differences, matrix = neighbour_differences(image.shape), sp.csr_array(matrix)
    weights, size = np.ravel(weights).astype(float), image.size
    hessian = sp.diags_array(weights) + smooth * differences.T @ differences
    factor = splu(sp.block_array([[hessian, matrix.T], [matrix, None]], format="csc"))
    both = np.zeros(size + len(sides))
    for _ in range(4):
        x, z = both[:size], both[size:]
        pull = weights * (image.ravel() - x) - smooth * (differences.T @ (differences @ x))
        both = both + factor.solve(np.r_[pull - matrix.T @ z, sides - matrix @ x])
    return both[:size].reshape(image.shape), both[size:]


def picking(cells, size):
    return sp.eye_array(size, format="csr")[cells]


def constraint_rows(kind, size):
    random = np.random.default_rng(3)
    pins = sp.diags_array(random.uniform(-3, 3, 40)) @ picking(random.permutation(size)[:40], size)
    dense = random.standard_normal((4, size)) * [[1e-3], [1], [1], [1e3]]
    return {
        "one pin": picking([size // 3], size),
        "pins": pins,
        "mean": sp.csr_array(np.ones((1, size)) / size),
        "a tie": picking([3], size) - picking([size - 9], size),
        "pins and rows": sp.vstack([dense[:2], pins, dense[2:]], format="csr"),
    }[kind]


@pytest.mark.parametrize(
    ("shape", "diagonals"),
    [((31_001,), False), ((7, 4_501), False), ((300, 7), True), ((3, 41, 4), False)],
)
def test_a_thin_grid_needs_no_iteration(local, shape, diagonals):
    image, known = picture(shape), scattered(shape, 0.02)
    problem = restore_image(image, known, diagonals=diagonals, colour=False)
    differences = neighbour_differences(shape, diagonals)
    for point in local.sweep(problem, "smooth", [1e-8, 1, 1e8]):
        expected = factored(image, known, point.weights["smooth"], diagonals=diagonals)
        assert (point.method, point.iterations) == ("multigrid", 0)
        assert_vouched_for(point, expected)
        assert point.costs["fit"] == pytest.approx(np.sum(known * (point.x - image) ** 2))
        assert point.costs["smooth"] == pytest.approx(np.sum((differences @ point.x.ravel()) ** 2))


@pytest.mark.parametrize("shape", [(25, 31), (5, 120)])
@pytest.mark.parametrize("kind", ["one pin", "pins", "mean", "a tie", "pins and rows"])
def test_constraints_stay_on_multigrid(local, shape, kind):
    image, known = picture(shape), scattered(shape, 0.3)
    matrix = constraint_rows(kind, image.size)
    sides = matrix @ (0.9 * picture(shape, seed=5).ravel())
    problem = restore_image(image, known).extended(constraints={"c": lf.Equality(matrix, sides)})
    for point in local.sweep(problem, "smooth", np.logspace(-6, 6, 7)):
        x, z = constrained(image, known, point.weights["smooth"], matrix, sides)
        assert point.method == "multigrid"
        assert_vouched_for(point, x)
        assert error(point.multipliers["c"], z) < 1e-7


def test_pinned_pixels_are_exact_and_outrank_the_fit_in_a_limit(local):
    image, known = picture((25, 31)), scattered((25, 31), 0.3)
    cells = np.r_[np.flatnonzero(known)[:5], np.flatnonzero(~known)[:5]]
    pins = {"c": lf.Equality(picking(np.r_[cells, cells[0]], image.size), 0.1)}
    (point,) = local.sweep(restore_image(image, known).extended(constraints=pins), "smooth", [0])
    image.flat[cells], known.flat[cells] = 0.1, True
    assert point.method == "multigrid"
    assert (point.x.flat[cells] == 0.1).all()
    assert_vouched_for(point, factored(image, known, 1e-30))


def test_a_fixed_mean_settles_the_constant_that_gradients_leave_free(local):
    image, differences = picture((25, 31)), lf.ops.GridDifferences((25, 31))
    terms = {"slopes": lf.Term(differences, differences @ image.ravel())}
    mean = {"mean": lf.Equality(np.ones((1, image.size)), 7.0 * image.size)}
    solution = local.solve(lf.Problem(terms, mean, shape=image.shape))
    assert solution.method == "multigrid"
    assert_vouched_for(solution, image - image.mean() + 7)


@pytest.mark.parametrize("matrix", [picking([4, 4], 600), np.ones((2, 600))])
def test_constraints_that_conflict_are_infeasible(local, matrix):
    problem = restore_image(picture((20, 30)), scattered((20, 30), 0.3))
    with pytest.raises(lf.SolveError) as failure:
        local.solve(problem.extended(constraints={"c": lf.Equality(matrix, [1, 2])}))
    assert failure.value.solution.status is lf.Status.INFEASIBLE


def test_readings_of_single_pixels_are_a_term_like_any_mask(local):
    image, differences = picture((25, 31)), lf.ops.GridDifferences((25, 31))
    cells = np.random.default_rng(0).integers(image.size, size=300)
    fit = lf.Term(2 * picking(cells, image.size), 2 * image.flat[cells])
    solution = local.solve(lf.Problem({"fit": fit, "d": lf.Term(differences)}, shape=image.shape))
    assert solution.method == "multigrid"
    assert_vouched_for(solution, factored(image, 4 * np.bincount(cells, minlength=image.size), 1))


def test_a_small_block_meets_the_tolerance_by_itself(local):
    image, known = picture((40, 41)), scattered((40, 41), 0.3)
    image[:20] *= 1e-4
    blocks = {"corner": lf.Block(0, (3,))}
    solution = local.solve(dataclasses.replace(restore_image(image, known), blocks=blocks))
    assert solution.method == "multigrid"
    assert error(solution["corner"], factored(image, known, 1)[0, :3]) <= solution.error + 1e-13


def test_channels_is_a_kronecker_product():
    matrix = np.random.default_rng(0).standard_normal((4, 5))
    operator, expected = lf.ops.Channels(matrix, 3), np.kron(matrix, np.eye(3))
    np.testing.assert_array_equal(operator.to_sparse().toarray(), expected)
    np.testing.assert_allclose(operator.apply(np.arange(15.0)), expected @ np.arange(15))
    np.testing.assert_allclose(operator.adjoint(np.arange(12.0)), np.arange(12) @ expected)


@pytest.mark.parametrize("extra", [{}, {"psf": [[0.1, 0.6, 0.3]]}, {"bounds": (90, None)}])
def test_channels_with_their_own_gaps_are_solved_apart(solver, extra):
    def solved(image, known):
        problem = restore_image(image, known, psf=extra.get("psf"))
        return solver.solve(problem.extended(bounds=extra.get("bounds")), {"smooth": 0.5})

    image, known = picture((16, 17, 3)), scattered((16, 17, 3), 0.4)
    together = solved(image, known)
    apart = [solved(image[..., c], known[..., c]) for c in range(3)]
    assert together.method == "channels"
    assert error(together.x, np.dstack([channel.x for channel in apart])) < 2e-8
    assert together.costs["fit"] == pytest.approx(sum(channel.costs["fit"] for channel in apart))


@pytest.mark.parametrize("psf", [None, [0.2, 0.6, 0.2]])
@pytest.mark.parametrize("shape", [(70_001,), (5, 14_011), (270, 251), (41, 40, 43)])
def test_a_large_uniform_fit_has_a_planted_answer(local, shape, psf):
    """Each cosine wave is only scaled, by a factor that is known in closed form."""
    angles = np.pi * np.array([min(side - 1, 11) / side for side in shape])
    wave = math.prod(
        np.ix_(*(np.cos(a * (np.arange(n) + 0.5)) for a, n in zip(angles, shape, strict=True)))
    )
    bend = np.sum(4 * np.sin(angles / 2) ** 2)
    kernel = None if psf is None else np.reshape(psf, (1,) * (len(shape) - 1) + (3,))
    blur = 1 if psf is None else 0.6 + 0.4 * np.cos(angles[-1])
    problem = restore_image(3 + wave, psf=kernel, pixel_weights=np.full(shape, 2.0), colour=False)
    for point in local.sweep(problem, "smooth", [1e-16, 0.3, 1e7, 1e16], fixed={"size": 1e-3}):
        gain = 2 * blur / (2 * blur**2 + point.weights["smooth"] * bend + 1e-3)
        expected = 3 * 2 / 2.001 + gain * wave
        blurred = expected if psf is None else scipy.ndimage.convolve(expected, kernel)
        assert point.method == "dct"
        assert_vouched_for(point, expected)
        assert point.costs["fit"] == pytest.approx(2 * np.sum((blurred - 3 - wave) ** 2))
        assert point.costs["smooth"] == pytest.approx(
            bend * gain**2 * np.sum(wave**2), rel=1e-5, abs=0
        )
        assert point.costs["size"] == pytest.approx(np.sum(expected**2))


@pytest.mark.parametrize("shape", [(134, 3), (20, 21)])
@pytest.mark.parametrize("tied", [False, True])
def test_rounding_in_the_gradients_does_not_pass_for_a_pull_on_the_mean(local, shape, tied):
    image, known = picture(shape) - 100, scattered(shape, 0.02)
    differences = lf.ops.GridDifferences(shape, diagonals=True)
    slopes = np.random.default_rng(4).standard_normal(differences.shape[0])
    ties = {"tie": lf.Equality(constraint_rows("a tie", image.size), multipliers=False)}
    problem = restore_image(image, known)
    problem = problem.extended({"smooth": lf.Term(differences, slopes)}, ties if tied else {})
    for weight in (1e8, 1e10, 1e12):
        x = local.solve(problem, {"smooth": weight}).x
        # Differences and ties ignore a constant, so the misfits sum to zero at any weight.
        assert abs(np.mean((x - image)[known])) < 1e-8 * np.abs(x).max()


def test_row_and_column_sums_have_one_redundant_row(local):
    image, known = picture((35, 40)), scattered((35, 40), 0.3)
    sums = [
        sp.kron(sp.eye_array(35), np.ones((1, 40))),
        sp.kron(np.ones((1, 35)), sp.eye_array(40)),
    ]
    matrix = sp.vstack(sums, format="csr")
    sides = matrix @ picture(image.shape, seed=5).ravel()
    problem = restore_image(image, known).extended(constraints={"c": lf.Equality(matrix, sides)})
    solution = local.solve(problem)
    x, z = constrained(image, known, 1, matrix[1:], sides[1:])
    assert solution.method == "multigrid"
    assert_vouched_for(solution, x)
    assert error(matrix.T @ solution.multipliers["c"], matrix[1:].T @ z) < 1e-7
