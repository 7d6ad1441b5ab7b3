"""Trajectories, against SuperLU on the KKT matrix and PIQP's multistage solver."""

import numpy as np
import piqp
import scipy.sparse as sp
from scipy.sparse.linalg import splu

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep
from tests.exact_dynamics import exact_flight


def route(steps, count, seed=0):
    """Waypoints at irregular times, the last at `steps`."""
    rng = np.random.default_rng(seed)
    times = np.append(2 + rng.choice(steps - 2, count - 1, replace=False), steps)
    return times, rng.uniform(-100, 100, (count, 2))


def vehicle(steps, varying=False, seed=0):
    """A dense, slightly unstable system of 12 states and 13 inputs, with 20 exact targets."""
    rng = np.random.default_rng(seed)
    A = 1.01 * np.linalg.qr(rng.normal(size=(12, 12)))[0]
    B = 0.1 * rng.normal(size=(12, 13))
    if varying:
        A = A + 0.01 * rng.normal(size=(steps, 12, 12))
    target = lf.models.Target(route(steps, 20, seed)[0], rng.normal(size=(20, 3)), np.eye(3, 12))
    costs = {"state_cost": rng.uniform(0.1, 1, 12), "input_cost": rng.uniform(0.5, 2, 13)}
    return lf.models.trajectory(A, B, steps, start=rng.normal(size=12), targets=target, **costs)


def quadratic_program(problem, weights=None):
    """H, g, C and d of: minimise xᵀHx/2 − gᵀx subject to Cx = d, with x in order of time.

    Also that order. Both peers gain from it.
    """
    layout = problem.constraints["dynamics"].C.layout
    steps = np.arange(layout.steps)
    stages = np.hstack([layout.columns("state", steps), layout.columns("input", steps)])
    order = np.append(stages, layout.columns("state", np.array([layout.steps])))
    weights = problem.default_weights | (weights or {})
    H, g = sp.csr_array((problem.size, problem.size)), np.zeros(problem.size)
    for name, term in problem.terms.items():
        A = term.A.to_sparse()[:, order]
        H += weights[name] * (A.T @ A)
        g += 0 if term.b is None else weights[name] * (A.T @ term.b)
    parts = problem.constraints.values()
    C = sp.vstack([part.C.to_sparse() for part in parts], format="csr")[:, order]
    d = np.concatenate([np.zeros(part.C.shape[0]) if part.d is None else part.d for part in parts])
    return H, g, C, d, order


def by_splu(problem, weights=None):
    """Seconds to factor, solve and refine once, without assembly; x; and x refined further."""
    H, g, C, d, order = quadratic_program(problem, weights)
    kkt, side = sp.block_array([[H, C.T], [C, None]], format="csc"), np.append(g, d)

    def work():
        factor = splu(kkt)
        solved = factor.solve(side)
        return factor, solved + factor.solve(side - kkt @ solved)

    seconds, (factor, solved) = timed(work)
    best = solved + factor.solve((side - kkt @ solved.astype(np.longdouble)).astype(float))
    return seconds, solved[np.argsort(order)], best[np.argsort(order)]


def by_piqp(problem):
    """Seconds to set up and solve, without assembly; x; and seconds for the solve alone."""
    H, g, C, d, order = quadratic_program(problem)
    H, C = sp.csc_matrix(H), sp.csc_matrix(C)
    peer = piqp.SparseSolver()
    peer.settings.kkt_solver = piqp.KKTSolver.sparse_multistage
    setting_up, _ = timed(lambda: peer.setup(H, -g, C, d))
    solving, _ = timed(peer.solve)
    return setting_up + solving, peer.result.x[np.argsort(order)], solving


def hovercraft(solver, steps=10**6):
    solver.solve(lf.models.hovercraft(*route(100, 5)))
    times, waypoints = route(steps, 20)
    ours, solution = timed(lambda: solver.solve(lf.models.hovercraft(times, waypoints), tol=1e-10))
    problem = lf.models.hovercraft(times, waypoints)
    peer, x, _ = by_splu(problem)
    thrust = exact_flight(times, waypoints)[0]
    yield Row(
        f"Hovercraft, T = {steps:,}, 2-D, 20 waypoints",
        "`splu` on the KKT matrix, refined once",
        ours,
        peer,
        relative_error(solution["thrust"], thrust),
        relative_error(x[problem.blocks["thrust"].span], thrust),
        must=30,
        note="Errors in the thrust, against rational arithmetic.",
    )


