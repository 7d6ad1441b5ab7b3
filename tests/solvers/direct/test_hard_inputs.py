"""Small inputs on which common solvers report success with a wrong answer."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import lsqfront as lf
from tests.solvers.direct.common import A0, B0, assert_close, differences, fit, smoothing

GRADED = np.logspace(0, -4, 30)
STEPS = np.arange(10.0)
KNOWN = {
    "scaled down": (1e-12 * A0, 1e-12 * B0, [1.1, 1.1]),
    "squares underflow": (1e-200 * A0, 1e-200 * B0, [1.1, 1.1]),
    "squares overflow": (1e200 * A0, 1e150 * B0, [1.1e-50, 1.1e-50]),
    "weak direction": (np.diag([1, 1e-7]), [1, 1e-7], [1, 1]),
    "weak direction, large answer": (np.diag([1, 1e-7]), [1, 1], [1, 1e7]),
    "graded": (np.diag(GRADED), GRADED, np.ones(30)),
    "rank one": (np.outer(np.ones(200), [1, 2, 2]), np.tile([8, 10], 100), [1, 2, 2]),
    "unix seconds": (
        np.column_stack([np.ones(10), 1.7e9 + 60 * STEPS]),
        20 + STEPS / 2,
        [20 - 1.7e9 / 120, 1 / 120],
    ),
    "one huge row": ([[1e30, 1e30], [1, -1]], [3e30, -1], [1, 2]),
    "tiny beside large": ([[1, 1], [1, -1], [0, 2]], [1 + 2**-50, 1 - 2**-50, 2**-49], [1, 2**-50]),
    "uint8": (
        np.array([[200, 0], [100, 100], [0, 200]], np.uint8),
        np.array([100, 250, 200], np.uint8),
        [2 / 3, 7 / 6],
    ),
    "float32": (
        np.column_stack([np.ones(8), 2000 + STEPS[:8]]).astype(np.float32),
        (1 + 2 * STEPS[:8]).astype(np.float32),
        [-3999, 2],
    ),
    "masked": (
        np.column_stack([np.ones(5), STEPS[:5]]),
        np.ma.masked_equal([1.0, 3, -999, 7, 9], -999),
        [1, 2],
    ),
    "complex": ([[1, 1j], [1j, 2], [1, 0]], [1, 1j, 2 + 1j], [(19 + 5j) / 14, (1 - 1j) / 14]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_every_component_is_right(solver, name):
    A, b, x = KNOWN[name]
    assert_allclose(solver.solve(fit(A, b)).x, x, rtol=1e-12)


@pytest.mark.parametrize("name", [name for name in KNOWN if name != "masked"])
def test_many_copies_side_by_side_are_right_too(local, name):
    A, b, x = KNOWN[name]
    copies = 1200 // len(x)
    problem = fit(sp.kron(sp.eye_array(copies), np.asarray(A) + 0.0), np.tile(b, copies))
    assert_close(local.solve(problem).x, np.tile(x, copies))


def test_rank_and_cost_of_a_rank_one_matrix(solver):
    solution = solver.solve(fit(*KNOWN["rank one"][:2]))
    assert solution.rank == 1
    assert solution.costs["fit"] == pytest.approx(200)


def test_a_start_does_not_move_a_ridge_answer(solver):
    problem = lf.Problem({"fit": lf.Term(A0, B0), "size": lf.Term(np.eye(2))})
    assert_close(solver.solve(problem, {"size": 4}, x0=[5, -5]).x, [11 / 18, 55 / 54])


@pytest.mark.parametrize("size", [50, 3000])
@pytest.mark.parametrize("weight", [0, 1e-16, 1e14, 1e16, 1e40, np.inf])
def test_smoothing_leaves_a_line_alone(local, size, weight):
    y = 3 + 0.5 * np.arange(size)
    assert_close(local.solve(smoothing(y, differences(size, 2)), {"smooth": weight}).x, y, 1e-12)


@pytest.mark.parametrize("size", [2, 1000])
@pytest.mark.parametrize(("b", "cost"), [([0, 0, 0, 0], 0), ([1, -1, -1, 1], 4)])
def test_an_answer_of_zero(local, size, b, cost):
    problem = fit(sp.kron(sp.eye_array(size // 2), A0), np.tile(b, size // 2))
    solution = local.solve(problem, x0=np.ones(size))
    assert_allclose(solution.x, np.zeros(size), atol=1e-14)
    assert solution.costs["fit"] == pytest.approx(cost * size / 2)
    assert solution.error < 1e-8


@pytest.mark.parametrize("size", [3, 5000])
def test_with_every_term_dropped_the_answer_is_zero(local, size):
    assert not local.solve(fit(sp.eye_array(size), np.ones(size)), {"fit": 0}).x.any()


def test_duplicate_and_unsorted_indices_add_up_and_stay_untouched(solver):
    arrays = np.array([1.0, 1, 2, 4, 1, 1]), np.array([1, 0, 0, 1, 1, 0]), np.array([0, 3, 4, 6])
    A = sp.csr_array(tuple(array.copy() for array in arrays), shape=(3, 2))
    assert_close(solver.solve(fit(A, [5, 8, 3])).x, [1, 2])
    for after, before in zip((A.data, A.indices, A.indptr), arrays, strict=True):
        assert_array_equal(after, before)
        assert after.flags.writeable


def test_indices_whose_products_overflow_int32(local):
    index = np.arange(70_000, dtype=np.int32)
    A = sp.coo_array((np.full(index.size, 2.0), (index, index)))
    assert_close(local.solve(fit(A, np.full(index.size, 6))).x, np.full(index.size, 3))


@pytest.mark.parametrize("method", [None, "cholesky"])
def test_a_weight_of_zero_leaves_no_stale_pattern(local, method):
    problem = smoothing([0, 8, 0], differences(3))
    assert_close(local.solve(problem, {"smooth": 0}, method=method).x, [0, 8, 0], 1e-12)
    assert_close(local.solve(problem, {"smooth": 1}, method=method).x, [2, 4, 2], 1e-12)
    points = {p.weights["smooth"]: p.x for p in local.sweep(problem, "smooth", [0, 1])}
    assert_close([points[0], points[1]], [[0, 8, 0], [2, 4, 2]], 1e-12)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def with_wide_indices(array):
    matrix = sp.csr_array(array)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


FORMATS = ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"]
HOLDERS = {
    "lists": (np.ndarray.tolist, np.ndarray.tolist),
    "pandas": (pd.DataFrame, pd.Series),
    "nullable pandas": (lambda A: pd.DataFrame(A).astype("Int64"), lambda b: pd.array(b, "Int64")),
    "big-endian": (lambda A: A.astype(">f8"), lambda b: b.astype(">i2")),
    "Fortran, strided": (np.asfortranarray, lambda b: np.repeat(b, 2)[::2]),
    "read-only": (read_only, read_only),
    "64-bit indices": (with_wide_indices, tuple),
    **{f"{name} array": (getattr(sp, f"{name}_array"), np.float32) for name in FORMATS},
    **{f"{name} matrix": (getattr(sp, f"{name}_matrix"), np.int8) for name in FORMATS},
}


@pytest.mark.parametrize("name", HOLDERS)
def test_arrays_as_people_hold_them(solver, name):
    as_matrix, as_vector = HOLDERS[name]
    assert_close(solver.solve(fit(as_matrix(A0), as_vector(B0))).x, [1.1, 1.1])


def test_a_column_vector_gives_a_column(solver):
    solution = solver.solve(fit(A0, B0[:, None]))
    assert_close(solution.x, [[1.1], [1.1]])
    assert solution.costs["fit"] == pytest.approx(2.7)


@pytest.mark.parametrize("size", [12, 400])
def test_many_complex_right_hand_sides_with_row_weights(solver, size):
    rng = np.random.default_rng(0)
    A = sp.vstack([differences(size) * (1 + 2j), sp.diags_array(np.exp(1j * rng.random(size)))])
    b = rng.standard_normal((A.shape[0], 3, 2)) @ [1, 1j]
    roots = rng.uniform(0.5, 2, A.shape[0])[:, None]
    expected = np.linalg.lstsq(roots * A.toarray(), roots * b)[0]
    assert_close(solver.solve(lf.Problem({"fit": lf.Term(A, b, 3, roots**2)})).x, expected)
