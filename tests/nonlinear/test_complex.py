"""Complex residuals of real parameters, against SciPy on their real and imaginary parts."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from numpy.testing import assert_allclose

import lsqfront as lf

W = np.geomspace(1, 1e5, 30)
TRUE, START = np.array([10, 100, 1e-5]), np.array([5, 50, 5e-6])
NOISE = np.random.default_rng(0).normal(0, 0.5, 60).view(complex)
KINDS = ["formula", "differences", "jacobian", "sparse jacobian", "sparsity"]


def impedance(p):
    return p[0] + p[1] / (1 + 1j * W * p[1] * p[2])


def slopes(p):
    square = (1 + 1j * W * p[1] * p[2]) ** 2
    return np.column_stack([np.ones(W.size), 1 / square, -1j * W * p[1] ** 2 / square])


def posed(kind, z, **more):
    if kind == "formula":
        start = dict(zip(["R0", "R1", "C"], START, strict=True))
        text = "R0 + R1/(1 + 1j*w*R1*C) - z"
        return lf.NonlinearProblem(text, start, data={"w": W, "z": z}, **more)
    more |= {
        "jacobian": {"jacobian": slopes},
        "sparse jacobian": {"jacobian": lambda p: sp.csr_array(slopes(p))},
        "sparsity": {"sparsity": np.ones((W.size, 3))},
    }.get(kind, {})
    return lf.NonlinearProblem(lambda p: impedance(p) - z, START, **more)


@pytest.mark.parametrize("kind", KINDS)
def test_an_impedance_spectrum(solver, kind):
    z = impedance(TRUE) + NOISE
    expected, covariance = scipy.optimize.curve_fit(
        lambda _, *p: impedance(p).view(float), None, z.view(float), TRUE, xtol=1e-14, ftol=1e-14
    )
    found = solver.solve(posed(kind, z), standard_errors=True)
    assert_allclose(found.x, expected, rtol=1e-7)
    assert_allclose(found.costs["fit"], np.sum(abs(impedance(expected) - z) ** 2))
    assert_allclose(found.standard_errors, covariance.diagonal() ** 0.5, rtol=1e-4)


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_robust_loss_acts_on_the_modulus(local, kind, loss):
    z = impedance(TRUE) + NOISE + (30 + 40j) * (np.arange(W.size) % 9 == 4)
    exact = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14, "jac": "3-point"}
    expected = scipy.optimize.least_squares(
        lambda q: abs(impedance(q * TRUE) - z), np.ones(3), loss=loss, f_scale=0.7, **exact
    )
    found = local.solve(posed(kind, z, loss=loss, loss_scale=0.7))
    assert_allclose(found.x, expected.x * TRUE, rtol=1e-5)
    assert_allclose(found.costs["fit"], 2 * expected.cost)


def test_single_precision_is_allowed_for(solver):
    problem = lf.NonlinearProblem(lambda p: np.complex64(impedance(p)) - z, START)
    z = np.complex64(impedance(TRUE))
    assert_allclose(solver.solve(problem).x, TRUE, rtol=1e-5)


def test_a_real_block_among_complex_ones_counts_once(local):
    # The mean of 1, 3 and 8, with two imaginary parts of 1 that no real a can fit.
    problem = lf.NonlinearProblem("a - z, a - 8", {"a": 0}, data={"z": [1 + 1j, 3 - 1j]})
    found = local.solve(problem, standard_errors=True)
    assert_allclose([found["a"], found.standard_errors[0]], [4, (28 / (5 - 1) / 3) ** 0.5])


@pytest.mark.parametrize("text", ["sqrt(a)", "log(a)", "a ** 0.5", "[0j, 1j * sqrt(a)]"])
def test_real_arithmetic_stays_real(local, text):
    with pytest.raises(lf.ProblemError, match=f"Entry {int('j' in text)} of the residual is NaN"):
        local.solve(lf.NonlinearProblem(text, {"a": -1}))
