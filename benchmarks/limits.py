"""Inequalities and norm limits, against PIQP, OSQP and Clarabel."""

import time
from functools import partial

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from benchmarks.harness import AGREEMENT, Row, relative_error, timed, timed_sweep, unseen
from benchmarks.limit_peers import Conic
from tests.conftest import DATA
from tests.reference_data import MAROS_MESZAROS, maros_meszaros

PEER_TOL = 1e-9


def quadratic_programs(_):
    if not DATA.is_dir():
        return
    times = []
    for name in MAROS_MESZAROS:
        problem = maros_meszaros(DATA, name).problem
        works = (
            lambda p=problem: lf.local().solve(p),
            lambda p=problem: Conic.of(p).by_piqp(PEER_TOL),
        )
        times.append([min(timed(work)[0] for _ in range(4)) for work in works])
    ratios = sorted(zip(np.divide(*np.transpose(times)[::-1]), MAROS_MESZAROS, strict=True))
    yield Row(
        "25 problems of Maros and Mészáros, geometric mean, in process",
        "PIQP, from the same matrices; unchecked",
        *np.exp(np.log(times).mean(axis=0)),
        must=0.4,
        note="from "
        + " to ".join(f"{ratio:.2f}× ({name})" for ratio, name in ratios[:: len(ratios) - 1]),
    )


def masses(horizon, seed=0):
    """A, B and the plan for six masses on springs, with four limited forces and limited travel."""
    from scipy.linalg import expm

    rng = np.random.default_rng(seed)
    springs = np.diff(np.eye(8)[:, 1:-1], axis=0) * rng.uniform(0.8, 1.2, (7, 1))
    flow = np.zeros((16, 16))
    flow[:6, 6:12], flow[6:12, :6] = np.eye(6), -springs.T @ springs
    flow[[6, 8, 9, 11], [12, 13, 14, 15]] = 1.0
    A, B = np.hsplit(expm(0.5 * flow)[:12], [12])
    plan = lf.models.trajectory(A, B, horizon, state_cost=1, input_cost=0.1)
    travel = np.r_[np.full(6, 4.0), np.full(6, np.inf)]
    bounds = lf.models.block_bounds(plan, input=(-0.5, 0.5), state=(-travel, travel))
    return A, B, plan.extended(bounds=bounds)


def closed_loop(_, steps=300):
    for horizon in 20, 50:
        A, B, plan = masses(horizon)
        rng, starts, moves, ours = np.random.default_rng(1), [np.zeros(12)], [], []
        with lf.local() as solver:
            solver.solve(plan.with_data({"start": np.ones(12)}))
            for _ in range(steps):
                began = time.perf_counter()
                moves.append(solver.solve(plan.with_data({"start": starts[-1]}))["input"][0])
                ours.append(time.perf_counter() - began)
                starts.append(
                    A @ starts[-1] + B @ moves[-1] + np.r_[np.zeros(6), rng.uniform(-0.5, 0.5, 6)]
                )
        limited = np.mean(np.abs(moves).max(axis=1) == 0.5)
        for peer, step in _controllers(plan):
            times, theirs = zip(
                *(timed(partial(step, start)) for start in starts[:-1]), strict=True
            )
            slowest = [np.quantile(each, 0.99) * 1e3 for each in (ours, times)]
            yield Row(
                f"A step of a closed loop: 12 states, 4 inputs, horizon {horizon}, in process",
                f"{peer}, updated in place",
                np.mean(ours),
                np.mean(times),
                peer_error=relative_error(theirs, moves),
                must=1,
                note=f"slowest 1%: {slowest[0]:.2f} against {slowest[1]:.2f} ms; an input is at "
                f"its limit in {limited:.0%} of the steps; {AGREEMENT}",
            )


def _controllers(plan):
    """Each peer's map from a start to the first input, with the unknowns in order of time."""
    import osqp

    layout = plan.constraints["dynamics"].C.layout
    times = np.arange(layout.steps + 1)
    stages = np.hstack([layout.columns("state", times[:-1]), layout.columns("input", times[:-1])])
    program = Conic.of(plan).reordered(np.append(stages, layout.columns("state", times[-1:])))
    first, start = slice(12, 16), slice(program.d.size - 12, program.d.size)
    interior = program.piqp(PEER_TOL, multistage=True)

    def by_piqp(state):
        program.d[start] = state
        interior.update(b=program.d)
        interior.solve()
        return interior.result.x[first].copy()

    rows, sides = program.two_sided()
    splitting = osqp.OSQP()
    settings = {"eps_abs": 1e-7, "eps_rel": 1e-7, "check_termination": 5, "verbose": False}
    splitting.setup(sp.triu(program.P, format="csc"), program.q, rows, *sides, **settings)

    def by_osqp(state):
        sides[:, start] = state
        splitting.update(l=sides[0], u=sides[1])
        return splitting.solve(raise_error=False).x[first].copy()

    return ("PIQP multistage", by_piqp), ("OSQP, warm-started", by_osqp)


