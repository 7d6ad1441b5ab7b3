import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import lsqfront as lf
from tests.direct.common import assert_close, differences, fit, grid_differences


def test_variances_do_not_depend_on_the_data(solver):
    A = np.vstack([2 * np.eye(3), np.eye(3)])
    solution = solver.solve(fit(A, [2, 4, 4, 1, 2, 2]), covariance=[(0, 0), (1, 1), (2, 2), (0, 1)])
    assert_close(solution.x, [1, 2, 2])
    assert_close(solution.covariance, [0.2, 0.2, 0.2, 0])


@pytest.mark.parametrize("size", [8, 1100])
def test_covariance_respects_constraints_and_row_weights(local, size):
    rng = np.random.default_rng(0)
    A = sp.vstack([differences(size), sp.eye_array(size)], format="csr")
    weights, C = rng.uniform(0.5, 2, A.shape[0]), np.ones((2, size))
    problem = lf.Problem({"fit": lf.Term(A, None, 3, weights)}, {"sum": lf.Equality(C)})
    pairs = rng.integers(size, size=(6, 2))
    free = scipy.linalg.null_space(C)
    H = 3 * A.T @ sp.diags_array(weights) @ A
    expected = free @ np.linalg.solve(free.T @ H @ free, free.T)
    assert_close(local.solve(problem, covariance=pairs).covariance, expected[tuple(pairs.T)], 1e-8)


def test_a_constraint_gives_back_a_degree_of_freedom(local):
    problem = fit(np.eye(3), [1, 2, 6], same=lf.Equality(differences(3)))
    errors = local.solve(problem, standard_errors=True).standard_errors
    assert_close(errors, np.full(3, np.std([1, 2, 6], ddof=1) / 3**0.5))


@pytest.mark.parametrize("shape", [(9, 4), (3, 5)])
def test_covariance_of_a_singular_fit_is_the_pseudoinverse(local, shape):
    A = np.random.default_rng(0).integers(-5, 6, shape)
    A[:, 0] = 3 * A[:, 1]
    pairs = np.argwhere(np.ones((shape[1],) * 2))
    found = local.solve(fit(A, np.ones(shape[0])), covariance=pairs).covariance
    assert_close(found, np.linalg.pinv(A.T @ A, 1e-12).ravel())


def test_standard_errors_of_a_large_sparse_fit(local):
    A = sp.vstack([grid_differences(25), sp.eye_array(625)])
    b = np.random.default_rng(0).standard_normal(A.shape[0])
    solution = local.solve(fit(A, b), standard_errors=True)
    noise = np.linalg.lstsq(A.toarray(), b)[1] / (A.shape[0] - 625)
    expected = np.sqrt(noise * np.linalg.inv((A.T @ A).toarray()).diagonal())
    assert_close(solution.standard_errors, expected)


@pytest.mark.parametrize("size", [5, 400])
def test_null_space_is_orthonormal_in_the_users_units(local, backend, size):
    units = 2.0 ** (np.arange(7 * size) % 5)
    A = sp.kron(sp.eye_array(7), differences(size)) @ sp.diags_array(units)
    basis = local.solve(fit(sp.vstack([A, A])), null_space=True).null_space
    expected = np.kron(np.eye(7), np.ones((size, 1))) / units[:, None]
    assert_close(basis.T @ basis, np.eye(7))
    assert_close(basis @ (basis.T @ expected), expected)
