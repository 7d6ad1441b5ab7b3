"""Large random problems, through the planner. LSQFRONT_PROBLEMS sets how many."""

import os
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import wraps
from typing import NamedTuple

import numpy as np
import pytest

import lsqfront as lf
from tests.planning import large_problems as problems
from tests.planning import variations
from tests.planning.reference import IS_EXTENDED

pytestmark = pytest.mark.skipif(not IS_EXTENDED, reason="the reference needs a long double")

SEEDS = range(max(1, int(os.environ.get("LSQFRONT_PROBLEMS", "100")) // 100))
TOLERANCES = [1e-4, 1e-6, 1e-8, 1e-8, 1e-10]
"""A loose one tests an iteration's error estimate, and a tight one tests refinement."""
LEAST_SOLVED = 0.98

RIDGE, AUGMENTED, NORMAL = "ridge lanczos", "kkt qr", "cholesky toeplitz"
FAMILIES = {
    # The family: the methods that should answer a solve, and a sweep.
    problems.denoising: ("dct multigrid", "dct multigrid"),
    problems.symmetric_blur: ("dct", "dct"),
    problems.inpainting: ("multigrid", "multigrid"),
    problems.colour_inpainting: ("channels", "channels"),
    problems.skewed_blur: ("cg cholesky", "cg cholesky"),
    problems.blurred_volume: ("cg", "cg cholesky"),
    problems.few_rays: (f"{RIDGE} cg cholesky", RIDGE),
    problems.smoothing: ("banded", "banded"),
    problems.filter_fit: (NORMAL, NORMAL),
    problems.waypoints: ("riccati", "riccati"),
    problems.tracking: ("riccati", "riccati"),
    problems.tall_dense: (NORMAL, "spectral"),
    problems.wide_ridge: (RIDGE, RIDGE),
    problems.scattered_ridge: ("cg", RIDGE),
    problems.scattered_smooth: ("cg", "cg"),
    problems.wide_smooth: (f"{RIDGE} cg cgls cholesky", f"{RIDGE} cholesky"),
    problems.underdetermined: ("least-norm", None),
    problems.rankings: ("cgls", None),
    problems.graph: ("least-norm", "levelled"),
    problems.mesh: (NORMAL, NORMAL),
    problems.constrained: ("ldl", AUGMENTED),
    problems.constrained_twins: ("ldl", None),
    problems.bounded_image: ("active-set", "active-set"),
    problems.bounded_dense: ("active-set", "active-set"),
    problems.bounded_curve: ("interior-point", "interior-point"),
}


class Outcome(NamedTuple):
    label: str
    weight: float
    solution: lf.Solution


def drawn(family, seed, **settings):
    """A problem, and the generator for further choices."""
    rng = np.random.default_rng([zlib.crc32(family.__name__.encode()), seed])
    return family(rng, **settings), rng


def checked(case, solution, tol, label):
    """Fails if the solution is called solved, but its x or its costs are not as promised."""
    weight = solution.weights.get("penalty", 0.0)
    label = f"{label}, weight {weight:.17g}, tol {tol:g}, {solution.method}"
    assert solution.status is not lf.Status.INFEASIBLE, label
    if solution.status is lf.Status.SOLVED:
        expected = case.expected(weight, solution.x)
        if solution.x is not None:
            error = worst_error(case.problem, solution.x, expected)
            assert error <= tol, f"{label}: x errs by {error:.1e}"
        for name, term in case.terms.items():
            cost, found = term.cost(expected), solution.costs[name]
            if cost > term.least_known_cost(expected):
                allowed = max(1e4 * tol, 1e-4) * cost
                assert abs(found - cost) <= allowed, f"{label}: {name} costs {cost}, not {found}"
    return Outcome(label, weight, solution)


def worst_error(problem, x, expected):
    """Relative, in any block and for any right-hand side."""
    misses = x.reshape(expected.shape) - expected
    spans = [slice(b.start, b.start + np.prod(b.shape)) for b in problem.blocks.values()]
    return max(
        np.max(np.linalg.norm(misses[span], axis=0) / np.linalg.norm(expected[span], axis=0))
        for span in spans or [slice(None)]
    )


def solved(solver, case, weight, tol, **options):
    """The solution, whatever its status."""
    weights = {"penalty": weight} if "penalty" in case.problem.terms else {}
    try:
        return solver.solve(case.problem, weights, tol=tol, **options)
    except lf.SolveError as error:
        return error.solution


def solves(family, seed, count=3, **settings):
    """One solver takes several weights in turn, so the later ones meet its caches."""
    case, rng = drawn(family, seed, **settings)
    has_penalty = "penalty" in case.problem.terms
    weights = 10 ** rng.uniform(*case.exponents, count) if has_penalty else [0.0] * count
    with lf.local() as solver:
        return [
            checked(case, solved(solver, case, weight, tol), tol, f"seed {seed}")
            for weight, tol in zip(weights, rng.permutation(TOLERANCES), strict=False)
        ]


def sweep(family, seed, count=10, solutions=True, **settings):
    case, rng = drawn(family, seed, **settings)
    weights = [*np.logspace(*case.exponents, count) * rng.uniform(0.5, 1), *case.limits]
    tol = rng.choice(TOLERANCES)
    with lf.local() as solver, warnings.catch_warnings(action="ignore", category=lf.SweepWarning):
        points = list(solver.sweep(case.problem, "penalty", weights, solutions=solutions, tol=tol))
    assert sorted(point.weights["penalty"] for point in points) == sorted(weights)
    return [checked(case, point, tol, f"seed {seed}") for point in points]


def assert_solved(runs):
    outcomes = [outcome for run in runs for outcome in run]
    unsolved = [f"{o.label}: {o.solution.message}" for o in outcomes if not o.solution.status.ok]
    assert len(unsolved) <= (1 - LEAST_SOLVED) * len(outcomes), unsolved


def assert_answered(runs, methods):
    """Nearly all are solved, and `methods` answer most of those that are not at a limit."""
    assert_solved(runs)
    outcomes = [outcome for run in runs for outcome in run]
    inner = [o for o in outcomes if 0 < o.weight < np.inf] or outcomes
    others = [o.label for o in inner if o.solution.method not in methods.split()]
    assert len(others) < len(inner) / 2, others


def name_of(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_solves(family):
    assert_answered([solves(family, seed) for seed in SEEDS], FAMILIES[family][0])


@pytest.mark.parametrize("family", [f for f in FAMILIES if FAMILIES[f][1]], ids=name_of)
def test_sweeps_with_their_limits(family):
    assert_answered([sweep(family, seed) for seed in SEEDS], FAMILIES[family][1])


VARIATIONS = [
    variations.units,
    variations.compositions,
    variations.plain_matrices,
    variations.weighted_penalty,
    variations.penalty_target,
    variations.third_term,
    variations.offset,
    variations.pins,
    variations.means,
]
VARIED = [
    problems.denoising,
    problems.inpainting,
    problems.symmetric_blur,
    problems.smoothing,
    problems.filter_fit,
    problems.wide_ridge,
]


def varied(family, variation):
    def changed(rng):
        return variation(rng, family(rng))

    changed.__name__ = f"{family.__name__} with {variation.__name__}"
    return changed


@pytest.mark.parametrize("variation", VARIATIONS, ids=name_of)
@pytest.mark.parametrize("family", VARIED, ids=name_of)
def test_variations(family, variation):
    changed = varied(family, variation)
    assert_solved([run(changed, seed, count=3) for seed in SEEDS for run in (solves, sweep)])


@pytest.mark.parametrize("family", VARIED, ids=name_of)
def test_sweeps_of_the_costs_alone(family):
    assert_solved([sweep(family, seed, solutions=False) for seed in SEEDS])


def new_data(family, seed):
    """One solver takes other data, very different and then nearly the same, from the last x."""
    case, rng = drawn(family, seed)
    weight, b = 10 ** rng.uniform(*case.exponents), case.problem.terms["fit"].b
    outcomes, start = [], None
    with lf.local() as solver:
        for kept, added in (1, 0), (0, 1e-6), (1, 1e-7), (-1e9, 1):
            b = kept * b + added * np.abs(b).max() * rng.standard_normal(b.shape)
            case = replace(case, problem=case.problem.with_data({"fit": b}))
            solution = solved(solver, case, weight, 1e-8, x0=start)
            outcomes.append(checked(case, solution, 1e-8, f"seed {seed}, data {len(outcomes)}"))
            start = solution.x if seed % 2 else None
    return outcomes


@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_new_data_for_the_same_structure(family):
    assert_solved([new_data(family, seed) for seed in SEEDS])


@pytest.mark.parametrize("columns", [3, 12])
@pytest.mark.parametrize(
    "family",
    [
        problems.denoising,
        problems.inpainting,
        problems.smoothing,
        problems.tall_dense,
        problems.mesh,
    ],
    ids=name_of,
)
def test_each_of_many_right_hand_sides(family, columns):
    """From eight columns on, a factor takes them together."""
    of_solves, of_sweeps = FAMILIES[family]
    assert_answered([solves(family, seed, columns=columns) for seed in SEEDS], of_solves)
    assert_answered([sweep(family, seed, 5, columns=columns) for seed in SEEDS], of_sweeps)


@pytest.mark.parametrize(
    ("methods", "family", "settings"),
    [
        ("dct", problems.photograph, {"cells": 120_000}),
        ("multigrid", problems.photograph, {"cells": 210_000, "is_weighted": True}),
        ("dct", problems.symmetric_blur, {"cells": 40_000}),
        ("cg cholesky", problems.skewed_blur, {"cells": 16_000, "taps": (4, 6)}),
        (f"cg {RIDGE}", problems.scattered_ridge, {"size": 20_000}),
        (NORMAL, problems.mesh, {"cells": 30_000}),
    ],
    ids=["denoising", "weighted", "symmetric blur", "skewed blur", "scattered", "mesh"],
)
def test_sizes_at_which_the_kernels_use_several_threads(methods, family, settings):
    """Moderate weights let the reference iterate, as its factor would take seconds."""

    @wraps(family)
    def moderate(rng):
        return replace(family(rng, **settings), exponents=(-1, 0.5), fit_is=None, iterate=True)

    runs = [run(moderate, seed, count=2) for seed in SEEDS[::4] for run in (solves, sweep)]
    assert_answered(runs, methods)


@pytest.mark.parametrize("seed", SEEDS)
def test_threads_share_a_solver_and_its_problems(seed):
    families = [
        problems.denoising,
        problems.inpainting,
        problems.skewed_blur,
        problems.smoothing,
        problems.waypoints,
        problems.scattered_ridge,
        problems.mesh,
        problems.constrained,
        problems.bounded_image,
    ]
    jobs = []
    for case, rng in (drawn(family, seed) for family in families):
        weights = np.sort(10 ** rng.uniform(*case.exponents, 4))
        jobs += [(case, weights), (case, weights[:1]), (case, weights[2:3])]

    def work(job):
        case, weights = job
        if len(weights) == 1:
            return [solved(solver, case, weights[0], 1e-8)]
        return list(solver.sweep(case.problem, "penalty", weights))

    with lf.local() as solver, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(work, jobs))
    for (case, weights), points in zip(jobs, answers, strict=True):
        assert sorted(point.weights["penalty"] for point in points) == list(weights)
        for point in points:
            assert checked(case, point, 1e-8, f"seed {seed}").solution.status.ok