def limited_flight(steps, exact=True, share=0.75, seed=0):
    """Ten waypoints, and a thrust of this share of the peak that an unlimited flight would use."""
    rng = np.random.default_rng(seed)
    times = np.round((np.arange(1, 11) - np.append(rng.uniform(0, 0.3, 9), 0)) * steps / 10)
    waypoints = rng.uniform(-100, 100, (10, 2))
    free = lf.local().solve(lf.models.hovercraft(times, waypoints))["thrust"]
    limit = share * np.linalg.norm(free, axis=1).max()
    return lf.models.hovercraft(times, waypoints, exact, max_thrust=limit)


def by_clarabel(problem, weights=None):
    """Seconds and the thrust, in units in which a flight between two waypoints is of size one."""
    layout, limit = (
        problem.constraints["dynamics"].C.layout,
        problem.limits["max_thrust"].at_most[0],
    )
    units = np.empty(problem.size)
    for block, power in zip(layout.views(units), (2, 1, 0), strict=True):
        block[:] = limit * (layout.steps / 10) ** power
    program = Conic.of(problem, weights)
    seconds, found = timed(lambda: program.clarabel(PEER_TOL, units).solve())
    return seconds, (units * found.x)[problem.blocks["thrust"].span]


def thrust(solver, steps=10**5):
    solver.solve(limited_flight(steps // 10, seed=1))
    problem = limited_flight(steps)
    ours, solution = timed(lambda: solver.solve(problem))
    peer, theirs = by_clarabel(problem)
    work = f"Hovercraft with a limit on the thrust's length, T = {steps:,}"
    error = relative_error(theirs, solution["thrust"])
    yield Row(work, "Clarabel, well scaled", ours, peer, error, must=10, note=AGREEMENT)

    def refused(problem):
        try:
            solver.solve(problem)
        except lf.SolveError as failure:
            return failure.solution.status is lf.Status.INFEASIBLE

    weak = limited_flight(steps, share=0.3)
    seconds, is_refused = timed(lambda: refused(weak))
    assert is_refused
    yield Row(
        "The same with too little thrust, found infeasible", "our feasible solve", seconds, ours
    )
    long = limited_flight(10 * steps)
    seconds, _ = timed(lambda: solver.solve(long))
    yield Row(
        f"The same, T = {10 * steps:,}", "10 times our shorter solve", seconds, 10 * ours, must=0.83
    )


def misses(solver, steps=10**5):
    solver.solve(limited_flight(steps // 10, seed=1))
    problem, weights = (
        limited_flight(steps, exact=False),
        np.logspace(-1, 4, 20) / (steps / 10) ** 3,
    )
    checked = weights[[3, 10, 16]].tolist()
    ours, _, kept = timed_sweep(solver, problem, "miss", weights, keep=checked)
    runs = {weight: by_clarabel(problem, {"miss": weight}) for weight in checked}
    span = problem.blocks["thrust"].span
    yield Row(
        f"Hovercraft with limited thrust, T = {steps:,}, 20 weights of the misses",
        "Clarabel for each weight (3 timed, and scaled)",
        ours,
        len(weights) * np.mean([seconds for seconds, _ in runs.values()]),
        max(relative_error(runs[weight][1], kept[weight][span]) for weight in checked),
        must=30,
        note=AGREEMENT,
    )


def staircase(size, seed=0):
    """A noisy curve that rises, rests and dips."""
    t = np.linspace(0, 1, size)
    return t + 0.1 * np.sin(20 * t) + np.random.default_rng(seed).normal(scale=0.3, size=size)


def monotone(solver, size=10**6):
    from sklearn.isotonic import isotonic_regression

    solver.solve(
        lf.models.smooth(staircase(size // 100, 1), monotone="increasing"), {"smooth": 100}
    )
    for weight in 1e2, 1e6:
        problem = unseen(lf.models.smooth(staircase(size), monotone="increasing"))
        ours, solution = timed(partial(solver.solve, problem, {"smooth": weight}))
        peer, x = timed(partial(Conic.of(problem, {"smooth": weight}).by_piqp, PEER_TOL))
        work = f"A monotone smooth of {size:,} samples, weight {weight:g}"
        yield Row(work, "PIQP", ours, peer, relative_error(x, solution.x), must=2, note=AGREEMENT)
    y = staircase(10_000)
    problem = lf.models.smooth(y, monotone="increasing")
    ours, solution = timed(lambda: lf.local().solve(problem, {"smooth": 0}))
    peer, x = timed(lambda: isotonic_regression(y))
    work = "A monotone fit of 10,000 samples, in process"
    yield Row(work, "scikit-learn", ours, peer, relative_error(x, solution.x), note=AGREEMENT)


CASES = {
    "quadratic programs": quadratic_programs,
    "closed loop": closed_loop,
    "thrust": thrust,
    "misses": misses,
    "monotone": monotone,
}
