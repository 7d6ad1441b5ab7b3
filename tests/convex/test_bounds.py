import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear, nnls
from scipy.sparse.linalg import aslinearoperator

import lsqfront as lf
from benchmarks.bounds import Plain, boxed_fit, dark_image, limited_hovercraft
from benchmarks.harness import relative_error

METHODS = [None, "interior-point"]


@pytest.mark.parametrize("method", METHODS)
def test_projection_on_the_simplex_and_its_multiplier(solver, method):
    problem = lf.Problem(
        {"fit": lf.Term(np.eye(4), [0.9, 0.6, -1, 0.1], weight=3)},
        {"sum": lf.Equality(np.ones((1, 4)), [1])},
        bounds=(0, None),
    )
    solution = solver.solve(problem, method=method)
    assert_allclose(solution.x, [0.65, 0.35, 0, 0], rtol=1e-14)
    assert_allclose(solution.multipliers["sum"], [3 * 0.25], rtol=1e-12)


def test_a_tie_goes_to_the_least_norm(local):
    term = lf.Term([[1, 1, 1, 0]], [9])
    problem = lf.Problem({"sum": term}, bounds=([0, 0, 5, 2], [1, 9, 9, 7]))
    assert_allclose(local.solve(problem, x0=[0, 0, 9, 7]).x, [1, 3, 5, 2], rtol=1e-14)


def test_fixed_variables_stay_fixed(local):
    lower = upper = np.array([1.0, 2.0])
    problem = lf.Problem({"fit": lf.Term(np.eye(2), [5, 5])}, bounds=(lower, upper))
    assert local.solve(problem).x.tolist() == [1, 2]


def test_bounds_that_conflict_with_constraints_name_the_rows(solver):
    rows = lf.Equality([[1, 1, 0, 0], [0, 0, 1, 1]], [1, 2.001])
    problem = lf.Problem({"size": lf.Term(np.eye(4))}, {"totals": rows}, bounds=(0, 1))
    with pytest.raises(lf.SolveError) as raised:
        solver.solve(problem)
    assert raised.value.solution.status is lf.Status.INFEASIBLE
    assert raised.value.solution.conflicts["totals"].tolist() == [1]


@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array, aslinearoperator])
def test_non_negative_fit_agrees_with_lawson_and_hanson(local, wrap):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(500, 400)), rng.normal(size=500)
    x = local.solve(lf.Problem({"fit": lf.Term(wrap(A), b)}, bounds=(0, None))).x
    assert relative_error(x, nnls(A, b)[0]) < 1e-8


def test_a_sparse_signal_is_recovered_at_a_degenerate_corner(local):
    rng = np.random.default_rng(1)
    A, planted = rng.random((120, 300)), rng.random(300) * (rng.random(300) < 0.05)
    x = local.solve(lf.Problem({"fit": lf.Term(A, A @ planted)}, bounds=(0, None))).x
    assert relative_error(x, planted) < 1e-8


def test_a_large_sparse_fit(local):
    problem = boxed_fit(20_000)
    x = local.solve(problem).x
    assert relative_error(x, Plain.of(problem, {}).reference(x)) < 1e-8


def test_a_sweep_of_non_negative_inpainting_with_its_limits(solver):
    problem = dark_image(48)
    fit = problem.terms["fit"]
    points = list(solver.sweep(problem, "smooth", [0, 1e-3, 0.1, 10, np.inf]))
    assert [point.status for point in points] == [lf.Status.SOLVED] * 5
    for point in points:
        weight, x = point.weights["smooth"], point.x.ravel()
        if weight == np.inf:
            expected = np.full(x.size, np.average(fit.b, weights=fit.row_weights))
        else:
            expected = Plain.of(problem, {"smooth": max(weight, 1e-12)}).reference(x)
        assert x.min() >= 0
        assert relative_error(x, expected) < 1e-8


def test_non_negative_deblurring_without_a_matrix(local):
    rng = np.random.default_rng(0)
    psf, scene = rng.random((11, 11)) / 60, rng.random((36, 36)) * (rng.random((36, 36)) < 0.1)
    blurred = lf.ops.Convolution(scene.shape, psf).apply(scene.ravel()).reshape(scene.shape)
    problem = lf.models.restore_image(blurred, psf=psf).extended(bounds=(0, None))
    x = local.solve(problem, {"smooth": 1e-4}).x
    assert (x == 0).sum() > 100
    assert relative_error(x, Plain.of(problem, {"smooth": 1e-4}).reference(x)) < 1e-8


@pytest.mark.parametrize("weight", [1e12, 1e16, np.inf])
def test_a_stiff_curve_within_bounds_is_the_best_such_line(local, weight):
    t = np.linspace(0, 1, 250) if weight > 1e12 else np.linspace(0, 1, 20)
    y = 4 * t**2 - 1
    ends = np.column_stack([1 - t, t])
    line = ends @ lsq_linear(ends, y, (0, 5), method="bvls").x
    x = local.solve(lf.models.smooth(y).extended(bounds=(0, 5)), {"smooth": weight}).x
    assert relative_error(x, line) < 1e-8


@pytest.mark.parametrize("method", METHODS)
def test_limited_thrust(local, method):
    problem = limited_hovercraft(1000)
    solution = local.solve(problem, method=method)
    assert np.abs(solution["thrust"]).max() == 2.2
    assert relative_error(solution.x, Plain.of(problem, {}).reference(solution.x)) < 1e-8


@pytest.mark.parametrize(("distance", "ending"), [(4949, [0.8, 0.4]), (4950, [1, 1]), (4951, None)])
def test_the_edge_of_what_thrust_can_reach(local, distance, ending):
    problem = lf.models.hovercraft([100], [[distance]])  # Full thrust covers 99 + 98 + … + 1.
    limit = np.full(problem.size, np.inf)
    limit[problem.blocks["thrust"].span] = 1
    try:
        solution = local.solve(problem.extended(bounds=(-limit, limit)))
    except lf.SolveError as error:
        solution = error.solution
    assert solution.status is (lf.Status.SOLVED if ending else lf.Status.INFEASIBLE)
    if ending:
        assert_allclose(solution["thrust"][:, 0], [1] * 97 + [*ending, 0], atol=1e-7)
