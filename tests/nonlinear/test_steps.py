"""Linear terms, constraints and bounds, at sizes that reach each step solver."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import lsqfront as lf
from lsqfront_server.engine.nonlinear.steps import block_cholesky, conjugate_gradients, sparse_gram

SIZES = [12, 240]


def planted(size, dense=False, **parts):
    """A problem whose answer is known, since its target is set from the optimality conditions."""
    rng = np.random.default_rng(size)
    A = sp.eye_array(size) + 0.3 * sp.eye_array(size, k=2)
    A = A.toarray() + 0.01 * rng.standard_normal((size, size)) if dense else A.tocsr()
    x, gradient = rng.uniform(-1, 1, size), np.zeros(size)
    fields, z = {}, np.array([0.02, -0.01])
    if "bounds" in parts:
        x = np.clip(x, -0.6, 0.7)
        gradient += 0.05 * (x == -0.6) - 0.05 * (x == 0.7)
        fields["bounds"] = -0.6, 0.7
    if "constraints" in parts:
        C = rng.standard_normal((2, size))
        gradient -= z @ C
        fields["constraints"] = {"known": lf.Equality(C, C @ x)}
    D = np.diff(np.eye(size), axis=0)
    gradient -= 0.01 * D.T @ D @ x
    jacobian = np.cosh(A @ x)[:, None] * sp.csr_array(A).toarray()
    y = np.sinh(A @ x) - np.linalg.solve(jacobian.T, gradient)
    fields["terms"] = {"smooth": lf.Term(sp.csr_array(D), weight=0.01)}
    start, data = {"x": np.zeros(size)}, {"A": A, "y": y}
    return lf.NonlinearProblem("sinh(A @ x) - y", start, data=data, **fields), x, z


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("parts", [(), ("bounds",), ("constraints",), ("bounds", "constraints")])
def test_reaches_a_planted_minimum(local, size, dense, parts):
    problem, x, z = planted(size, dense, **dict.fromkeys(parts))
    solution = local.solve(problem)
    assert_allclose(solution.x, x, atol=1e-7)
    if "constraints" in parts:
        assert_allclose(solution.multipliers["known"], z, atol=1e-6)


@pytest.mark.parametrize("size", SIZES)
def test_differences_follow_the_sparsity_and_stay_within_bounds(solver, size):
    stated, x, _ = planted(size, bounds=True)
    A, y, seen = stated.data["A"].to_sparse(), stated.data["y"], []

    def residual(p):
        seen.append(p)
        return np.sinh(A @ p) - y

    fields = {"terms": stated.terms, "bounds": stated.bounds, "sparsity": A}
    solution = solver.solve(lf.NonlinearProblem(residual, np.zeros(size), **fields))
    assert_allclose(solution.x, x, atol=1e-7)
    assert np.min(seen) >= -0.6 and np.max(seen) <= 0.7
    assert len(seen) < 150


def test_a_sparse_jacobian_may_change_its_pattern(solver):
    def jacobian(p):
        return sp.csr_array(np.eye(300) + np.diag(0.2 * p[1:], 1))

    x = np.linspace(-1, 1, 300)
    y = x + 0.1 * np.append(x[1:], 0) ** 2
    problem = lf.NonlinearProblem(lambda p: p + 0.1 * np.append(p[1:], 0) ** 2 - y, 0 * x, jacobian)
    assert_allclose(solver.solve(problem).x, x, atol=1e-10)


@pytest.mark.parametrize("size", SIZES)
def test_a_sweep_runs_from_the_data_to_their_mean(solver, size):
    y = np.random.default_rng(1).uniform(1, 3, size)
    smooth = {"smooth": lf.Term(lf.ops.Differences(size))}
    problem = lf.NonlinearProblem("exp(x) - y", {"x": 0 * y}, data={"y": y}, terms=smooth)
    weights = [0, 1e-16, 0.1, 10, 1e16, np.inf]
    points = {p.weights["smooth"]: p for p in solver.sweep(problem, "smooth", weights)}
    assert all(points[weight].status is lf.Status.LOCAL_MINIMUM for weight in weights)
    for weight, expected in (0, y), (1e-16, y), (1e16, y.mean()), (np.inf, y.mean()):
        assert_allclose(np.exp(points[weight].x), expected, rtol=1e-7)
    for weight in 0.1, 10:
        x = points[weight].x
        gradient = np.diff(np.diff(x), prepend=0, append=0)
        assert_allclose(np.exp(x) * (np.exp(x) - y), weight * gradient, atol=1e-6)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("weight", [1e-16, 1e-6, 1e16])
def test_extreme_weights_still_fill_gaps(local, size, weight):
    line = np.linspace(0, 1, size)
    problem = lf.NonlinearProblem(
        "exp(x[ends]) - y",
        {"x": np.zeros(size)},
        data={"ends": [0, -1], "y": [1, np.e]},
        terms={"smooth": lf.Term(lf.ops.Differences(size, 2), weight=weight)},
    )
    assert_allclose(local.solve(problem).x, line, atol=1e-6)


def test_conflicting_constraints_are_named(solver):
    both = {"sum": lf.Equality([[1, 1], [2, 2]], [1, 3])}
    with pytest.raises(lf.SolveError) as caught:
        solver.solve(lf.NonlinearProblem("exp(x)", {"x": [0, 0]}, constraints=both))
    assert caught.value.solution.status is lf.Status.INFEASIBLE
    assert list(caught.value.solution.conflicts["sum"]) == [0, 1]


@pytest.mark.parametrize("width", [1, 2, 3, 6])
@pytest.mark.parametrize("by_blocks", [False, True])
def test_each_factor_agrees_with_a_dense_solve(by_blocks, width):
    rng = np.random.default_rng(width)
    own = sp.kron(sp.eye_array(30), np.ones((4, width)))
    shared = sp.kron(sp.random_array((120, 5), density=0.4, rng=rng), np.ones((1, 3)))
    jacobian = sp.hstack([shared, own], format="csr").sorted_indices()
    gram = sparse_gram.SparseGram(jacobian, None, 1 << 30)
    if by_blocks:
        gram = block_cholesky.block_gram(jacobian, 1 << 30)
    for _ in range(2):
        jacobian.data = rng.standard_normal(jacobian.nnz)
        shift, rhs = rng.uniform(0.1, 1, (2, jacobian.shape[1]))
        gram.update(jacobian)
        expected = np.linalg.solve((jacobian.T @ jacobian).toarray() + np.diag(shift), rhs)
        assert_allclose(gram.factor(shift)(rhs), expected, rtol=1e-9, atol=1e-12)


def test_steps_follow_a_narrow_curved_valley():
    """Straight steps along this valley take about 1,000."""
    problem = lf.NonlinearProblem("1e4 * (y - x**2), 1 - x", {"x": -1.2, "y": 1.44})
    with lf.local() as solver:
        solution = solver.solve(problem, max_iterations=120)
    np.testing.assert_allclose(solution.x, [1.0, 1.0], rtol=1e-8)


@pytest.mark.parametrize("offset", [0.0, 1e3])
def test_a_tall_fit_is_right_whether_or_not_its_columns_are_nearly_parallel(offset):
    t = offset + np.linspace(0, 1, 20_000)
    data = {"t": t, "y": np.log(2 + 3 * t + t**2 / 2)}
    problem = lf.NonlinearProblem("log(a + b*t + c*t**2) - y", dict.fromkeys("abc", 1.0), data=data)
    with lf.local() as solver:
        np.testing.assert_allclose(
            solver.solve(problem).x, [2, 3, 0.5], rtol=1e-3 if offset else 1e-9
        )


@pytest.mark.parametrize("converges", [True, False])
def test_a_random_pattern_takes_a_factor_only_where_iteration_fails(monkeypatch, converges):
    if converges:
        monkeypatch.delattr(sparse_gram.SparseGram, "factor")
    else:
        monkeypatch.setattr(conjugate_gradients, "_MOST_ITERATIONS", 2)
    rng = np.random.default_rng(0)
    A = sp.vstack([sp.random_array((5000, 1600), density=0.003, rng=rng), sp.eye_array(1600)])
    x = rng.uniform(-0.3, 0.3, 1600)
    data = {"A": A.tocsr(), "y": np.tanh(A @ x)}
    with lf.local() as solver:
        solution = solver.solve(lf.NonlinearProblem("tanh(A @ x) - y", {"x": 0 * x}, data=data))
    assert_allclose(solution.x, x, atol=1e-8)
