"""An offset in the data changes no cost, and leaves x right to the rounding of that offset."""

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront import ops
from lsqfront.models import restore_image, smooth, tomography
from tests.exact_costs import costs_and_multipliers

random = np.random.default_rng(0)


def noisy(values):
    """In steps of 2⁻¹⁰, so that adding 1e12 rounds nothing."""
    return np.round(1024 * (values + 0.1 * random.standard_normal(np.shape(values)))) / 1024


IMAGE = noisy(np.outer(np.hanning(16), np.hanning(18)))
COLOUR, VOLUME = noisy(np.dstack([IMAGE] * 3)), noisy(np.zeros((6, 7, 8)) + np.hanning(8))
KNOWN, GAPS = random.random(IMAGE.shape) < 0.5, random.random(COLOUR.shape) < 0.5
SERIES, STEPS = noisy(np.sin(np.arange(300) / 20)), np.arange(300.0)
MANY, POSITIONS = noisy(np.c_[(SERIES,) * 9]), np.cumsum(random.integers(1, 5, 300)) * 1.0
SLANTED = np.array([[1, 2, 0], [0, 8, 3], [1, 0, 1]]) / 16
SINOGRAM = noisy(np.ones((2, 15)))
PINS = sp.eye_array(IMAGE.size, format="csr")[[5, 70, 200]]
WEIGHTS = [0, 1e-3, 1, 1e3, np.inf]


def raw(problem):
    terms = {
        name: lf.Term(term.A.to_sparse(), term.b, term.weight, term.row_weights)
        for name, term in problem.terms.items()
    }
    return lf.Problem(terms)


def halves(series):
    steps = ops.Differences(300).to_sparse()[np.arange(299) != 149]
    return lf.Problem({"fit": lf.Term(sp.eye_array(300), series), "smooth": lf.Term(steps)})


PROBLEMS = {
    "mask": lambda c: restore_image(IMAGE + c, KNOWN),
    "whole": lambda c: restore_image(IMAGE + c),
    "colour": lambda c: restore_image(COLOUR + c * np.array([1, 0, 2]), KNOWN),
    "colour gaps": lambda c: restore_image(COLOUR + c * np.array([1, 0.5, 2]), GAPS),
    "volume": lambda c: restore_image(VOLUME - c, VOLUME > 0.3),
    "blur": lambda c: restore_image(IMAGE + c, KNOWN, psf=SLANTED),
    "trend": lambda c: smooth(SERIES + STEPS * (c // 300)),
    "uneven trend": lambda c: smooth(SERIES + POSITIONS * (c // 900), positions=POSITIONS),
    "parabola": lambda c: smooth(SERIES + STEPS**2 * (c // 90_000), order=3),
    "columns": lambda c: smooth(MANY + c * np.arange(9) / 8),
    "bounds": lambda c: restore_image(IMAGE + c, KNOWN).extended(bounds=(c + 0.125, c + 0.75)),
    "pins": lambda c: restore_image(IMAGE + c, KNOWN).extended(
        constraints={"pins": lf.Equality(PINS, c + 0.5)}
    ),
    "raw": lambda c: raw(restore_image(IMAGE + c, KNOWN)),
    "raw trend": lambda c: raw(smooth(SERIES + STEPS * (c // 300))),
    "raw halves": lambda c: halves(SERIES + c * (STEPS < 150)),
    "raw colour": lambda c: raw(restore_image(COLOUR + c * np.array([1, 0.5, 2]), GAPS)),
    "bounded colour": lambda c: restore_image(COLOUR + 4 + c * np.array([1, 0, 2]), KNOWN).extended(
        bounds=(0, None)
    ),
}


def swept_costs(solver, problem, **options):
    points = {p.weights["smooth"]: p for p in solver.sweep(problem, "smooth", WEIGHTS, **options)}
    return [[points[w].costs[name] for name in ("fit", "smooth")] for w in WEIGHTS]


@pytest.mark.parametrize("name", PROBLEMS)
def test_costs_are_the_same_at_any_offset(local, name):
    expected = swept_costs(local, PROBLEMS[name](0.0))
    for offset, solutions in ((1e7, False), (1e12, True)):
        found = swept_costs(local, PROBLEMS[name](offset), solutions=solutions)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("size", [0, 1e-18, 1e-3, 1e6])
@pytest.mark.parametrize("name", ["mask", "blur", "raw", "scan"])
def test_x_its_error_and_its_costs_are_those_of_exact_arithmetic(local, name, size):
    scan = tomography(SINOGRAM + 15e10, [0, 90], 15)
    problem = scan if name == "scan" else PROBLEMS[name](1e10)
    solution = local.solve(problem, {"smooth": 2, "size": size})
    costs, _, x = costs_and_multipliers(problem, solution.weights)
    assert solution.costs == pytest.approx(costs, rel=1e-6)
    assert np.linalg.norm(solution.x.ravel() - x) <= solution.error * np.linalg.norm(x)
    assert size or solution.error < 1e-15


def test_the_chosen_weight_is_the_same_at_any_offset(local):
    weights = [
        local.choose(PROBLEMS["mask"](offset), "smooth", lf.Discrepancy(0.1)).weights["smooth"]
        for offset in (0.0, 1e6, 1e12)
    ]
    assert weights == pytest.approx([weights[0]] * 3, rel=1e-5)


def test_unknowns_that_nothing_fixes_stay_at_zero(local):
    dropped = local.solve(PROBLEMS["mask"](1e7), {"smooth": 0})
    np.testing.assert_allclose(dropped.x, np.where(KNOWN, IMAGE + 1e7, 0), rtol=1e-14)
    steps = ops.Differences(300).to_sparse()[np.arange(299) != 249]
    terms = {"fit": lf.Term(sp.eye_array(250, 300), SERIES[:250] + 1e7), "smooth": lf.Term(steps)}
    for bounds in (None, (-1, None)):
        x = local.solve(lf.Problem(terms, bounds=bounds)).x
        assert np.abs(x[250:]).max() < 1 < x[:250].min()


def test_bounds_hold_exactly_and_may_keep_x_far_from_the_data(local):
    lower = 1e7 + 0.1
    x = local.solve(PROBLEMS["mask"](1e7).extended(bounds=(lower, None))).x
    assert x.min() == lower
    assert (local.solve(PROBLEMS["mask"](1e7).extended(bounds=(0, 0.1))).x == 0.1).all()


def test_constraints_that_agree_to_the_rounding_of_the_offset_are_met(local):
    rows = sp.vstack([PINS[[0]], PINS[[0]]])
    twice = {"twice": lf.Equality(rows, [1e10, np.nextafter(1e10, 0)])}
    solution = local.solve(PROBLEMS["mask"](1e10).extended(constraints=twice))
    assert solution.x.ravel()[5] == pytest.approx(1e10, abs=1e-4)


def test_a_limit_on_iterations_gives_an_unfinished_answer_about_the_offset(local):
    with pytest.raises(lf.SolveError) as failure:
        local.solve(PROBLEMS["mask"](1e12), max_iterations=2)
    assert failure.value.solution.status is lf.Status.LIMIT
    assert np.abs(failure.value.solution.x - 1e12).max() < 10
