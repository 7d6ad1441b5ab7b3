"""Image problems as users pose them, against independent solves."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage
import scipy.sparse as sp
from scipy.sparse.linalg import splu

import lsqfront as lf
from lsqfront.models import restore_image

INF = math.inf


def neighbour_differences(shape, diagonals=False):
    """Built pair by pair, so that it shares nothing with the operator."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    padded = np.pad(numbers, 1, constant_values=-1)
    pairs = []
    for step in itertools.product((-1, 0, 1), repeat=len(shape)):
        if diagonals or np.abs(step).sum() == 1:
            moved = padded[tuple(slice(1 + s, 1 + s + n) for s, n in zip(step, shape, strict=True))]
            pairs.append((numbers[moved > numbers], moved[moved > numbers]))
    earlier, later = map(np.concatenate, zip(*pairs, strict=True))
    cells = sp.eye_array(numbers.size, format="csr")
    return cells[later] - cells[earlier]


def factored(image, weights, smooth, size=0.0, diagonals=False):
    """Sparse LU, refined with residuals that are sums of differences."""
    differences = neighbour_differences(image.shape, diagonals)
    weights, target = np.ravel(weights).astype(float), image.ravel()
    factor = splu(
        sp.csc_array(sp.diags_array(weights + size) + smooth * differences.T @ differences)
    )
    x = np.zeros(image.size)
    for _ in range(4):
        bends = differences.T @ (differences @ x)
        x += factor.solve(weights * (target - x) - size * x - smooth * bends)
    return x.reshape(image.shape)


def picture(shape, seed=0):
    noise = np.random.default_rng(seed).standard_normal(shape)
    return 100 + 20 * noise + 300 * scipy.ndimage.gaussian_filter(noise, 4)


def scattered(shape, share, seed=1):
    return np.random.default_rng(seed).random(shape) < share


def error(x, expected):
    return np.linalg.norm(x - expected) / np.linalg.norm(expected)


def assert_vouched_for(solution, expected, tol=1e-8):
    """The true error is within the estimate, give or take the reference's own rounding."""
    assert error(solution.x, expected) <= solution.error + 1e-13
    assert solution.error <= tol


@pytest.mark.parametrize("diagonals", [False, True])
@pytest.mark.parametrize("shape", [(1,), (6,), (1, 5), (4, 5), (3, 4, 2), (2, 3, 2, 2)])
def test_differences_pair_each_neighbour_once(shape, diagonals):
    operator = lf.ops.GridDifferences(shape, diagonals)
    matrix, expected = operator.to_sparse(), neighbour_differences(shape, diagonals)
    assert operator.shape == matrix.shape == expected.shape
    assert (matrix.T @ matrix != expected.T @ expected).nnz == 0
    x, y = picture(operator.shape[1]), np.arange(operator.shape[0]) ** 2.0
    np.testing.assert_allclose(operator.apply(x), matrix @ x)
    np.testing.assert_allclose(operator.adjoint(y), matrix.T @ y)


@pytest.mark.parametrize("method", [None, "dct", "multigrid"])
def test_integer_and_fortran_order_images(solver, method):
    checker = restore_image(np.array([[250, 10], [10, 250]], np.uint8))
    x = solver.solve(checker, method=method, tol=1e-11).x
    np.testing.assert_allclose(x, [[154, 106], [106, 154]], rtol=1e-10)
    ramp = restore_image(np.asfortranarray([[0.0, 0, 12], [0, 12, 24]]))
    x = solver.solve(ramp, method=method, tol=1e-11).x
    np.testing.assert_allclose(6 * x, [[20, 35, 65], [25, 55, 88]], rtol=1e-10)


@pytest.mark.parametrize(
    ("shape", "diagonals"),
    [
        *[(shape, False) for shape in [(3001,), (20_000,), (1, 700), (700, 1), (2, 900), (900, 3)]],
        *itertools.product([(65, 47), (64, 64), (300, 2), (13, 14, 15), (40, 3, 7)], [False, True]),
    ],
)
def test_inpainting_on_any_shape(local, shape, diagonals):
    image, known = picture(shape), scattered(shape, 0.3)
    problem = restore_image(image, known, diagonals=diagonals, colour=False)
    for weight in (1e-5, 1.0, 1e5):
        solution = local.solve(problem, {"smooth": weight})
        assert solution.method == "multigrid"
        assert solution.iterations < (70 if diagonals else 35)
        assert_vouched_for(solution, factored(image, known, weight, diagonals=diagonals))


