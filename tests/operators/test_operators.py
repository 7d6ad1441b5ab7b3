"""Every operator agrees with its adjoint and its matrix, alone and composed."""

import numpy as np
import pylops
import pytest
import scipy.sparse as sp
from scipy.ndimage import convolve
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import lsqfront as lf
from lsqfront import ops

normal = np.random.default_rng(0).standard_normal
BOUNDARIES = ["reflect", "mirror", "nearest", "wrap", "constant"]
BLUR = ops.Convolution((4, 5), normal((3, 2)))
OPERATORS = [
    ops.Identity(4),
    ops.Diagonal(normal(5) + 1j * normal(5)),
    ops.Matrix(normal((3, 5)) + 1j * normal((3, 5))),
    ops.Matrix(sp.random_array((7, 4), density=0.5, rng=0)),
    ops.External(aslinearoperator(normal((4, 6)))),
    ops.GridDifferences((3, 1, 4)),
    ops.GridDifferences((3, 2, 4), diagonals=True),
    ops.Channels(ops.GridDifferences((3, 4)), 2),
    ops.Lags(normal(9), 4),
    ops.Lags(normal(230), 210),
    ops.Differences(9, 3),
    ops.Differences(7, 2, np.cumsum(np.exp(normal(7)))),
    ops.Dynamics(normal((3, 3)), normal((3, 2)), 5),
    ops.Dynamics(normal((4, 2, 2)), normal((4, 2, 1)), 4),
    ops.Outputs(normal((2, 3)), 5, (3,), 2, times=[4, 1, 1]),
    ops.Outputs(normal((5, 1, 2)), 5, (1, 2), 2, source="input"),
    *(ops.Convolution((3, 1, 6), normal((8, 3, 4)), boundary) for boundary in BOUNDARIES),
    ops.Convolution((5,), np.zeros(3)),
    ops.Rays((4, 6), 4 * normal((30, 2)), 4 * normal((30, 2))),
    ops.Rays((3, 4, 2), 3 * normal((30, 3)), 3 * normal((30, 3))),
    ops.Rays((3, 4), np.zeros((0, 2)), np.zeros((0, 2))),
    -2.5 * BLUR,
    ops.GridDifferences((4, 5)) @ BLUR,
    ops.Stack([BLUR, 2 * ops.Identity(20), normal((2, 20))]),
]


def test_no_operator_is_left_out():
    exported = {getattr(ops, name) for name in ops.__all__} - {ops.Operator}
    assert {kind for kind in exported if isinstance(kind, type)} == set(map(type, OPERATORS))


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: type(operator).__name__)
def test_apply_adjoint_and_matrix_agree(operator):
    random = np.random.default_rng(1)
    y, x = (random.standard_normal(size) for size in operator.shape)
    if operator.is_complex:
        x, y = x + 1j * x[::-1], y - 1j * y[::-1]
    x.flags.writeable = y.flags.writeable = False
    matrix = operator.to_sparse().toarray()
    assert np.vdot(y, operator.apply(x)) == pytest.approx(np.vdot(operator.adjoint(y), x))
    np.testing.assert_allclose(operator.apply(x), matrix @ x, atol=1e-12)
    np.testing.assert_allclose(operator.adjoint(y), matrix.conj().T @ y, atol=1e-12)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    ("grid", "taps"), [((7,), (4,)), ((5, 6), (3, 4)), ((3, 1), (8, 5)), ((4, 3, 5), (2, 3, 1))]
)
def test_convolution_is_that_of_ndimage(grid, taps, boundary):
    random = np.random.default_rng(2)
    x, kernel = random.random(grid) + 1j * random.random(grid), random.random(taps)
    blurred = ops.Convolution(grid, kernel, boundary) @ x.ravel()
    np.testing.assert_allclose(blurred, convolve(x, kernel, mode=boundary).ravel())


