"""Costs and multipliers far below the numbers around them, against exact arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront import ops
from lsqfront.models import hovercraft, restore_image, smooth
from lsqfront_server.engine.linear import estimates
from lsqfront_server.engine.solvers.direct.stages import Stages
from tests.exact_costs import costs_and_multipliers

random = np.random.default_rng(0)
normal = random.standard_normal
IMAGE = np.outer(np.hanning(14), np.hanning(16)) + 0.1 * normal((14, 16))
KNOWN, CELLS = random.random(IMAGE.shape) < 0.5, sp.eye_array(IMAGE.size, format="csr")
PINS = {"pins": lf.Equality(CELLS[np.flatnonzero(~KNOWN)[[3, 50, 90]]], [1, 2, 0.5])}
MEAN = {"mean": lf.Equality(np.ones((1, IMAGE.size)), [60.0])}
NEARLY_IDLE = {"mean": lf.Equality(np.ones((1, IMAGE.size)), [IMAGE.sum() + 1e-8])}
TALL, WIDE = normal((40, 15)), sp.random_array((30, 220), density=0.05, rng=3, format="csr")
WEIGHTS = 10.0 ** np.arange(-12, 13, 3)


def raw(problem):
    return lf.Problem(
        {n: replace(t, A=t.A.to_sparse()) for n, t in problem.terms.items()},
        {n: lf.Equality(c.C.to_sparse(), c.d) for n, c in problem.constraints.items()},
    )


def ridge(A, b):
    return lf.Problem({"fit": lf.Term(A, b), "smooth": lf.Term(ops.Identity(A.shape[1]))})


def flight():
    problem = raw(hovercraft([20, 45, 70], [4.0, 6, 1], exact=False))
    fuel, miss = problem.terms["fuel"], problem.terms["miss"]
    return replace(problem, terms={"fit": miss, "smooth": fuel})


PROBLEMS = {
    "mask": restore_image(IMAGE, KNOWN),
    "raw mask": raw(restore_image(IMAGE, KNOWN)),
    "blur": restore_image(IMAGE, psf=np.array([[1, 2, 0], [0, 8, 3], [1, 0, 1]]) / 16),
    "pins": restore_image(IMAGE, KNOWN).extended(constraints=PINS),
    "mean": restore_image(IMAGE, KNOWN).extended(constraints=MEAN),
    "raw constraints": raw(restore_image(IMAGE, KNOWN).extended(constraints=PINS | MEAN)),
    "nearly idle": restore_image(IMAGE).extended(constraints=NEARLY_IDLE),
    "raw series": raw(smooth(np.sin(np.arange(250) / 30) + 0.1 * normal(250))),
    "nearly exact": ridge(TALL, TALL @ normal(15) + 1e-10 * normal(40)),
    "wide": ridge(WIDE, normal(30)),
    "flight": flight(),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_sweep_has_exact_costs_and_multipliers(local, monkeypatch, name):
    problem = PROBLEMS[name]
    points = {point.weights["smooth"]: point for point in local.sweep(problem, "smooth", WEIGHTS)}
    monkeypatch.setattr(estimates, "POLISH_UP_TO", 0)
    for as_large in local.sweep(replace(problem), "smooth", WEIGHTS):
        costs, multipliers, _ = costs_and_multipliers(problem, as_large.weights)
        for point, error in ((points[as_large.weights["smooth"]], 1e-6), (as_large, 1e-4)):
            assert not point.message
            assert point.costs == pytest.approx(costs, rel=error, abs=0)
            for key, z in multipliers.items():
                assert np.linalg.norm(point.multipliers[key] - z) <= error * np.linalg.norm(z)


@pytest.mark.parametrize("name", PROBLEMS)
def test_nothing_is_withheld_at_the_limits(local, name):
    for point in local.sweep(PROBLEMS[name], "smooth", [0, np.inf]):
        assert not point.message
        assert np.isfinite(list(point.costs.values())).all()


def test_a_multiplier_that_is_zero_is_not_withheld(local):
    idle = {"mean": lf.Equality(np.ones((1, IMAGE.size)), [np.round(IMAGE * 64).sum()])}
    problem = raw(restore_image(np.round(IMAGE * 64)).extended(constraints=idle))
    for point in local.sweep(problem, "smooth", WEIGHTS):
        assert abs(point.multipliers["mean"][0]) < 1e-12


def test_multipliers_that_stay_wrong_are_withheld_and_named(local, monkeypatch):
    def swamped(stages, state, exponent):
        x, multipliers = unscaled(stages, state, exponent)
        return x, tuple(1.01 * z for z in multipliers)

    unscaled = Stages._unscaled
    monkeypatch.setattr(Stages, "_unscaled", swamped)
    solution = local.solve(replace(PROBLEMS["raw constraints"]), method="kkt")
    assert solution.status is lf.Status.SOLVED
    assert not solution.multipliers
    assert "withheld: the multipliers of 'pins', the multipliers of 'mean'" in solution.message
