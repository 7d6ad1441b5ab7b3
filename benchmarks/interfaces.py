"""Features at three sizes through gRPC, asyncio and Dask, each beside `lf.local()`; new data."""

import asyncio
import math
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, unseen
from lsqfront import aio
from lsqfront.launch import running_server
from tests.dask_cluster import DaskCluster

WEIGHTS = np.geomspace(1e-2, 1e2, 20)
TINY_REPEATS = 5


def scene(side, rng):
    """A noisy image, and a mask that keeps half of it."""
    wave = np.sin(np.linspace(0, 9, side))
    return np.outer(wave, wave) + rng.normal(0, 0.1, (side, side)), rng.random((side, side)) < 0.5


def series(length, rng):
    return np.sin(np.linspace(0, 30, length)) + rng.normal(0, 0.1, length)


def raw_grid(side, rng):
    """The fit matrix, its target and the differences of an inpainting problem."""
    image, known = scene(side, rng)
    pick = sp.eye_array(side * side, format="csr")[known.ravel()]
    return pick, image[known], lf.ops.GridDifferences((side, side)).to_sparse()


def raw_problem(side, rng, **more):
    A, b, D = raw_grid(side, rng)
    return lf.Problem({"fit": lf.Term(A, b), "smooth": lf.Term(D)}, **more)


