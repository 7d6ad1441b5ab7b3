"""Wide and rank-deficient matrices get the least-norm answer quickly, or are declined."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import lsqfront as lf
from tests.solvers.direct.common import assert_close, fit, grid_differences

both_methods = pytest.mark.parametrize("method", ["least-norm", "cgls"])
both_layouts = pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])


def integers(seed, rows, columns):
    return np.random.default_rng(seed).integers(-8, 9, (rows, columns)) * 1.0


def noise(size):
    return np.random.default_rng(size).standard_normal(size)


def scattered(rows, columns):
    random = np.random.default_rng(rows)
    return sp.random_array(
        (rows, columns),
        density=8 / min(rows, columns),
        format="csr",
        rng=random,
        data_sampler=random.standard_normal,
    )


@both_methods
@both_layouts
@pytest.mark.parametrize(
    ("rows", "columns", "rank"), [(30, 90, 30), (90, 30, 29), (90, 50, 12), (50, 90, 12)]
)
def test_any_shape_and_rank_matches_the_pseudoinverse(local, method, layout, rows, columns, rank):
    A = np.pad(integers(0, rows, rank) @ integers(1, rank, columns), 1)
    b, roots = noise(rows + 2), np.linspace(0, 1, rows + 2) + 0.5
    solution = local.solve(lf.Problem({"fit": lf.Term(layout(A), b, 3, roots**2)}), method=method)
    assert_close(solution.x, np.linalg.pinv(roots[:, None] * A, 1e-11) @ (roots * b), 1e-8)
    assert solution.rank == rank


@both_methods
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("exponent", [20, 30, 36, 42])
def test_a_weak_direction_beside_a_null_space_is_not_taken_for_null(
    local, method, transposed, exponent
):
    core = integers(2, 80, 20)
    A = np.hstack([core, core[:, :10], core[:, :1] + 2.0**-exponent * integers(3, 80, 1)])
    A = A.T if transposed else A
    with pytest.raises(lf.SolveError, match="ill-conditioned"):
        local.solve(fit(A, noise(len(A))), method=method)


@both_methods
@pytest.mark.parametrize("feeble", ["row", "column"])
def test_a_feeble_row_or_column_is_not_taken_for_null(local, method, feeble):
    A = scipy.linalg.block_diag([[1.0, 1], [2, 2], [3, 3]], [[1, 1], [1, -1]])
    if feeble == "row":
        A[4] *= 1e-20
    else:
        A[:, 3] *= 1e-20
    with pytest.raises(lf.SolveError):
        local.solve(fit(A, np.ones(5)), method=method)


def test_rows_in_very_different_units_are_balanced(local):
    A, units = integers(4, 40, 300), np.logspace(-12, 12, 40)
    solution = local.solve(fit(units[:, None] * A, units * noise(40)))
    assert solution.method == "least-norm"
    assert_close(solution.x, np.linalg.pinv(A) @ noise(40), 1e-12)


@pytest.mark.parametrize("pieces", [1, 5])
@pytest.mark.parametrize("shape", ["incidence", "flow", "laplacian"])
def test_a_graph_takes_one_factor(local, pieces, shape):
    edges = sp.block_diag([grid_differences(40)] * pieces, format="csr")
    heights = noise(1600 * pieces).reshape(pieces, -1)
    levels = np.repeat(heights.mean(axis=1), 1600)
    centred = heights.ravel() - levels
    A, x = {
        "incidence": (edges, centred),
        "flow": (edges.T, edges @ centred),
        "laplacian": (edges.T @ edges, centred),
    }[shape]
    unreachable = 0 if shape == "incidence" else levels
    solution = local.solve(fit(A, A @ x + unreachable))
    assert solution.method == "least-norm"
    assert solution.rank == 1599 * pieces
    assert_close(solution.x, x)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("repeats", [0, 50])
def test_a_random_pattern_is_iterated(local, transposed, repeats):
    core = scattered(15_000, 3000)
    A = sp.hstack([core, core[:, :repeats], sp.csr_array((15_000, 1))], format="csr")
    A = A.T if transposed else A
    x = A.T @ noise(A.shape[0])
    solution = local.solve(fit(A, A @ x))
    assert (solution.method, solution.rank) == ("cgls", 3000)
    assert np.linalg.norm(solution.x - x) <= solution.error * np.linalg.norm(x)


@pytest.mark.parametrize(
    ("C", "method"), [(integers(5, 60, 250), "least-norm"), (scattered(1200, 4000), "cgls")]
)
def test_the_nearest_point_that_meets_constraints(local, C, method):
    rows, size = C.shape
    trust, near, z = np.linspace(1, 5, size), noise(size), noise(rows)
    x = near - C.T @ z / (2 * trust)
    cost = lf.Term(sp.eye_array(size), near, 2, trust)
    solution = local.solve(lf.Problem({"near": cost}, {"rows": lf.Equality(C, C @ x)}))
    assert solution.method == method
    assert_close(solution.x, x, 1e-7)
    assert_close(solution.multipliers["rows"], z, 1e-6)


@both_methods
def test_constraints_that_conflict_are_left_to_other_methods(local, method):
    C = lf.Equality([[1, 1, 1], [2, 2, 2]], [1, 3])
    with pytest.raises(lf.SolveError, match="dependent"):
        local.solve(fit(np.eye(3), rows=C), method=method)


@pytest.mark.parametrize("shape", [(250, 400), (400, 250)])
def test_many_right_hand_sides_at_low_rank(local, shape):
    A, b = integers(6, shape[0], 40) @ integers(7, 40, shape[1]), integers(8, shape[0], 12)
    solution = local.solve(lf.Problem({"fit": lf.Term(A, b, 5)}))
    assert (solution.method, solution.rank) == ("least-norm", 40)
    assert_close(solution.x, np.linalg.pinv(A, 1e-11) @ b)


@pytest.mark.parametrize("memory_mb", [4000, 100])
def test_a_singular_solid_mesh_is_iterated(memory_mb):
    edges, x = lf.ops.GridDifferences((40, 40, 40)).to_sparse(), noise(64_000)
    solution = lf.local(memory_bytes=memory_mb << 20).solve(fit(edges, edges @ x))
    assert solution.iterations > 0
    assert_close(solution.x, x - x.mean(), 1e-7)


@pytest.mark.parametrize(("transposed", "spread", "repeats"), [(0, 8, 5), (1, 3, 5), (0, 3, 40)])
def test_repeats_among_uneven_columns_are_removed_explicitly(local, transposed, spread, repeats):
    core = scattered(6000, 1500)
    units = 2.0 ** np.random.default_rng(0).integers(-spread, spread, 1500 + repeats)
    A = sp.hstack([core, core[:, :repeats]]) @ sp.diags_array(units)
    A = A.T if transposed else A
    x = A.T @ noise(A.shape[0])
    solution = local.solve(fit(A, A @ x))
    assert (solution.method, solution.rank) == ("cgls", 1500)
    assert solution.iterations < 100
    assert np.linalg.norm(solution.x - x) <= solution.error * np.linalg.norm(x)


@pytest.mark.parametrize(
    ("A", "method"), [(integers(9, 60, 250), "least-norm"), (scattered(1200, 4000), "cgls")]
)
def test_a_wide_fit_with_a_constraint_meets_every_row(local, A, method):
    total = np.ones((1, A.shape[1]))
    x = A.T @ noise(A.shape[0]) + 3 * total[0]
    solution = local.solve(fit(A, A @ x, total=lf.Equality(total, total @ x)))
    assert (solution.method, solution.rank) == (method, A.shape[0] + 1)
    assert_close(solution.x, x, 1e-7)
    assert not solution.multipliers["total"].any()


def test_many_weak_directions_do_not_add_up_to_a_null_vector(local):
    """Each of the 500 pairs has a singular value of about 5e-6."""
    pairs = [sp.coo_array([[1, 1], [0, 7.5e-6], [0, 0]])] * 500
    A = sp.block_diag([*pairs, np.ones((1, 2)), *[np.ones((2, 2))] * 3], format="csr")
    for matrix in (A, A[:, 100:]):
        x = np.ones(matrix.shape[1])
        solution = local.solve(fit(matrix, matrix @ x), method="least-norm", tol=1e-4)
        assert solution.rank in (None, x.size - 4)
        assert_close(solution.x, x, 1e-4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("levels", [(1200, 60), (1200, 60, 7, 3)])
def test_fixed_effects_of_very_different_sizes_take_few_iterations(local, levels, transposed):
    """Every factor after the first adds a null vector, which involves all the columns of two."""
    random, rows = np.random.default_rng(0), 20_000
    picks = [np.append(np.arange(n), n * random.random(rows - n) ** 3) for n in levels]
    picks = [random.permutation(pick).astype(int) for pick in picks]
    A = sp.hstack([sp.eye_array(p.max() + 1, format="csr")[p] for p in picks], format="csr")
    values, vectors = scipy.linalg.eigh((A.T @ A).toarray())
    values, vectors = values[len(levels) - 1 :], vectors[:, len(levels) - 1 :]
    b = noise(A.shape[transposed])
    x = vectors @ ((b if transposed else A.T @ b) @ vectors / values)
    solution = local.solve(fit(A.T if transposed else A, b), method="cgls")
    assert solution.rank == values.size
    assert solution.iterations < 60
    assert_close(solution.x, A @ x if transposed else x, 1e-8)


def test_a_null_space_too_rough_to_remove_leaves_the_columns_unscaled(local):
    random = np.random.default_rng(286)
    size, nullity = random.integers(10, 60), random.integers(1, 7)
    core = random.integers(-4, 5, (3 * size, size))
    A = np.hstack([core, core @ random.integers(-1, 2, (size, nullity))])
    spread = random.integers(1, 7)
    A = A * 2.0 ** random.integers(-spread, spread, size + nullity)
    x = A.T @ random.integers(-3, 4, len(A))
    assert_close(local.solve(fit(A, A @ x), method="cgls").x, x, 1e-8)
