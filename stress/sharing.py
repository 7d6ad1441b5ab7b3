"""One token sends endless, huge and abandoned jobs, while another does ordinary work."""

from __future__ import annotations

import multiprocessing
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import lsqfront as lf
from lsqfront.launch import server_process
from stress import cases
from stress.metrics import Metrics

GREEDY, MODEST = "greedy", "modest"
SERVER_FLAGS = ("--max-upload-mb", "128", "--memory-mb", "1000")
SMALL_P99_SECONDS = 0.1
STEADY_SECONDS = 60
"""A shorter run is mostly start-up, so its times are shown but not judged."""
PAUSE_SECONDS = 0.02
"""Between small solves. With none, the quick ones would drown the few that wait."""
ENDLESS = {"method": "gauss-newton", "max_iterations": 10**12}


class Greedy:
    """Each method makes one request, and each has threads that call it over and over."""

    def __init__(self) -> None:
        self.abandoned: list[lf.Sweep] = []
        self._random = np.random.default_rng(0)
        one = lf.ops.Identity(1)
        self._many_parts = lf.Problem({f"term {i}": lf.Term(one, [i]) for i in range(10_000)})

    def endless(self, solver: lf.Solver, size: int = 1) -> None:
        """Newton's method goes from 0 to 1 and back for ever on this cubic."""
        solver.solve(lf.NonlinearProblem("a**3 - 2*a + 2", {"a": np.zeros(size)}), **ENDLESS)

    def endless_and_large(self, solver: lf.Solver) -> None:
        self.endless(solver, 100_000)

    def long_sweep(self, solver: lf.Solver) -> None:
        problem = lf.models.smooth(self._random.normal(size=900))
        for _ in solver.sweep(problem, "smooth", np.arange(1.0, 100_000), solutions=False):
            pass

    def huge(self, solver: lf.Solver) -> None:
        side = self._random.choice([1500, 2500, 3500])
        image = self._random.normal(size=(side, side))
        solver.solve(lf.models.restore_image(image).extended(bounds=(0, None)))

    def many_parts(self, solver: lf.Solver) -> None:
        solver.solve(self._many_parts)

    def abandoned_sweep(self, solver: lf.Solver) -> None:
        problem = cases.gains(self._random, 1_000_000).problem
        self.abandoned.append(sweep := solver.sweep(problem, "size", np.arange(1.0, 100)))
        next(sweep)

    def abandoned_function(self, solver: lf.Solver) -> None:
        solver.solve(lf.NonlinearProblem(lambda p: threading.Event().wait(20) + p, [1.0]))


def _misbehave(address: str, seconds: float) -> Counter[str]:
    """Returns how the requests ended, by kind."""
    warnings.simplefilter("ignore")
    greedy, end = Greedy(), time.monotonic() + seconds
    outcomes: Counter[str] = Counter()

    def repeat(request: Callable[[lf.Solver], None], timeout: float | None) -> None:
        solver = lf.connect(address, token=GREEDY, timeout=timeout)
        while time.monotonic() < end:
            outcomes[f"{request.__name__}: sent"] += 1
            try:
                request(solver)
            except (TimeoutError, lf.SolveError, lf.ServerError) as error:
                outcomes[f"{request.__name__}: {type(error).__name__}"] += 1

    plan = [(greedy.endless, timeout) for timeout in (0.3, 2, 40, 40)]
    plan += [(greedy.endless_and_large, 10), (greedy.long_sweep, 5), (greedy.many_parts, 2)]
    plan += [(greedy.huge, 3), (greedy.huge, 30), (greedy.abandoned_function, 30)]
    plan += [(greedy.abandoned_sweep, None)]
    for step in plan:
        threading.Thread(target=repeat, args=step, daemon=True).start()
    time.sleep(seconds)
    return outcomes.copy()


def _work(
    address: str, end: float, make: Callable[..., cases.Case], size: int, points: int
) -> list[float]:
    """The seconds of each request. Each has new data, and is checked."""
    random, times = np.random.default_rng(size), []
    with lf.connect(address, token=MODEST, timeout=60) as solver:
        while time.monotonic() < end:
            case, weights = make(random, size), cases.random_weights(random, points)
            began = time.perf_counter()
            if points == 1:
                found = [solver.solve(case.problem, {case.term: weights[0]})]
            else:
                found = list(solver.sweep(case.problem, case.term, weights))
            times.append(time.perf_counter() - began)
            case.check(found, weights)
            time.sleep(PAUSE_SECONDS if points == 1 else random.uniform(0, 4))
    return times


def run(seconds: float, workers: int) -> list[str]:
    """Prints the figures, and returns what went wrong."""
    metrics = Metrics()
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens")
        tokens.write_text(f"{GREEDY}\n{MODEST}\n")
        flags = "--token-file", str(tokens), "--workers", str(workers), "--metrics", metrics.address
        with (
            server_process(*SERVER_FLAGS, *flags, "--drain", "0") as (address, _),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ThreadPoolExecutor(2) as threads,
            threadpool_limits(1),
        ):
            process.submit(_misbehave, address, 0).result()  # Its imports are done first.
            misbehaving, end = (
                process.submit(_misbehave, address, seconds),
                time.monotonic() + seconds,
            )
            working = {
                "small solves": threads.submit(_work, address, end, cases.ridge, 100, 1),
                "sweeps": threads.submit(_work, address, end, cases.image, 512, 8),
            }
            failures = [
                f"The {name}: {w.exception()!r}" for name, w in working.items() if w.exception()
            ]
            outcomes = misbehaving.result()
            counts = {name: metrics.counter(name) for name in ("preemptions", "worker_restarts")}
    print(
        f"{seconds:g} s, {workers} workers;", ", ".join(f"{n:.0f} {k}" for k, n in counts.items())
    )
    print(
        "The greedy token's requests:",
        *(f"{k} {n}" for k, n in sorted(outcomes.items())),
        sep="\n  ",
    )
    for name, work in working.items():
        if work.exception() is None:
            p50, p99, worst = 1000 * np.percentile(times := work.result(), [50, 99, 100])
            print(f"{len(times)} {name}: p50 {p50:.0f} ms, p99 {p99:.0f} ms, max {worst:.0f} ms")
            if (
                name == "small solves"
                and seconds >= STEADY_SECONDS
                and p99 > 1000 * SMALL_P99_SECONDS
            ):
                failures.append(f"The small solves have a p99 of {p99:.0f} ms.")
    return failures