def flight(steps, rng):
    times = np.linspace(steps // 10, steps, 10).astype(int)
    return lf.models.hovercraft(times, rng.normal(size=(10, 2)))


def decay(samples, rng):
    t = np.linspace(0, 5, samples)
    return {"t": t, "y": 3 * np.exp(-0.7 * t) + 1 + rng.normal(0, 0.05, samples)}


def formula_fit(samples, rng):
    start = {"a": 1.0, "k": 1.0, "c": 0.0}
    return lf.NonlinearProblem("a*exp(-k*t) + c - y", start, data=decay(samples, rng))


def callable_fit(samples, rng):
    def residual(p, t, y):
        return p[0] * np.exp(-p[1] * t) + p[2] - y

    return lf.NonlinearProblem(residual, [1.0, 1.0, 0.0], data=decay(samples, rng))


def inpainting(side, rng):
    return lf.models.restore_image(*scene(side, rng))


def denoising(side, rng):
    return lf.models.restore_image(scene(side, rng)[0])


def smoothing(length, rng):
    return lf.models.smooth(series(length, rng))


def bounded(side, rng):
    return raw_problem(side, rng, bounds=(0, None))


SOLVE, SWEEP, CHOOSE = ("solve",), ("sweep", "smooth", WEIGHTS), ("choose", "smooth", lf.GCV())
FEATURES = {
    "inpainting": ("Inpainting {0}², 20 weights", inpainting, SWEEP, (12, 300, 1000)),
    "denoising": ("Denoising {0}², 20 weights", denoising, SWEEP, (12, 300, 1000)),
    "raw-solve": ("Raw matrices of a {0}² grid", raw_problem, SOLVE, (12, 150, 500)),
    "raw-sweep": ("Raw matrices of a {0}² grid, 20 weights", raw_problem, SWEEP, (12, 150, 400)),
    "hovercraft": ("Hovercraft, T = {0:,}", flight, SOLVE, (30, 30_000, 1_000_000)),
    "smoothing": ("Smoothing {0:,} samples, 20 weights", smoothing, SWEEP, (100, 30_000, 10**6)),
    "bounds": ("Raw matrices of a {0}² grid, x ≥ 0", bounded, SOLVE, (12, 70, 200)),
    "choose": ("Inpainting {0}², choose by GCV", inpainting, CHOOSE, (12, 150, 500)),
    "formula": ("A formula fit to {0:,} samples", formula_fit, SOLVE, (30, 30_000, 10**6)),
    "callable": ("A callable fit to {0:,} samples", callable_fit, SOLVE, (30, 30_000, 10**6)),
}


def blocking(solver):
    """A function that makes a call, and returns its x or that of a sweep's heaviest weight."""

    def ask(problem, method, *arguments):
        answer = getattr(solver, method)(problem, *arguments)
        return max(answer, key=_weight).x if method == "sweep" else answer.x

    return ask


def awaiting(solver, loop):
    """The same for an asyncio solver."""

    async def ask(problem, method, *arguments):
        answer = getattr(solver, method)(problem, *arguments)
        if method != "sweep":
            return (await answer).x
        heaviest = await anext(answer)
        async for point in answer:
            heaviest = max(heaviest, point, key=_weight)
        return heaviest.x

    return lambda *call: loop.run_until_complete(ask(*call))


def _weight(point):
    if not point.status.ok:
        raise RuntimeError(f"unsolved point: {point}")
    return point.weights["smooth"]


def other_interfaces(stack):
    """Each has a server of its own, so that none finds another's cache."""

    async def connect(address):
        return aio.connect(address)

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    cluster = stack.enter_context(DaskCluster(Path(folder)))
    cluster.start_scheduler()
    cluster.add_worker(threads=2)
    front = stack.enter_context(running_server("--scheduler", cluster.address))
    loop = stack.enter_context(asyncio.Runner()).get_loop()
    address = stack.enter_context(running_server("--workers", "1"))
    awaited = loop.run_until_complete(connect(address))
    stack.callback(lambda: loop.run_until_complete(awaited.close()))
    return {
        "local": blocking(stack.enter_context(lf.local())),
        "asyncio": awaiting(awaited, loop),
        "Dask": blocking(stack.enter_context(lf.connect(front))),
    }


def features(solver, names=tuple(FEATURES)):
    """Every problem is new. A tiny or medium one follows another of its kind, as a warm-up."""
    rng = np.random.default_rng(0)
    with ExitStack() as stack:
        interfaces = other_interfaces(stack) | {"gRPC": blocking(solver)}
        for title, build, call, sizes in map(FEATURES.get, names):
            for size, runs in zip(sizes, (TINY_REPEATS, 2, 1), strict=True):
                problems = [build(size, rng) for _ in range(runs)]
                problems = [unseen(p) if isinstance(p, lf.Problem) else p for p in problems]
                seconds, answers = {}, {}
                for name, ask in interfaces.items():
                    results = [timed(lambda: ask(p, *call)) for p in problems]  # noqa: B023
                    seconds[name], answers[name] = min(t for t, _ in results), results[-1][1]
                apart = max(relative_error(x, answers["local"]) for x in answers.values())
                note = f"asyncio {seconds['asyncio']:.3g} s, Dask {seconds['Dask']:.3g} s"
                work = title.format(size)
                yield Row(work, "`lf.local()`", seconds["gRPC"], seconds["local"], apart, note=note)


def new_data(solver, side=512, repeats=7):
    """A new b on raw matrices, beside the same solver with the b that it has just solved for."""
    rng = np.random.default_rng(0)
    A, b, D = raw_grid(side, rng)
    factor = splu((A.T @ A + D.T @ D).tocsc(), "MMD_AT_PLUS_A")

    def afresh(b):
        return lf.Problem({"fit": lf.Term(A.copy(), b), "smooth": lf.Term(D.copy())})

    problem = afresh(b)
    ways = {"`with_data`": lambda b: problem.with_data({"fit": b}), "a new `Problem`": afresh}
    with lf.local() as local:
        for where, each in (("local", local), ("gRPC", solver)):
            each.solve(problem)
            old = min(timed(partial(each.solve, problem))[0] for _ in range(repeats))
            for way, make in ways.items():
                seconds = math.inf
                for new in rng.normal(size=(repeats, b.size)):
                    taken, solution = timed(lambda: each.solve(make(new)))  # noqa: B023
                    seconds = min(seconds, taken)
                error = relative_error(solution.x, factor.solve(A.T @ new))
                work = f"Raw matrices of a {side}² grid, a new b by {way}, {where}"
                must = None if make is afresh else 1 / 1.5
                yield Row(work, "The old b again", seconds, old, error, must=must)


CASES = {"features": features, "new-data": new_data}
