"""Each way of finding the face, on the kind of problem that it serves."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear, nnls

import lsqfront as lf
from benchmarks.bounds import Plain, dark_image, spectrum
from benchmarks.dynamics import route
from benchmarks.harness import relative_error
from benchmarks.signals import series


def non_negative(A, b, **terms):
    return lf.Problem({"fit": lf.Term(A, b), **terms}, bounds=(0, None))


def test_nearly_parallel_columns(local):
    A, b = spectrum(300, 200)
    solution = local.solve(non_negative(A, b), method="active-set")
    assert relative_error(solution.x, nnls(A, b, maxiter=10_000)[0]) < 1e-9


def test_a_wide_exact_fit_has_the_least_norm(local):
    # Any x = max(Aᵀy, 0) meets the optimality conditions of the least norm with Ax = b.
    rng = np.random.default_rng(0)
    A = rng.normal(size=(60, 260))
    planted = np.maximum(A.T @ rng.normal(size=60), 0)
    x = local.solve(non_negative(A, A @ planted), method="active-set").x
    assert relative_error(x, planted) < 1e-11


def test_spikes_are_recovered_where_no_force_holds_them(local):
    A, _ = spectrum(120, 200)
    planted = np.zeros(200)
    planted[[20, 70, 110, 180]] = [1, 2, 0.5, 3]
    solution = local.solve(non_negative(A, A @ planted), method="active-set")
    assert relative_error(solution.x, planted) <= solution.error


def test_twin_columns_share_a_spike(local):
    A = np.random.default_rng(0).random((40, 30))
    x = local.solve(non_negative(np.c_[A, A[:, 3]], 2 * A[:, 3] + A[:, 8])).x
    assert_allclose(x, np.isin(np.arange(31), [3, 8, 30]), atol=1e-10)


@pytest.mark.parametrize("weakest", [1e-1, 1e-2, 1e-7])
def test_descent_sees_an_error_that_leaves_no_residual(local, weakest):
    # Each pair of columns has a weak direction; the start errs along one of them alone.
    scales = np.r_[weakest, np.ones(1199)]
    A = sp.diags_array(np.column_stack([np.ones(1200), scales]).ravel()) @ sp.kron(
        sp.eye_array(1200), [[1, 1], [1, -1]], format="csr"
    )
    planted = np.tile([2.0, 1.0], 1200)
    b = A @ planted
    b[-2:], planted[-2:] = [-1, 0], 0
    start = planted + np.r_[1e-4, -1e-4, np.zeros(2398)]
    solution = local.solve(non_negative(A, b), x0=start)
    assert relative_error(solution.x, planted) < 1e-8


def test_bounds_that_never_hold_change_nothing(local):
    free = lf.Problem(dark_image(40).terms)
    weights = [0.1, 1, 10]
    plain = {p.weights["smooth"]: p.x for p in local.sweep(free, "smooth", weights)}
    for point in local.sweep(free.extended(bounds=(-9, 9)), "smooth", weights):
        assert relative_error(point.x, plain[point.weights["smooth"]]) < 2e-8


def test_a_long_curve_between_two_bounds(local):
    problem = lf.models.smooth(series(5000)).extended(bounds=(-0.8, 0.8))
    x = local.solve(problem, {"smooth": 100}).x
    assert relative_error(x, Plain.of(problem, {"smooth": 100}).reference(x)) < 1e-8


def test_a_long_line_and_a_tangent_parabola(local):
    t = np.linspace(-1, 1, 20_001)
    ends = np.column_stack([1 - t, 1 + t]) / 2
    line = ends @ lsq_linear(ends, t**3, (0, 1), method="bvls").x
    problem = lf.models.smooth(t**3).extended(bounds=(0, 1))
    assert relative_error(local.solve(problem, {"smooth": np.inf}).x, line) < 1e-10
    # By symmetry the parabola is a t², touching zero in the middle.
    y = t**2 - 0.1
    problem = lf.models.smooth(y, order=3).extended(bounds=(0, None))
    parabola = t**2 * (t**2 @ y) / np.sum(t**4)
    assert relative_error(local.solve(problem, {"smooth": np.inf}).x, parabola) < 1e-10


def test_a_craft_too_weak_for_its_waypoints_flies_at_full_thrust(local):
    problem = lf.models.hovercraft(*route(1500, 12), exact=False)
    problem = problem.extended(bounds=lf.models.block_bounds(problem, thrust=(-3e-3, 3e-3)))
    solution = local.solve(problem)
    assert np.mean(np.abs(solution["thrust"]) == 3e-3) > 0.3
    assert relative_error(solution.x, Plain.of(problem, {}).reference(solution.x)) < 1e-8


def test_the_units_of_a_limited_input_do_not_matter(local):
    def steered(gain):
        reference = np.sin(np.arange(121) / 9)[:, None]
        problem = lf.models.trajectory([[0.5]], [[gain]], 120, state_cost=1, reference=reference)
        limits = lf.models.block_bounds(problem, input=(-0.3 / gain, 0.3 / gain))
        return gain * local.solve(problem.extended(bounds=limits), {"input": 0})["input"][:, 0]

    response = np.tril(0.5 ** np.subtract.outer(np.arange(120), np.arange(120)))
    expected = lsq_linear(response, np.sin(np.arange(1, 121) / 9), (-0.3, 0.3), method="bvls").x
    for gain in 1, 1e12:
        assert relative_error(steered(gain), expected) < 1e-9
