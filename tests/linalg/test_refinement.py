"""Refinement, the condition estimate and the extended gradient, against exact arithmetic."""

import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

import lsqfront as lf
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.linalg import gradient
from lsqfront_server.engine.linalg.condition import inverse_norm
from lsqfront_server.engine.linalg.refinement import Progress
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model
from tests.solvers.direct.common import assert_close
from tests.solvers.direct.oracle import minimiser

fractions = np.vectorize(Fraction)


@pytest.mark.parametrize(("contraction", "steps"), [(0.01, 30), (0.2, 30), (0.6, 2), (np.nan, 1)])
def test_refinement_stops_when_it_stalls(contraction, steps):
    progress = Progress()
    progress.record(contraction)
    while not progress.is_over:
        progress.record(contraction * progress.sizes[-1])
    assert len(progress.sizes) == steps


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-10])
def test_refinement_through_a_rough_factor_bounds_its_error(local, tol):
    rough = lf.ops.Differences(2000, order=2).to_sparse()
    planted = np.random.default_rng(4).integers(1, 99, 2000) * 1.0
    fit = lf.Term(lf.ops.Identity(2000), planted)
    problem = lf.Problem({"fit": fit, "rough": lf.Term(rough, rough @ planted)})
    (point,) = local.sweep(problem, "rough", [2.0**40], method="cholesky", tol=tol)
    assert np.linalg.norm(point.x - planted) / np.linalg.norm(planted) <= point.error <= tol


def test_the_inverse_norm_does_not_depend_on_units():
    random = np.random.default_rng(0)
    rows = random.standard_normal((60, 30))
    rows[:, 0] = rows[:, 1] + 1e-4 * rows[:, 0]
    rows /= np.linalg.norm(rows, axis=0)
    units, expected = 2.0 ** random.integers(-40, 40, 30), np.linalg.svd(rows)[1][-1] ** -2
    inverse = np.linalg.inv(rows.T @ rows) / units / units[:, None]
    for probe in random.standard_normal((20, 30)):
        assert expected / 2 < inverse_norm(inverse.__matmul__, units, probe) < 4 * expected


@pytest.mark.parametrize("slices", [1, 2, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_sliced_gradient_is_within_its_bounds(monkeypatch, slices, is_weighted):
    monkeypatch.setattr(gradient, "_BLOCK_ENTRIES", 400)
    random = np.random.default_rng(slices)
    A = np.c_[np.full(250, 0.1), random.standard_normal((250, 3)) * [1e-9, 1, 1e9]]
    b, weights = random.standard_normal(250), random.random(250) if is_weighted else np.ones(250)
    x = Pair.of(minimiser([(A, b, 1.0, weights)])) + np.array([1e-20, 1e-11, 0, 0])
    part = WeightedOperator("fit", lf.ops.Matrix(A), weights if is_weighted else None)
    found = gradient.extended_gradient(Model(4, (part,)), np.array([0.3]), [b], x, slices)
    residual = fractions(b) - fractions(A) @ (fractions(x.high) + fractions(x.low))
    exact = (Fraction(0.3) * (fractions(weights) * residual) @ fractions(A)).astype(float)
    lengths = np.sqrt(0.3 * weights @ A**2)
    bounds = found.entry_errors + lengths * found.residual_error
    assert (abs(found.descent - exact) <= bounds + 3e-16 * abs(exact)).all()
    assert (bounds < [1e-19, 1e-25, 1e-28][slices - 1] * lengths).all()


YEARS = """
import sys, numpy as np, lsqfront as lf
random = np.random.default_rng(0)
years = random.integers(1990, 2025, 200_000) * 1.0
A, planted = np.c_[np.ones(years.size), years, years**2], np.array([7.0, -3, 2])
x = lf.local().solve(lf.Problem({"fit": lf.Term(A, A @ planted, 1, random.random(years.size))})).x
assert abs(x - planted).max() < 1e-14, x
assert "numba" not in sys.modules
"""


def test_a_tall_weighted_fit_in_years_needs_no_compiler():
    subprocess.run([sys.executable, "-c", YEARS], check=True)


@pytest.mark.parametrize("method", ["dense", "kkt", "qr"])
@pytest.mark.parametrize("weight", [1e-9, 1e-14, 1e-20])
def test_a_light_term_feels_the_rounding_of_a_heavy_one_of_low_rank(local, backend, method, weight):
    random = np.random.default_rng(0)
    A = random.standard_normal((16, 4)) @ random.standard_normal((4, 8))
    b, identity = random.standard_normal(16), np.eye(8)
    problem = lf.Problem({"fit": lf.Term(A, b), "size": lf.Term(identity, None, weight)})
    exact = minimiser([(A, b, 1.0, 1.0), (identity, np.zeros(8), weight, 1.0)])
    assert_close(local.solve(problem, method=method).x, exact, 1e-8)


@pytest.mark.parametrize("method", ["dense", "kkt", "qr"])
@pytest.mark.parametrize("weight", [1e-20, 1e-23, 1e-25])
def test_it_feels_that_rounding_also_where_the_heavy_term_is_met(local, backend, method, weight):
    random = np.random.default_rng(0)
    A = random.standard_normal((16, 4)) @ random.standard_normal((4, 8))
    b, identity = A @ random.standard_normal(8), np.eye(8)
    problem = lf.Problem({"fit": lf.Term(A, b), "size": lf.Term(identity, None, weight)})
    exact = minimiser([(A, b, 1.0, 1.0), (identity, np.zeros(8), weight, 1.0)])
    assert_close(local.solve(problem, method=method).x, exact, 1e-8)


@pytest.mark.parametrize("method", ["dense", "qr"])
def test_a_light_term_that_leaves_x_free_does_not_magnify_that_rounding(local, method):
    random = np.random.default_rng(0)
    left, right = random.standard_normal((60, 10)), random.standard_normal((10, 30))
    b, light = random.standard_normal(60), random.standard_normal((5, 30))
    problem = lf.Problem({"fit": lf.Term(left @ right, b), "light": lf.Term(light, None, 1e-11)})
    fitted = np.append(np.linalg.lstsq(left, b)[0], np.zeros(5))
    expected = np.linalg.lstsq(np.vstack([right, light]), fitted)[0]
    assert_close(local.solve(problem, method=method).x, expected, 1e-8)
