"""The compiled paths of the sparse factor methods, made to serve small problems."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import lsqfront as lf
from lsqfront_server.engine.backend import extended
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors import cholesky
from lsqfront_server.engine.linalg.factors.frontal import FrontalFactor
from lsqfront_server.engine.linalg.factors.superlu import lu, mmd_order
from tests.solvers.direct.common import assert_close, fit, grid_differences
from tests.solvers.direct.test_properties import is_solved, random_case


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(cholesky, "_LARGE", 0)
    monkeypatch.setattr(extended, "_COMPILED_FROM", 0)


def narrow_rows(kind, size=300):
    random = np.random.default_rng(0)
    offsets = {"tridiagonal": [0, 1], "ragged": [0, 1, 4, 7]}.get(kind, [0, 1, 2])
    rows = sp.diags_array([random.standard_normal(size - k) for k in offsets], offsets=offsets)
    rows = rows.toarray()
    if kind == "ragged":
        rows *= random.random(rows.shape) < 0.6
    if kind == "periodic":
        rows[-1, :2] = 1.0
    if kind == "shared parameter":
        rows[:, -1] = 1.0
    return sp.csr_array(rows)


@pytest.mark.parametrize("kind", ["tridiagonal", "ragged", "periodic", "shared parameter"])
def test_narrow_factors_agree_with_dense_algebra(compiled, kind):
    rows = narrow_rows(kind)
    analysis = cholesky.Analysis(rows.T @ rows, sp.eye_array(300))
    assert analysis.is_narrow
    matrix = analysis.pattern.combine([2.0, 0.1])
    dense, rhs = 2 * (rows.T @ rows).toarray() + 0.1 * np.eye(300), np.eye(300)[:, ::40]
    factor = analysis.factor(matrix)
    assert_close(factor.solve(rhs), np.linalg.solve(dense, rhs))
    assert np.log(factor.pivots()).sum() == pytest.approx(np.linalg.slogdet(dense)[1])
    with pytest.raises(cholesky.NotDefinite):
        analysis.factor(analysis.pattern.combine([2.0, -0.5]))


@pytest.mark.parametrize("count", [8, 9, 70])
def test_multifrontal_factor_solves_many_columns(compiled, count):
    rows = grid_differences(22)
    matrix = rows.T @ rows + sp.eye_array(484)
    assert isinstance(cholesky.factorize(matrix), FrontalFactor)
    rhs = np.random.default_rng(0).standard_normal((count, 484)).T
    assert_close(cholesky.factorize(matrix).solve(rhs), np.linalg.solve(matrix.toarray(), rhs))


def test_superlu_orders_long_columns_last():
    star = sp.lil_array(sp.eye_array(900))
    star[5], star[:, 5] = 1.0, 1.0
    order = mmd_order(star.tocsr())
    assert order[-1] == 5
    assert sorted(order) == list(range(900))


def test_lu_declines_exactly_singular_matrices_without_noise(capfd):
    random, identity = np.random.default_rng(0), sp.eye_array(200, format="csr")
    for edges in range(100, 600, 25):
        tails = random.integers(200, size=edges)
        rows = identity[tails] - identity[(tails + random.integers(1, 4, edges)) % 200]
        augmented = sp.block_array([[-sp.eye_array(edges), rows], [rows.T, None]], format="csc")
        with pytest.raises(Unsuited, match="singular"):
            lu(sp.block_diag([augmented, np.ones((2, 2))], format="csc"))
    assert capfd.readouterr() == ("", "")


def test_compiled_gradient_refines_a_tiny_coefficient_to_rounding(compiled):
    rows = sp.csr_array(np.round(8 * narrow_rows("periodic").toarray()) + 90 * np.eye(300))
    planted = np.where(np.arange(300) % 2, 2.0**20, 2.0**-20)
    weights = np.arange(1.0, 301.0) / 7
    problem = lf.Problem({"fit": lf.Term(rows, rows @ planted, 0.3, weights)})
    with lf.local() as solver:
        np.testing.assert_allclose(solver.solve(problem, method="cholesky").x, planted, rtol=1e-15)


def test_compiled_paths_mark_no_wrong_answer_solved(compiled, monkeypatch):
    monkeypatch.setattr(cholesky, "_NARROW", 0)
    assert sum(is_solved(random_case(seed), "cholesky") for seed in range(60)) > 3


def test_narrow_sweep_over_sixteen_decades(compiled):
    rows, weights = narrow_rows("ragged"), np.logspace(-8, 8, 17)
    data = np.random.default_rng(1).standard_normal(300)
    problem = lf.Problem({"fit": lf.Term(sp.eye_array(300), data), "rough": lf.Term(rows)})
    _, singular, right = np.linalg.svd(rows.toarray())
    with lf.local() as solver:
        for point in solver.sweep(problem, "rough", weights, method="cholesky"):
            exact = (right @ data / (1 + point.weights["rough"] * singular**2)) @ right
            assert np.linalg.norm(point.x - exact) <= 1e-8 * np.linalg.norm(exact)


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize("unit", [1.0, 1e-7])
def test_constrained_sweep_agrees_with_the_null_space_method(repeats, unit):
    random = np.random.default_rng(2)
    rough, data = grid_differences(15), random.standard_normal(225)
    C = sp.random_array((30, 225), density=0.03, rng=random).toarray() + np.eye(30, 225)
    C[::2] *= unit
    C, start = np.vstack([C] * repeats), random.standard_normal(225)
    problem = lf.Problem(
        {"fit": lf.Term(sp.eye_array(225), data), "rough": lf.Term(rough)},
        {"held": lf.Equality(sp.csr_array(C), C @ start)},
    )
    free = scipy.linalg.null_space(C / np.linalg.norm(C, axis=1, keepdims=True))
    with lf.local() as solver:
        for point in solver.sweep(problem, "rough", np.logspace(-3, 3, 20), method="kkt"):
            H = np.eye(225) + point.weights["rough"] * (rough.T @ rough).toarray()
            exact = start + free @ np.linalg.solve(free.T @ H @ free, free.T @ (data - H @ start))
            assert np.linalg.norm(point.x - exact) <= 1e-8 * np.linalg.norm(exact)
            force = data - H @ exact
            assert np.linalg.norm(C.T @ point.multipliers["held"] - force) <= 1e-6 * np.linalg.norm(
                force
            )


@pytest.mark.parametrize("pieces", [1, 3])
def test_long_rows_make_up_for_a_singular_rest(backend, pieces):
    random = np.random.default_rng(3)
    rough = sp.block_diag([grid_differences(16)] * pieces + [sp.csr_array((1, 1))], format="csr")
    rows, data = random.random((12, rough.shape[1])), random.random(12)
    problem = lf.Problem({"fit": lf.Term(rows, data), "rough": lf.Term(rough)})
    with lf.local() as solver:
        for point in solver.sweep(problem, "rough", [1e-2, 1, 3, 1e2], method="cholesky"):
            stack = np.vstack([rows, point.weights["rough"] ** 0.5 * rough.toarray()])
            exact = scipy.linalg.lstsq(
                stack, np.pad(data, (0, rough.shape[0])), lapack_driver="gelsy"
            )[0]
            assert np.linalg.norm(point.x - exact) <= 1e-8 * np.linalg.norm(exact)


def test_long_rows_that_leave_a_direction_free_are_declined():
    rows = np.random.default_rng(3).integers(9, size=(5, 256)) * 1.0
    rows[:, 0] -= rows.sum(axis=1)
    problem = lf.Problem({"fit": lf.Term(rows, np.ones(5)), "rough": lf.Term(grid_differences(16))})
    with lf.local() as solver, pytest.raises(lf.SolveError, match="singular"):
        solver.solve(problem, method="cholesky")


def test_a_rough_factor_serves_where_refinement_converges():
    """With a weight of 2⁴⁰ the condition number is 2e13. The planted x meets the terms exactly."""
    rough = sp.csr_array(lf.ops.Differences(5000, order=2).to_sparse())
    planted = np.random.default_rng(4).integers(1, 99, 5000) * 1.0
    terms = {"fit": lf.Term(sp.eye_array(5000), planted), "rough": lf.Term(rough, rough @ planted)}
    with lf.local() as solver:
        solution = solver.solve(lf.Problem(terms), {"rough": 2.0**40}, method="cholesky")
    np.testing.assert_allclose(solution.x, planted, rtol=1e-15)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_fixed_unknowns_are_left_out_of_the_factor(form):
    random = np.random.default_rng(5)
    rough, rows = grid_differences(15), random.random((40 if form is np.asarray else 3, 225))
    fixed = random.permutation(225)[:60]
    C, d = np.eye(225)[fixed] * random.choice([-1, 1], (60, 1)), random.random(60)
    problem = lf.Problem(
        {"fit": lf.Term(form(rows), rows[:, 0]), "rough": lf.Term(rough)},
        {"some": lf.Equality(form(C[:20]), d[:20]), "more": lf.Equality(form(C[20:]), d[20:])},
    )
    with lf.local() as solver:
        for point in solver.sweep(problem, "rough", np.logspace(-1, 2, 9), method="cholesky"):
            H = rows.T @ rows + point.weights["rough"] * (rough.T @ rough).toarray()
            system = np.block([[H, C.T], [C, np.zeros((60, 60))]])
            x, z = np.split(np.linalg.solve(system, np.append(rows[:, 0] @ rows, d)), [225])
            assert np.array_equal(C @ point.x, d)
            assert np.linalg.norm(point.x - x) <= 1e-8 * np.linalg.norm(x)
            found = np.append(point.multipliers["some"], point.multipliers["more"])
            assert np.linalg.norm(found - z) <= 1e-6 * np.linalg.norm(z)


def test_a_cube_is_dissected_where_that_fills_in_less(compiled, monkeypatch):
    rows = sp.block_diag([lf.ops.GridDifferences((k, k, k)).to_sparse() for k in (18, 2, 5)])
    matrix = sp.csr_array(rows.T @ rows + sp.eye_array(rows.shape[1]))
    by_degree = cholesky.Analysis(matrix)
    monkeypatch.setattr(cholesky, "_DISSECTED_FROM", 0)
    monkeypatch.setattr(cholesky, "_QUICK_FLOPS", 0)
    dissected = cholesky.Analysis(matrix)
    assert dissected.flops < 0.6 * by_degree.flops
    planted = np.random.default_rng(0).standard_normal(rows.shape[1])
    assert_close(dissected.factor(matrix).solve(matrix @ planted), planted)


def test_a_sweep_refines_multipliers_of_unknowns_in_small_units():
    random = np.random.default_rng(0)
    identity, rough = np.eye(225), grid_differences(15).toarray()
    rows = np.vstack([identity[::20], random.standard_normal((3, 225))])
    data, units = random.standard_normal(15), np.where(np.arange(225) < 100, 2.0**-20, 1.0)
    C, d = identity[[7]], np.ones(1)
    problem = lf.Problem(
        {
            "fit": lf.Term(sp.csr_array(rows * units), data),
            "rough": lf.Term(sp.csr_array(rough * units)),
        },
        {"held": lf.Equality(sp.csr_array(C), d * 2.0**20)},
    )
    for weight in (3e-5, 0.3):
        with lf.local() as solver:
            (point,) = solver.sweep(problem, "rough", [weight], method="kkt")
        system = np.block([[rows.T @ rows + weight * rough.T @ rough, C.T], [C, np.zeros((1, 1))]])
        exact = np.linalg.solve(system, np.append(data @ rows, d))[225:]
        assert_close(point.multipliers["held"] * 2.0**20, exact, 1e-6)


def test_products_that_cancel_on_one_side_of_the_diagonal_only(compiled):
    """Rounding leaves 1(15w) − 3(5w) and 15w − 5(3w) unequal, and SciPy drops exact zeros."""
    random, identity = np.random.default_rng(0), sp.eye_array(256, format="csr")
    one, other = identity[:128], identity[128 + random.permutation(128)]
    rows = sp.vstack([one + 15 * other, 3 * one - 5 * other, grid_differences(16)], format="csr")
    weights = np.append(np.tile(random.random(128), 2), np.ones(480))
    gram = rows.T.tocsr() @ (sp.diags_array(weights) @ rows)
    assert ((gram != 0) != (gram.T != 0)).nnz
    planted = random.standard_normal(256)
    assert_close(cholesky.factorize(gram).solve(gram @ planted), planted)
    problem = lf.Problem({"fit": lf.Term(rows, rows @ planted, row_weights=weights)})
    with lf.local() as solver:
        assert_close(solver.solve(problem, method="cholesky").x, planted)


@pytest.mark.parametrize("method", ["kkt", "qr"])
def test_multipliers_of_redundant_rows_balance_the_gradient(local, method):
    random = np.random.default_rng(0)
    for _ in range(20):
        C = random.integers(-2, 3, (6, 12)) * (random.random((6, 12)) < 0.25) + 3 * np.eye(6, 12)
        C, data = np.vstack([C, C[0] + C[1]]), random.standard_normal(12)
        d = C @ random.integers(5, size=12)
        solution = local.solve(fit(np.eye(12), data, held=lf.Equality(C, d)), method=method)
        assert_close(C.T @ solution.multipliers["held"], np.linalg.pinv(C) @ (C @ data - d))
