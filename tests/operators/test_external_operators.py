"""SciPy and PyLops operators: those linear over the reals only, and those that must be refused."""

import numpy as np
import pylops
import pytest
from pylops.signalprocessing import FFT, FFT2D
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import lsqfront as lf
from lsqfront import ops

normal = np.random.default_rng(0).standard_normal
SIGNAL = np.array([1.0, 2, 4, 3, 1, 0, -1, 0])
REAL, MIXING = normal((8, 8)), normal((8, 8)) + 1j * normal((8, 8))
RFFT = FFT(8, real=True)


def scipy_operator(forward, backward, dtype=float, shape=(8, 8)):
    return LinearOperator(shape, forward, backward, dtype=dtype)


def half_spectrum_adjoint(y):
    return 8 * np.fft.ifft(y, 8).real


def in_single(matrix):
    single = matrix.astype(np.float32)
    return scipy_operator(
        lambda x: (single @ x.astype(np.float32)).astype(float),
        lambda y: (single.T @ y.astype(np.float32)).astype(float),
    )


def test_the_transform_of_a_real_signal_gives_that_signal(local):
    solution = local.solve(lf.Problem({"fit": lf.Term(RFFT, RFFT @ SIGNAL)}))
    assert solution.x.dtype == float
    np.testing.assert_allclose(solution.x, SIGNAL, atol=1e-13)
    assert solution.costs["fit"] < 1e-25


def rfft(x):
    return RFFT @ x


MAPS = {
    "rfft": (RFFT, rfft, True),
    "scipy engine": (FFT(8, real=True, engine="scipy", dtype="float64"), rfft, True),
    "rfft2": (FFT2D((2, 4), real=True), lambda x: FFT2D((2, 4), real=True).matvec(x), True),
    "numpy": (
        scipy_operator(np.fft.rfft, half_spectrum_adjoint, complex, (5, 8)),
        np.fft.rfft,
        True,
    ),
    "undeclared": (
        scipy_operator(np.fft.rfft, half_spectrum_adjoint, float, (5, 8)),
        np.fft.rfft,
        True,
    ),
    "restricted": (
        pylops.Restriction(5, [0, 1, 3], dtype=complex) @ RFFT,
        lambda x: rfft(x)[[0, 1, 3]],
        True,
    ),
    "after a matrix": (ops.as_operator(RFFT) @ REAL, lambda x: rfft(REAL @ x), True),
    "before a matrix": (
        MIXING[:, :5] @ ops.as_operator(RFFT),
        lambda x: MIXING[:, :5] @ rfft(x),
        True,
    ),
    "stacked": (
        ops.Stack([2 * ops.as_operator(RFFT), ops.Differences(8), MIXING]),
        lambda x: np.r_[2 * rfft(x), np.diff(x), MIXING @ x],
        True,
    ),
    "channels": (
        ops.Channels(FFT(4, real=True), 2),
        lambda x: FFT((4, 2), axis=0, real=True).matvec(x),
        True,
    ),
    "inverse": (FFT(14, real=True).H, FFT(14, real=True).rmatvec, False),
    "fft": (FFT(8), lambda x: np.fft.fft(x, norm="ortho"), False),
    "conjugate": (pylops.Conj(8), np.conj, False),
    "real part": (pylops.Real(8), np.real, False),
    "imaginary part": (pylops.Imag(8), np.imag, False),
    "mixed": (ops.as_operator(pylops.Conj(8)) @ MIXING, lambda x: np.conj(MIXING @ x), False),
    "sum": (pylops.Conj(8) + pylops.MatrixMult(MIXING, dtype=complex), None, False),
}


@pytest.mark.parametrize("name", MAPS)
def test_a_map_is_solved_over_the_reals_and_its_costs_are_true(local, name):
    operator, function, is_real = MAPS[name]
    function = function or (lambda x: x.conj() + MIXING @ x)
    random = np.random.default_rng(1).standard_normal
    b = random(operator.shape[0]) + 1j * random(operator.shape[0])
    units = np.eye(8) if is_real else np.r_[np.eye(8), 1j * np.eye(8)]
    images = np.array([np.r_[function(unit), 0.5 * unit] for unit in units]).T
    side = np.r_[b, np.zeros(8)]
    shares = np.linalg.lstsq(np.r_[images.real, images.imag], np.r_[side.real, side.imag])[0]
    problem = lf.Problem({"fit": lf.Term(operator, b), "size": lf.Term(ops.Identity(8))})
    solution = local.solve(problem, {"size": 0.25})
    assert np.isrealobj(solution.x) == is_real
    np.testing.assert_allclose(solution.x, shares @ units, atol=1e-10)
    assert solution.costs["fit"] == pytest.approx(np.sum(abs(function(solution.x) - b) ** 2))


