"""Limits against exact arithmetic, planted answers and published optima."""

from decimal import Decimal

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from benchmarks.harness import relative_error
from tests.exact_bounds import exact_answer, random_inequalities, random_problem
from tests.reference_data import MAROS_MESZAROS, maros_meszaros

pytestmark = pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")


@pytest.mark.parametrize("kind", ["generic", "integer", "scaled", "stiff"])
@pytest.mark.parametrize(("draw", "count"), [(random_problem, 30), (random_inequalities, 16)])
def test_small_problems_against_exact_arithmetic(draw, count, kind):
    for seed in range(100, 100 + count):
        problem, weights = draw(seed, kind)
        expected = exact_answer(problem, weights)
        for method in None, "interior-point":
            solver = lf.local()
            for _ in "cold", "from the last active set":
                (point,) = solver.sweep(problem, "other", [weights["other"]], method=method)
                if expected is None:
                    assert point.status is lf.Status.INFEASIBLE, seed
                else:
                    assert point.status is lf.Status.SOLVED, (seed, point.message)
                    error = np.linalg.norm(point.x - expected)
                    assert error <= 1e-8 * np.linalg.norm(expected), seed


def planted_in_balls(seed):
    """A problem made from its optimality conditions, with x and the balls' multipliers.

    A ball is slack, active, or touched with no force. An inequality may repeat a tangent plane.
    """
    rng = np.random.default_rng(seed)
    size, count, height = rng.integers(2, 25), rng.integers(1, 7), rng.integers(1, 4)
    x, F = rng.normal(size=size), rng.normal(size=(count, height, size))
    offsets = rng.normal(size=(count, height))
    lengths, kinds = np.linalg.norm(offsets, axis=1), rng.choice(3, count, p=[0.3, 0.55, 0.15])
    forces = (kinds == 1) * rng.uniform(0.1, 10, count)
    normals = np.einsum("ki,kij->kj", offsets / lengths[:, None], F)
    A = rng.normal(size=(size + 3, size))
    b = A @ x + np.linalg.lstsq(A.T, forces @ normals)[0]
    centre, radii = (F @ x - offsets).ravel(), lengths * np.where(kinds, 1, 1.5)
    units = 2.0 ** rng.integers(-10, 11, size) if seed % 3 == 0 else np.ones(size)
    limits = {"balls": lf.NormLimit(F.reshape(-1, size) * units, radii, centre, int(height))}
    if seed % 4 == 0:
        limits["plane"] = lf.Inequality(normals[:1] * units, upper=normals[0] @ x)
    is_unique = seed % 4 and np.count_nonzero(kinds) <= size
    return lf.Problem({"fit": lf.Term(A * units, b)}, limits), x / units, is_unique and forces


@pytest.mark.parametrize("method", [None, "interior-point"])
def test_planted_points_on_balls(local, method):
    unsolved = []
    for seed in range(150):
        problem, x, forces = planted_in_balls(seed)
        (point,) = local.sweep(problem, "fit", [1], method=method)
        if point.status is not lf.Status.SOLVED:
            unsolved.append((seed, point.status, point.message))
            continue
        assert relative_error(point.x, x) < 1e-8, seed
        if np.ndim(forces):
            assert point.multipliers["balls"] == pytest.approx(forces, abs=1e-5), seed
    assert len(unsolved) <= 1, unsolved


@pytest.mark.parametrize("name", MAROS_MESZAROS)
def test_maros_meszaros(local, data, name):
    program, known = maros_meszaros(data, name), Decimal(MAROS_MESZAROS[name])
    last_digit = 10.0 ** known.as_tuple().exponent
    found = program.objective(local.solve(program.problem).x)
    assert found == pytest.approx(float(known), abs=last_digit)


@pytest.mark.parametrize("method", ["piqp", "clarabel", "interior-point"])
@pytest.mark.parametrize("name", ["HS21", "AUG3DCQP", "MOSARQP2"])
def test_each_search_finds_the_optimum(local, data, name, method):
    program = maros_meszaros(data, name)
    solution = local.solve(program.problem, method=method)
    assert solution.method == method
    assert program.objective(solution.x) == pytest.approx(float(MAROS_MESZAROS[name]), rel=3e-8)


def test_a_wide_sparse_exact_fit_has_the_least_norm(local):
    # Any x = clip(Aᵀy) meets the optimality conditions of the least norm with Ax = b.
    rng = np.random.default_rng(0)
    A = sp.random_array((400, 570), density=0.012, rng=rng, data_sampler=rng.standard_normal)
    x = np.maximum(A.T @ rng.normal(size=400), 0)
    found = local.solve(lf.Problem({"fit": lf.Term(A.tocsr(), A @ x)}, bounds=(0, None))).x
    assert relative_error(found, x) < 1e-8


def test_so_has_one_in_a_box_with_rows_of_many_sizes(local):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(178, 445)) * 2.0 ** rng.integers(-6, 7, (178, 1))
    x = np.clip(A.T @ (rng.normal(size=178) / abs(A).max(axis=1) / 5), -0.5, 1)
    found = local.solve(lf.Problem({"fit": lf.Term(A, A @ x)}, bounds=(-0.5, 1))).x
    assert relative_error(found, x) < 1e-8


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_of_low_rank_with_fixed_unknowns(local, seed):
    rng = np.random.default_rng(seed)
    A = 1.0 * rng.integers(-3, 4, (12, 3)) @ rng.integers(-3, 4, (3, 8))
    lower = -rng.random(8).round(2)
    upper = np.where(np.arange(8) < 2, lower, rng.random(8).round(2))
    problem = lf.Problem({"fit": lf.Term(A, rng.integers(-9, 9, 12))}, bounds=(lower, upper))
    assert relative_error(local.solve(problem).x, exact_answer(problem, {"fit": 1})) < 1e-8
