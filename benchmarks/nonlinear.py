"""Nonlinear fits against SciPy, and against GTSAM where it is installed.

On the large problems every solver is stopped at the same published cost. SciPy is handed our
exact sparse Jacobian, which is quicker for it than differences.
"""

import time
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import lsqfront as lf
from benchmarks.harness import AGREEMENT, Row, relative_error, timed
from lsqfront_server.engine.nonlinear.formula.compiled import Formula
from tests.conftest import DATA
from tests.nonlinear import reference

SCIPY_SECONDS = 20.0


def small_fits(solver, names=tuple(reference.NIST)):
    """In this process, since SciPy is."""
    fits = [reference.nist(DATA, name) for name in names]
    runs = [(fit, start) for fit in fits for start in fit.starts]

    def total(solve):
        seconds, answers = min(
            (timed(lambda: [solve(*run) for run in runs]) for _ in range(3)), key=lambda t: t[0]
        )
        digits = [
            reference.digits(x, fit.certified) for x, (fit, _) in zip(answers, runs, strict=True)
        ]
        return seconds, np.array(digits)

    with lf.local() as local, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer_seconds, peer_digits = total(lambda fit, x: least_squares(fit.function, x).x)
        statements = {
            "formulas": lambda fit, x: fit.formula(x),
            "callables": lambda fit, x: lf.NonlinearProblem(fit.function, x),
        }
        for kind, state in statements.items():
            seconds, digits = total(lambda *run, state=state: _attempt(local, state(*run)).x)
            yield Row(
                f"NIST's {len(runs)} nonlinear fits as {kind}, in process",
                "SciPy least_squares",
                seconds,
                peer_seconds,
                10 ** -np.median(digits),
                10 ** -np.median(peer_digits),
                must=0.5,
                note=f"Median errors. Right to six digits: {sum(digits >= 6)} against "
                f"{sum(peer_digits >= 6)}.",
            )


def long_curve(solver, rows=1_000_000):
    """The formula goes to the server, and the callable stays in this process."""
    t = np.linspace(0, 10, rows)

    def model(a, k, c, middle, width):
        return a * np.exp(-k * t) + c * np.exp(-(((t - middle) / width) ** 2))

    y = model(2, 0.5, 1, 5, 1) + 0.05 * np.random.default_rng(0).standard_normal(rows)
    start = {"a": 1.0, "k": 1.0, "c": 0.5, "middle": 4.5, "width": 1.5}
    formula = "a * exp(-k * t) + c * exp(-((t - middle) / width) ** 2) - y"
    peer_seconds, peer = timed(
        lambda: least_squares(lambda p: model(*p) - y, list(start.values()), method="lm")
    )
    with lf.local() as local:
        for kind, by, problem in (
            ("formula", solver, lf.NonlinearProblem(formula, start, data={"t": t, "y": y})),
            ("callable", local, lf.NonlinearProblem(lambda p: model(**p) - y, start)),
        ):
            seconds, solution = timed(partial(by.solve, problem))
            yield Row(
                f"A curve of {rows:,} points and 5 parameters, as a {kind}",
                "SciPy least_squares, MINPACK",
                seconds,
                peer_seconds,
                relative_error(solution.x, peer.x),
                must=1,
                note=AGREEMENT,
            )


def pose_graphs(solver, names=tuple(reference.POSE_GRAPHS), cap=SCIPY_SECONDS):
    for name in names:
        problem = reference.pose_graph(DATA, name)
        # The published figures have four digits.
        target = 1.0002 * reference.POSE_GRAPHS[name]
        work = f"Pose graph {name}, {problem.size:,} unknowns"
        yield from _race(solver, work, problem, target, reference.pose_cost, _gtsam_poses, cap)


def bundle_adjustment(solver, cap=SCIPY_SECONDS):
    problem = reference.bundle_adjustment(DATA)
    work = f"Bundle adjustment, {problem.size:,} unknowns"
    target, cost = reference.BUNDLE_COST, reference.bundle_cost
    yield from _race(solver, work, problem, target, cost, _gtsam_bundle, cap)


def _attempt(solver, problem, **options):
    try:
        return solver.solve(problem, **options)
    except lf.SolveError as error:
        return error.solution