def test_a_real_transform_serves_in_a_constraint_and_with_bounds(local):
    low = pylops.Restriction(5, [0, 1], dtype=complex) @ RFFT
    problem = lf.Problem(
        {"fit": lf.Term(ops.Identity(8), np.zeros(8))}, {"low": lf.Equality(low, low @ SIGNAL)}
    )
    solution = local.solve(problem)
    expected = np.fft.irfft(np.fft.rfft(SIGNAL)[:2], 8)
    np.testing.assert_allclose(solution.x, expected, atol=1e-12)
    np.testing.assert_allclose(low.rmatvec(solution.multipliers["low"]), -expected, atol=1e-12)
    bounded = lf.Problem({"fit": lf.Term(RFFT, RFFT @ SIGNAL)}, bounds=(0, 3))
    np.testing.assert_allclose(local.solve(bounded).x, SIGNAL.clip(0, 3), atol=1e-10)


def test_a_large_real_transform_is_solved_through_its_products(local):
    image, transform = normal((48, 50)), FFT2D((48, 50), real=True)
    terms = {"fit": lf.Term(transform, transform.matvec(image.ravel()))}
    found = local.solve(lf.Problem(terms | {"smooth": lf.Term(ops.GridDifferences((48, 50)))}))
    misfit = transform.matvec(found.x - image.ravel())
    steps = ops.GridDifferences((48, 50))
    gradient = transform.rmatvec(misfit) + steps.adjoint(steps.apply(found.x))
    assert np.abs(gradient).max() < 1e-7
    assert found.costs["fit"] == pytest.approx(np.sum(abs(misfit) ** 2))


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        (scipy_operator(lambda x: REAL @ x, lambda y: REAL @ y), "not the adjoint"),
        (scipy_operator(lambda x: REAL @ x, lambda y: 1.0001 * REAL.T @ y), "not the adjoint"),
        (scipy_operator(lambda x: MIXING @ x, lambda y: MIXING.T @ y, complex), "not the adjoint"),
        (scipy_operator(np.fft.fft, np.fft.ifft, complex), "not the adjoint"),
        (scipy_operator(np.fft.rfft, np.fft.irfft, complex, (5, 8)), "not the adjoint"),
        (scipy_operator(lambda x: 1e-200 * x, lambda y: 2e-200 * y), "not the adjoint"),
        (scipy_operator(lambda x: x, np.zeros_like), "not the adjoint"),
        (scipy_operator(np.abs, np.abs), "not linear"),
        (scipy_operator(lambda x: x + 1e-9, lambda y: y), "not linear"),
    ],
)
def test_a_wrong_operator_is_refused_by_name(operator, cause):
    with pytest.raises(lf.ProblemError, match=f"Term 'fit'.*{cause}"):
        lf.Problem({"fit": lf.Term(operator)})
    with pytest.raises(lf.ProblemError, match=f"Constraint 'held'.*{cause}"):
        lf.Problem({}, {"held": lf.Equality(ops.Stack([RFFT, 2 * ops.as_operator(operator)]))})


@pytest.mark.parametrize(
    "operator",
    [
        in_single(REAL),
        in_single(REAL * np.logspace(-9, 9, 8)),
        aslinearoperator(np.logspace(-150, 150, 8)[:, None] * REAL * np.logspace(100, -100, 8)),
        aslinearoperator(np.zeros((8, 8))),
        FFT2D((64, 64), real=True, engine="scipy", dtype="float32"),
        pylops.Laplacian((200, 200), dtype="float32"),
        pylops.signalprocessing.Convolve2D((90, 90), np.float32(REAL), (3, 3), dtype="float32"),
        pylops.CausalIntegration(100_000, dtype="float32"),
    ],
)
def test_an_honest_operator_is_accepted_at_any_precision_and_scale(operator):
    lf.Problem({"fit": lf.Term(operator)})