def masks(shape):
    rows, columns = np.indices(shape)
    return {
        "1% known": scattered(shape, 0.01),
        "two pixels": (rows == 5) & (columns % 70 == 20),
        "hole": (abs(rows - 47.5) > 16) | (abs(columns - 63.5) > 32),
        "scratches": ((rows + 2 * columns) % 37 > 4) & (columns % 50 > 2),
        "weights over 16 decades": 10 ** np.random.default_rng(2).uniform(-8, 8, shape),
    }


@pytest.mark.parametrize("name", masks((1, 1)))
def test_a_sweep_over_sixteen_decades(solver, name):
    image = picture((90, 110))
    weights = masks(image.shape)[name]
    differences = neighbour_differences(image.shape)
    problem = restore_image(image, pixel_weights=weights)
    points = list(solver.sweep(problem, "smooth", np.logspace(-8, 8, 33)))
    assert {point.method for point in points} == {"multigrid"}
    for point in points[::4]:
        assert_vouched_for(point, factored(image, weights, point.weights["smooth"]))
        assert point.costs["fit"] == pytest.approx(np.sum(weights * (point.x - image) ** 2))
        assert point.costs["smooth"] == pytest.approx(np.sum((differences @ point.x.ravel()) ** 2))
        assert point.costs["size"] == pytest.approx(np.sum(point.x**2))


def test_a_grid_large_enough_for_threads_has_a_planted_answer(local):
    planted, weights = picture((601, 450)), 0.01 + scattered((601, 450), 0.1)
    differences = neighbour_differences(planted.shape)
    bends = (differences.T @ (differences @ planted.ravel())).reshape(planted.shape)
    problem = restore_image(planted + 3 * bends / weights, pixel_weights=weights)
    solution = local.solve(problem, {"smooth": 3})
    assert_vouched_for(solution, planted)
    assert solution.iterations < 20


def test_the_estimate_holds_where_a_few_smooth_modes_carry_the_error(local):
    image, known = picture((30_000, 2)), scattered((30_000, 2), 0.001)
    solution = local.solve(restore_image(image, known), {"smooth": 1e6}, tol=1e-3)
    assert_vouched_for(solution, factored(image, known, 1e6), tol=1e-3)


def test_a_long_sweep_iterates_at_few_of_its_points(local):
    problem = restore_image(picture((100, 100)), scattered((100, 100), 0.3))
    points = local.sweep(problem, "smooth", np.logspace(-3, 3, 100), tol=1e-6)
    assert sum(point.iterations > 0 for point in points) < 35


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_limits_and_extreme_weights(solver, share):
    image, known = picture((31, 40)), scattered((31, 40), share)
    problem = restore_image(image, known)
    filled = factored(image, known, 1e-30)
    flat = np.full(image.shape, image[known].mean())
    for point in solver.sweep(problem, "smooth", [0, 1e-300, 1e-16, 1e18, 1e300, INF]):
        assert point.method == ("dct" if share == 1 else "multigrid")
        assert_vouched_for(point, filled if point.weights["smooth"] < 1 else flat)
    assert_vouched_for(solver.solve(problem, {"smooth": 0}), np.where(known, image, 0))
    assert_vouched_for(solver.solve(problem, {"fit": INF}), filled)
    assert_vouched_for(
        solver.solve(problem, {"fit": INF, "size": 0.1}), factored(image, 1e30 * known, 1, 0.1)
    )
    assert_vouched_for(solver.solve(problem, {"size": 0.1}), factored(image, known, 1, 0.1))
    assert_vouched_for(next(iter(solver.sweep(problem, "fit", [0]))), flat)
    assert not solver.solve(problem, {"fit": 0}).x.any()
    assert not solver.solve(problem, {"size": INF}).x.any()


