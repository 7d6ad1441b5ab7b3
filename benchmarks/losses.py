"""Least fuel, least peak and kinks, against Clarabel and PIQP."""

from functools import partial

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from benchmarks.harness import Row, timed, timed_sweep
from tests.convex.loss_problems import ConeProgram, cost_of, total_cost

EXCESS = "the error is the peer's excess cost"


def waypoints(steps, seed):
    rng = np.random.default_rng(seed)
    times = np.round((np.arange(1, 11) - np.append(rng.uniform(0, 0.3, 9), 0)) * steps / 10)
    return times, rng.uniform(-100, 100, (10, 2))


def by_clarabel(times, places, loss):
    """Seconds and the cost, solved in units in which a leg of the flight is of size one."""
    steps = int(times[-1])
    dt = 10 / steps
    A, B = np.eye(4) + dt * np.eye(4, k=2), dt * np.eye(4, 2, k=-2)
    target = lf.models.Target(times, places / 100, output=np.eye(2, 4))
    scaled = lf.models.trajectory(A, B, steps, targets=target, loss=loss)
    program = ConeProgram(scaled, {"input": 1 if loss == "l1" else 1 / dt})
    seconds, found = timed(lambda: program.solver(1e-8).solve())
    return seconds, 100 * dt**2 * cost_of(scaled.terms["input"], np.array(found.x[: scaled.size]))


def flights(solver, steps=10**5):
    for loss, name in ("l1", "fuel"), ("max", "peak"):
        solver.solve(lf.models.hovercraft(*waypoints(steps // 10, 1), loss=loss))
        route = waypoints(steps, 0)
        ours, solution = timed(partial(solver.solve, lf.models.hovercraft(*route, loss=loss)))
        peer, cost = by_clarabel(*route, loss)
        excess = abs(cost / solution.costs["fuel"] - 1)
        work = f"Hovercraft, least {name}, T = {steps:,}, 10 waypoints"
        yield Row(work, "Clarabel, well scaled", ours, peer, excess, must=10, note=EXCESS)


def by_piqp(y, weight):
    """On the dual, which has only bounds and is PIQP's quickest form."""
    import piqp

    D, solver = lf.ops.Differences(y.size, 2).to_sparse(), piqp.SparseSolver()
    limit = np.full(D.shape[0], weight / 2)
    solver.setup(sp.csc_matrix(D @ D.T).sorted_indices(), -D @ y, x_l=-limit, x_u=limit)
    solver.solve()
    return y - D.T @ solver.result.x


def kinks(solver, size=10**5):
    rng = np.random.default_rng(0)
    y = np.sin(20 * np.linspace(0, 1, size) ** 2) + rng.normal(scale=0.3, size=size)
    solver.solve(lf.models.smooth(y[:1000], penalty="l1"))
    # Above these weights PIQP no longer converges.
    problem, weights = lf.models.smooth(y, penalty="l1"), np.logspace(0, 4, 30)
    checked = weights[2::5].tolist()
    ours, _, kept = timed_sweep(solver, problem, "smooth", weights, keep=checked)
    runs = [timed(partial(by_piqp, y, weight)) for weight in checked]
    excess = max(
        total_cost(problem, x, {"smooth": w}) / total_cost(problem, kept[w], {"smooth": w}) - 1
        for w, (_, x) in zip(checked, runs, strict=True)
    )
    yield Row(
        f"Kinks in {size:,} samples, 30 weights",
        "PIQP for each weight, on the dual (6 timed, and scaled)",
        ours,
        len(weights) * np.mean([seconds for seconds, _ in runs]),
        excess,
        must=10,
        note=EXCESS,
    )


CASES = {"flights": flights, "kinks": kinks}