def hovercraft_misses(solver, steps=10**6):
    times, waypoints = route(steps, 20, seed=1)
    problem = lf.models.hovercraft(times, waypoints, exact=False)
    weights = np.logspace(-2, 10, 50) / float(steps) ** 3
    ours, points = timed(lambda: list(solver.sweep(problem, "miss", weights, solutions=False)))
    if not all(point.status.ok for point in points):
        raise RuntimeError("the sweep left points unsolved")
    fuels = {point.weights["miss"]: point.costs["fuel"] for point in points}
    exact = {weight: exact_flight(times, waypoints, weight)[2] for weight in weights[[0, 25, -1]]}
    peer, x, _ = by_splu(problem, {"miss": weights[25]})
    thrust = x[problem.blocks["thrust"].span]
    yield Row(
        f"Hovercraft with misses, T = {steps:,}, 50 weights, costs only",
        "`splu` per weight (timed on the middle weight and scaled)",
        ours,
        len(weights) * peer,
        max(abs(fuels[weight] / fuel - 1) for weight, fuel in exact.items()),
        abs(thrust @ thrust / exact[weights[25]] - 1),
        must=1000,
        note="Errors in the fuel, against rational arithmetic.",
    )


def many_waypoints(solver, steps=200_000):
    problem = lf.models.hovercraft(*route(steps, steps // 40))
    ours, solution = timed(lambda: solver.solve(problem))
    peer, x, best = by_splu(problem)
    yield Row(
        f"Hovercraft, T = {steps:,}, {steps // 40:,} waypoints",
        "`splu` on the KKT matrix, refined once",
        ours,
        peer,
        relative_error(solution.x, best),
        relative_error(x, best),
        must=1,
    )


def twelve_states(solver, steps=10**5, shrink=10):
    """The peers get a shorter horizon, which keeps their time and memory in bounds."""
    short = vehicle(steps // shrink, seed=1)
    x = solver.solve(short).x
    problem = vehicle(steps)
    ours, _ = timed(lambda: solver.solve(problem))
    splu_seconds, splu_x, best = by_splu(short)
    peers = [
        ("`splu` on the KKT matrix", splu_seconds, splu_x, 10),
        ("PIQP multistage", *by_piqp(short)[:2], 2),
    ]
    for name, seconds, peer_x, must in peers:
        yield Row(
            f"12 states, 13 inputs, T = {steps:,}, 20 targets",
            f"{name} (timed at T = {steps // shrink:,} and scaled)",
            ours,
            shrink * seconds,
            relative_error(x, best),
            relative_error(peer_x, best),
            must=must,
            note="Errors at the peers' horizon.",
        )


def against_piqp(solver, work, problem, swept=None):
    """One solve, and a sweep of 20 weights if a term is named."""
    solver.solve(vehicle(100, varying=True))
    ours, solution = timed(lambda: solver.solve(problem))
    peer, x, solving = by_piqp(problem)
    best = by_splu(problem)[2]
    errors = relative_error(solution.x, best), relative_error(x, best)
    yield Row(work, "PIQP multistage", ours, peer, *errors, must=1)
    if swept:
        ours, _, _ = timed_sweep(solver, problem, swept, np.logspace(-3, 3, 20))
        yield Row(
            f"{work}, 20 weights",
            "the same, set up once (one solve timed, and scaled)",
            ours,
            peer + 19 * solving,
            must=2,
        )


def time_varying(solver, steps=10**4):
    work = f"12 states, 13 inputs, time-varying, T = {steps:,}"
    yield from against_piqp(solver, work, vehicle(steps, varying=True), "state")


def tracking(solver, steps=10**5):
    waypoints = np.cumsum(np.random.default_rng(0).normal(size=(steps - 1, 2)), axis=0)
    problem = lf.models.hovercraft(np.arange(2, steps + 1), waypoints, exact=False)
    work = f"Hovercraft with a waypoint at each of {steps:,} steps"
    yield from against_piqp(solver, work, problem, "miss")


def many_states(solver, states=200, steps=20):
    rng = np.random.default_rng(0)
    A, B = np.linalg.qr(rng.normal(size=(states, states)))[0], rng.normal(size=(states, 50))
    problem = lf.models.trajectory(A, B, steps, start=rng.normal(size=states), state_cost=1)
    yield from against_piqp(solver, f"{states} states, 50 inputs, T = {steps}", problem)


CASES = {
    "hovercraft": hovercraft,
    "hovercraft-misses": hovercraft_misses,
    "many-waypoints": many_waypoints,
    "twelve-states": twelve_states,
    "time-varying": time_varying,
    "tracking": tracking,
    "many-states": many_states,
}