@pytest.mark.parametrize("share", [0.3, 1.0])
@pytest.mark.parametrize("unit", [1e-140, 1e140])
def test_units_change_nothing(local, unit, share):
    image, known = picture((31, 40)), scattered((31, 40), share)
    solution = local.solve(
        restore_image(unit * image, known), {"fit": 1 / unit, "smooth": 2 / unit}
    )
    assert error(solution.x / unit, factored(image, known, 2)) < 1e-8


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_a_mean_that_cancels_is_still_right(local, share):
    image, known = picture((31, 40)), scattered((31, 40), share)
    image -= image[known].mean()
    solution = local.solve(restore_image(image, known), {"smooth": INF})
    assert_vouched_for(solution, np.full(image.shape, math.fsum(image[known]) / known.sum()))


@pytest.mark.parametrize("start", [0.0, 100.0, -1e30, 1e200])
@pytest.mark.parametrize("weight", [1e-9, 1.0, 1e9])
def test_a_start_never_changes_the_answer(local, start, weight):
    image, known = picture((31, 40)), scattered((31, 40), 0.3)
    x0 = np.full(image.shape, start)
    solution = local.solve(restore_image(image, known), {"smooth": weight}, x0=x0)
    assert solution.method == "multigrid"
    assert_vouched_for(solution, factored(image, known, weight))


@pytest.mark.parametrize("weight", [1e-3, 1e3, INF])
def test_an_image_from_its_gradients_and_a_few_pixels(local, weight):
    image, known = picture((31, 40)), scattered((31, 40), 0.02)
    differences = lf.ops.GridDifferences(image.shape, diagonals=True)
    slopes = {"smooth": lf.Term(differences, differences @ image.ravel())}
    problem = restore_image(image, known).extended(slopes)
    solution = local.solve(problem, {"smooth": weight})
    assert solution.method == "multigrid"
    assert_vouched_for(solution, image)
    assert_vouched_for(local.solve(problem, {"fit": 0, "smooth": weight}), image - image.mean())


def test_no_known_pixel_gives_the_least_norm_answer(local):
    assert not local.solve(restore_image(np.full((30, 30), np.nan))).x.any()


def test_gaps_may_be_nan_masked_or_marked(local):
    image, known = picture((20, 30)), scattered((20, 30), 0.5)
    for problem in (
        restore_image(np.where(known, image, np.nan)),
        restore_image(np.ma.array(image, mask=~known)),
        restore_image(np.where(known, image, INF), known.astype(np.uint8) * 255),
    ):
        assert_vouched_for(local.solve(problem), factored(image, known, 1))


@pytest.mark.parametrize("gaps", [(24, 30), (24, 30, 3)])
def test_colour_channels_are_restored_apart(solver, gaps):
    image, known = picture((24, 30, 3)), scattered(gaps, 0.4)
    solution = solver.solve(restore_image(image, known), {"smooth": 2})
    known = np.broadcast_to(known.reshape(24, 30, -1), image.shape)
    expected = np.dstack([factored(image[..., c], known[..., c], 2) for c in range(3)])
    assert_vouched_for(solution, expected)


def test_two_threads_solve_one_problem_at_once(local):
    image, known = picture((80, 90)), scattered((80, 90), 0.2)
    problem, weights = restore_image(image, known), np.logspace(-2, 2, 6)
    with ThreadPoolExecutor(2) as pool:
        solutions = list(pool.map(lambda w: local.solve(problem, {"smooth": w}), weights))
    for solution, weight in zip(solutions, weights, strict=True):
        assert_vouched_for(solution, factored(image, known, weight))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": np.zeros((0, 4))}, "at least one pixel"),
        ({"image": [[1, INF]]}, r"inf at index \(0, 1\)"),
        ({"known": np.ones((3, 2), bool)}, "known has shape"),
        ({"known": [[0, 0.5, 1]] * 2}, "pixel_weights instead"),
        ({"pixel_weights": -np.ones((2, 3))}, "cannot be negative"),
        ({"pixel_weights": np.full((2, 3), np.nan)}, "pixel_weights holds NaN"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(lf.ProblemError, match=message):
        restore_image(**{"image": np.ones((2, 3)), **arguments})
