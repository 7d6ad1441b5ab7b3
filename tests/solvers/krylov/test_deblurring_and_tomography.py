import math

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.ndimage import convolve, gaussian_filter
from scipy.sparse.linalg import spsolve
from skimage.transform import iradon, radon

import lsqfront as lf

ROWS, COLUMNS = np.mgrid[-2:3, -3:3]
SLANTED = np.exp(-((ROWS + COLUMNS) ** 2) / 8 - (ROWS - COLUMNS) ** 2) / 5


def scene(shape):
    return gaussian_filter(np.random.default_rng(0).random(shape), 1.5)


def error(x, expected):
    return np.linalg.norm(np.ravel(x) - np.ravel(expected)) / np.linalg.norm(expected)


def normal_equations(problem, weights):
    matrix, right = 0, 0
    for name, term in problem.terms.items():
        rows = term.A.to_sparse()
        trust = np.ones(rows.shape[0]) if term.row_weights is None else term.row_weights
        weighted = rows.T @ sp.diags_array(weights[name] * trust.astype(float))
        matrix, right = (
            matrix + weighted @ rows,
            right + (0 if term.b is None else weighted @ term.b),
        )
    return matrix.tocsc(), right


def check(problem, point):
    """Against a direct solve."""
    matrix, right = normal_equations(problem, point.weights)
    is_full = matrix.nnz > problem.size**2 / 10
    expected = np.linalg.solve(matrix.toarray(), right) if is_full else spsolve(matrix, right)
    assert point.status is lf.Status.SOLVED
    assert error(point.x, expected) < 1e-8
    for name, term in problem.terms.items():
        misfit = term.A @ expected - (0 if term.b is None else term.b)
        cost = misfit**2 @ (np.ones(misfit.size) if term.row_weights is None else term.row_weights)
        assert point.costs[name] == pytest.approx(cost, rel=1e-4)


def test_a_deblurring_sweep(solver):
    problem = lf.models.restore_image(convolve(scene((49, 55)), SLANTED), psf=SLANTED)
    points = list(solver.sweep(problem, "smooth", np.logspace(-4, 4, 25), method="cg"))
    for point in points[::6]:
        check(problem, point)
    assert max(point.iterations for point in points) < 60


@pytest.mark.parametrize(("weight", "method"), [(0.1, "cg"), (1e-7, "cholesky")])
def test_a_motion_blur_is_factored_where_iteration_would_crawl(local, weight, method):
    psf = np.eye(9) / 9
    problem = lf.models.restore_image(convolve(scene((150, 141)), psf), psf=psf)
    solution = local.solve(problem, {"smooth": weight})
    check(problem, solution)
    assert solution.method == method


@pytest.mark.parametrize("boundary", ["mirror", "nearest", "wrap", "constant"])
def test_other_boundaries(local, boundary):
    image = scene((48, 53))
    blur = lf.Term(lf.ops.Convolution(image.shape, SLANTED, boundary), image.ravel())
    problem = lf.models.restore_image(image, diagonals=True).extended({"fit": blur})
    check(problem, local.solve(problem, {"smooth": 0.01, "size": 1e-3}, method="cg"))


def test_deblurring_with_missing_pixels_and_a_hole(local):
    image = convolve(scene((60, 64)), SLANTED)
    image[np.random.default_rng(1).random(image.shape) < 0.3] = np.nan
    image[10:40, 20:50] = np.nan
    problem = lf.models.restore_image(image, psf=SLANTED)
    for point in local.sweep(problem, "smooth", [1e-3, 0.1, 10], method="cg"):
        check(problem, point)
        assert point.iterations < 250


@pytest.mark.parametrize(("shape", "taps"), [((500,), (7,)), ((9, 10, 11), (3, 2, 3))])
def test_deblurring_signals_and_volumes(local, shape, taps):
    problem = lf.models.restore_image(scene(shape), psf=np.random.default_rng(2).random(taps))
    check(problem, local.solve(problem, {"smooth": 0.1}, method="cg"))


@pytest.mark.parametrize("weight", [0, 1e-16, 1e16, math.inf])
def test_extreme_weights_on_an_invertible_blur(local, weight):
    image, psf = scene((40, 50)), np.array([[0, 0.1, 0.1], [0, 0.7, 0], [0.1, 0, 0]])
    blurred = convolve(image, psf)
    problem = lf.models.restore_image(blurred, psf=psf)
    expected = image if weight < 1 else np.full(image.shape, blurred.mean())
    assert error(local.solve(problem, {"smooth": weight}, method="cg").x, expected) < 1e-8


def test_a_blur_that_cannot_see_the_mean_gives_the_least_norm(local):
    image, psf = scene((15, 16)), np.array([[0.1, 0.2, -0.3]])
    problem = lf.models.restore_image(image, psf=psf)
    matrix, right = normal_equations(problem, problem.default_weights)
    assert error(local.solve(problem).x, np.linalg.pinv(matrix.toarray(), 1e-12) @ right) < 1e-8


@pytest.mark.parametrize("shape", [(40, 40), (41, 41), (30, 45)])
def test_the_geometry_is_that_of_scikit_image(shape):
    rows, columns = np.indices(shape)
    blob, degrees = np.exp(-((rows - 12) ** 2 + (columns - 27) ** 2) / 18), np.arange(0, 360, 17)
    sinogram = radon(blob, degrees, circle=False).T
    rays = lf.models.tomography(sinogram, degrees, shape).terms["fit"].A
    assert error(rays @ blob.ravel(), sinogram) < 0.02
    middle = sinogram.shape[1] // 2
    cropped = lf.models.tomography(sinogram[:, 5:], degrees, shape, center=middle - 5)
    assert error(cropped.terms["fit"].A @ blob.ravel(), sinogram[:, 5:]) < 0.02