@pytest.mark.parametrize(
    ("start", "end", "lengths"),
    [
        ((0, -9), (0, 9), [[1, 1], [0, 0]]),
        ((1, 1.25), (1, 0.25), [[0, 0], [0.25, 0.75]]),
        ((-3, -3), (5, 5), [[2**0.5, 0], [0, 2**0.5]]),
        ((0.5, -9), (0.5, 9), [[0.5, 0.5], [0.5, 0.5]]),
        ((9, -0.5), (-9, -0.5), [[0.5, 0], [0.5, 0]]),
        ((-0.5, -0.5), (0.5, 1.5), [[1.25**0.5, 1.25**0.5], [0, 0]]),
        ((2, -9), (2, 9), [[0, 0], [0, 0]]),
        ((0, 0), (0, 0), [[0, 0], [0, 0]]),
    ],
)
def test_a_ray_has_its_exact_length_in_each_cell(start, end, lengths):
    matrix = ops.Rays((2, 2), [start], [end]).to_sparse()
    np.testing.assert_allclose(matrix.toarray().reshape(2, 2), lengths, atol=1e-14)


def test_rays_through_a_volume_match_quadrature():
    random = np.random.default_rng(3)
    volume, (starts, ends) = random.random((4, 6, 5)), random.uniform(-3, 8, (2, 20, 3))
    points = np.linspace(starts, ends, 40_001)[1::2]
    cells = np.rint(points).astype(int).clip(-1, volume.shape) + 1
    means = np.pad(volume, 1)[tuple(np.moveaxis(cells, -1, 0))].mean(axis=0)
    integrals = ops.Rays(volume.shape, starts, ends) @ volume.ravel()
    np.testing.assert_allclose(integrals, means * np.linalg.norm(ends - starts, axis=1), atol=2e-3)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: ops.Convolution((4, 4), [1, 2]), "axis for each"),
        (lambda: ops.Convolution((4,), [1, np.nan]), "NaN"),
        (lambda: ops.Convolution((4,), [1], "zero"), "constant"),
        (lambda: ops.Rays((4, 4), [[0, 0, 0]], [[1, 1, 1]]), r"\(rays, 2\)"),
        (lambda: ops.Rays((4, 4), [[0, 0]], [[1e300, 1]]), "shorten"),
        (lambda: BLUR @ ops.Identity(3), "Cannot multiply"),
        (lambda: ops.Stack([BLUR, ops.Identity(3)]), "same columns"),
    ],
)
def test_bad_operators_are_named(build, complaint):
    with pytest.raises(lf.ProblemError, match=complaint):
        build()


@pytest.mark.parametrize("method", [None, "cg"])
def test_a_composition_solves_like_its_matrix(solver, method):
    """Super-resolution: every other pixel of a blurred image."""
    random = np.random.default_rng(4)
    blur, steps = ops.Convolution((20, 22), random.random((3, 4))), ops.GridDifferences((20, 22))
    halved, data = sp.eye_array(440, format="csr")[::2], random.random(220)
    fit, penalty = ops.Matrix(halved) @ blur, ops.Stack([0.5 * steps, 0.1 * ops.Identity(440)])
    problem = lf.Problem({"fit": lf.Term(fit, data), "penalty": lf.Term(penalty)})
    solution = solver.solve(problem, method=method)
    dense = sp.vstack([halved @ blur.to_sparse(), 0.5 * steps.to_sparse(), 0.1 * sp.eye(440)])
    expected = np.linalg.lstsq(dense.toarray(), np.pad(data, (0, penalty.shape[0])))[0]
    np.testing.assert_allclose(solution.x, expected, atol=1e-8)


def test_scipy_and_pylops_operators_work_in_this_process(local):
    size = 3000  # Too many columns to read a matrix off.
    signal = np.random.default_rng(5).random(size)
    doubled = LinearOperator((size, size), lambda x: 2 * x, lambda y: 2 * y)
    slope = pylops.FirstDerivative(size, kind="forward")
    problem = lf.Problem({"fit": lf.Term(doubled, signal), "smooth": lf.Term(slope)})
    steps = sp.diags([-1.0, 1.0], [0, 1], (size - 1, size))
    for point in local.sweep(problem, "smooth", [0, 0.1, 30]):
        matrix = 4 * sp.eye(size) + point.weights["smooth"] * steps.T @ steps
        np.testing.assert_allclose(
            point.x, sp.linalg.spsolve(matrix.tocsc(), 2 * signal), atol=1e-7
        )


@pytest.mark.parametrize("code", [aslinearoperator(np.eye(3)), pylops.Identity(3)])
def test_a_server_asks_for_a_matrix_in_place_of_code(remote, code):
    with pytest.raises(lf.ProblemError, match=r"(?s)'fit'.*(sparse|lf\.ops)"):
        remote.solve(lf.Problem({"fit": lf.Term(2 * ops.as_operator(code), np.ones(3))}))