def _race(solver, work, problem, target, cost, gtsam_optimiser, cap):
    costs = []
    with lf.local() as local:
        _attempt(local, problem, max_iterations=12, progress=lambda at: costs.append(at.cost))
    steps = next(step for step, reached in enumerate(costs) if reached <= target)
    # Half the data warms the server's kernels, and leaves the real data still to be uploaded.
    half = {name: array[: len(array) // 2] for name, array in problem.data.items()}
    _attempt(solver, replace(problem, data=half), max_iterations=1)
    seconds, solution = timed(lambda: _attempt(solver, problem, max_iterations=steps))
    if cost(problem, solution.x) > target:
        raise RuntimeError(f"{work} stopped above the published cost")
    work = f"{work}, to cost {target:,.5g}"
    peer_seconds, x = _scipy(problem, target, cap)
    reached = cost(problem, x)
    note = "" if reached <= target else f"SciPy was stopped at cost {reached:,.5g}."
    yield Row(
        work,
        "SciPy least_squares, exact sparse Jacobian",
        seconds,
        peer_seconds,
        must=10,
        note=note,
    )
    if find_spec("gtsam"):
        peer_seconds, reached = _gtsam(*gtsam_optimiser(problem), target, cap)
        note = "" if reached <= target else f"GTSAM was stopped at cost {reached:,.5g}."
        yield Row(work, "GTSAM, graph already built", seconds, peer_seconds, note=note)


def _scipy(problem, target, cap):
    """Every pose is left free, which suits LSMR better than fixing one."""
    formula, began = Formula(problem, 1 << 32), time.perf_counter()

    def stop(intermediate_result):
        if 2 * intermediate_result.cost <= target or time.perf_counter() - began > cap:
            raise StopIteration

    result = least_squares(
        lambda x: formula.residuals(x[None])[0],
        problem.flat_start,
        formula.jacobian,
        x_scale="jac",
        ftol=1e-14,
        xtol=1e-14,
        callback=stop,
    )
    return time.perf_counter() - began, result.x


def _gtsam(kind, arguments, target, cap):
    began = time.perf_counter()
    optimiser = kind(*arguments)
    with suppress(RuntimeError):
        while 2 * optimiser.error() > target and time.perf_counter() - began < cap:
            optimiser.iterate()
    return time.perf_counter() - began, 2 * optimiser.error()


def _gtsam_poses(problem):
    import gtsam

    graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    names = ("i", "j", "dx", "dy", "turn", "turn_weight", "shift_weight")
    for i, j, *motion, turn, shift in zip(*(problem.data[name] for name in names), strict=True):
        # The factor compares 3 × 3 pose matrices, column by column.
        noise = gtsam.noiseModel.Diagonal.Precisions([turn**2 / 8] * 6 + [shift**2] * 3)
        graph.add(gtsam.FrobeniusBetweenFactorPose2(int(i), int(j), gtsam.Pose2(*motion), noise))
    graph.add(gtsam.PriorFactorPose2(0, gtsam.Pose2(), gtsam.noiseModel.Unit.Create(3)))
    for key, pose in enumerate(problem.start["pose"]):
        values.insert(key, gtsam.Pose2(*pose))
    return gtsam.GaussNewtonOptimizer, (graph, values)


def _gtsam_bundle(problem):
    import gtsam

    graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    cameras, points = problem.start["cameras"], problem.start["points"]
    noise, order = gtsam.noiseModel.Unit.Create(2), gtsam.Ordering()
    for camera, point, u, v in zip(*problem.data.values(), strict=True):
        keys = int(camera), len(cameras) + int(point)
        graph.add(gtsam.GeneralSFMFactorCal3Bundler(np.array([u, -v]), noise, *keys))
    for key, point in enumerate(points, len(cameras)):
        values.insertPoint3(key, point)
        order.push_back(key)
    for key, camera in enumerate(cameras):
        # GTSAM's cameras look along +z, and store the pose from camera to world.
        back = Rotation.from_rotvec(camera[:3].copy()).as_matrix().T
        pose = gtsam.Pose3(gtsam.Rot3(back * [1, -1, -1]), -back @ camera[3:6])
        values.insert(
            key, gtsam.PinholeCameraCal3Bundler(pose, gtsam.Cal3Bundler(*camera[6:], 0, 0))
        )
        order.push_back(key)
    settings = gtsam.LevenbergMarquardtParams.CeresDefaults()
    settings.setOrdering(order)
    return gtsam.LevenbergMarquardtOptimizer, (graph, values, settings)


CASES = {
    "nist": small_fits,
    "long-curve": long_curve,
    "pose-graphs": pose_graphs,
    "bundle-adjustment": bundle_adjustment,
}