def small_scan(angles=12):
    degrees = np.linspace(0, 180, angles, endpoint=False)
    sinogram = radon(scene((28, 28)), degrees, circle=False).T[:, 4:-4]
    sinogram[3, 5:9] = np.nan
    return lf.models.tomography(sinogram, degrees, (28, 30), center=15.5)


@pytest.mark.parametrize(("angles", "method"), [(12, "lanczos"), (60, "cg")])
@pytest.mark.parametrize(
    ("term", "fixed"), [("smooth", {}), ("size", {"smooth": 0}), ("fit", {"size": 0.3})]
)
def test_a_tomography_sweep(solver, angles, method, term, fixed):
    problem = small_scan(angles)
    points = list(solver.sweep(problem, term, np.logspace(-1, 3, 5), fixed=fixed))
    for point in points:
        check(problem, point)
    assert method in {point.method for point in points}


@pytest.mark.parametrize(("turn", "method"), [(80, "lanczos"), (180, "cg")])
def test_one_weight_on_a_scan_of_a_limited_turn(local, turn, method):
    degrees = np.linspace(0, turn, 40, endpoint=False)
    problem = lf.models.tomography(radon(scene((40, 40)), degrees, False).T, degrees, (40, 40))
    solution = local.solve(problem, {"smooth": 10})
    check(problem, solution)
    assert solution.method == method


@pytest.mark.parametrize("center", [None, 55.5, 50.3])
def test_big_scans_meet_the_normal_equations(local, center):
    """Big enough for the threaded and the symmetric products, and with each ray taken twice."""
    degrees = np.arange(0, 360, 7.5)
    sinogram = radon(scene((80, 80)), degrees, circle=False).T[:, :112]
    problem = lf.models.tomography(sinogram, degrees, (110, 103), center)
    rays, steps = (problem.terms[name].A for name in ("fit", "smooth"))
    for point in local.sweep(problem, "smooth", [100, 1000]):
        x = point.x.ravel()
        balance = point.weights["smooth"] * steps.adjoint(steps @ x)
        assert error(rays.adjoint(sinogram.ravel() - rays @ x), balance) < 1e-5


def test_a_constrained_scan(local):
    problem = small_scan().extended(constraints={"mass": lf.Equality(np.ones((1, 840)), [400])})
    solution = local.solve(problem, method="cg")
    matrix, right = normal_equations(problem, solution.weights)
    kkt = np.block([[matrix.toarray(), np.ones((840, 1))], [np.ones((1, 840)), np.zeros((1, 1))]])
    expected = np.linalg.solve(kkt, np.append(right, 400))
    assert error(solution.x, expected[:-1]) < 1e-8
    assert solution.multipliers["mass"] == pytest.approx(expected[-1:], rel=1e-5)


def test_line_integrals_recover_a_volume(solver):
    random = np.random.default_rng(3)
    volume, (starts, ends) = random.random((6, 7, 8)), random.uniform(-2, 9, (2, 4000, 3))
    values = lf.ops.Rays(volume.shape, starts, ends) @ volume.ravel()
    values[::10] = np.nan
    solution = solver.solve(
        lf.models.line_integrals(values, starts, ends, volume.shape), {"smooth": 0}
    )
    np.testing.assert_allclose(solution.x, volume, atol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((np.ones((8, 3)), [0, 60, 120], (8, 8)), "transpose"),
        ((np.ones((1, 8)), [np.nan], (8, 8)), "degrees"),
        ((np.ones((1, 8)), [0], (8, 8, 8)), "rows, columns"),
        ((np.ones((1, 8)), [0], (8, 8), np.nan), "center"),
        ((np.full((1, 8), np.nan), [0], (8, 8)), "missing"),
        ((np.full((1, 8), np.inf), [0], (8, 8)), "inf"),
    ],
)
def test_bad_scans_are_named(arguments, complaint):
    with pytest.raises(lf.ProblemError, match=complaint):
        lf.models.tomography(*arguments)


def test_a_real_tooth_at_a_chosen_weight_resembles_filtered_back_projection(local, data):
    with h5py.File(next((data / "ct_tooth").glob("*.h5"))) as file:
        scan = {name: values[...] for name, values in file["exchange"].items()}
    white, dark = (scan[name][:, 0].mean(axis=0) for name in ("data_white", "data_dark"))
    sinogram = -np.log((scan["data"][:, 0] - dark) / (white - dark))
    # Binned by 12, with the axis (column 296) in the middle of bin 24 of 48.
    binned, degrees = sinogram[:, 2:578].reshape(-1, 48, 12).mean(axis=2), scan["theta"]
    chosen = local.choose(lf.models.tomography(binned, degrees, (48, 48)), "smooth", lf.Knee())
    filtered = iradon(binned.T, degrees)
    assert np.corrcoef(chosen.x.ravel(), filtered.ravel())[0, 1] > 0.98  # Ours is the sharper.
    ours, theirs = (radon(x, degrees, circle=False).T[:, 10:58] for x in (chosen.x, filtered))
    assert error(ours, binned) < error(theirs, binned)
    assert chosen.x.sum() * 12 == pytest.approx(289.4, rel=0.01)
