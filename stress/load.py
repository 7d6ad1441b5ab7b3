"""Many clients at once, run by Locust against a server of the test's own."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

# Each client is the ordinary blocking one in a real thread, so Locust must not patch threads.
os.environ["LOCUST_SKIP_MONKEY_PATCH"] = "1"

import gevent
import numpy as np
from gevent.threadpool import ThreadPool
from locust import User, constant, task
from locust.env import Environment
from threadpoolctl import threadpool_limits

import lsqfront as lf
from lsqfront.launch import server_process
from stress import cases, monitor

# Small caches fill early, so that any later growth is a leak.
SERVER_FLAGS = ("--warm-up", "0", "--cache-mb", "64", "--upload-cache-mb", "64")
REQUEST_SECONDS = 60
HEALTH_SECONDS = 0.1
MEMORY_GROWTH = 1.1
STEADY_SECONDS = 60
"""A shorter run is mostly start-up, so its memory and health times are shown but not judged."""


class Client(User):
    """One connection, with one request under way at a time."""

    seeds = itertools.count()

    def on_start(self) -> None:
        self.random = np.random.default_rng(next(self.seeds))
        self.solver = lf.connect(self.host, timeout=REQUEST_SECONDS)
        self.thread = ThreadPool(1)
        self.small = cases.ridge(self.random, 100)

    def on_stop(self) -> None:
        self.solver.close()

    @task(8)
    def small_solve(self) -> None:
        self.request("small solve", lambda: self.small, points=1)

    @task(1)
    def upload(self) -> None:
        self.request("upload", lambda: cases.gains(self.random, 50_000), points=1)

    @task(1)
    def image_sweep(self) -> None:
        self.request("image sweep", lambda: cases.image(self.random, 192), points=8)

    def request(self, name: str, make: Callable[[], cases.Case], points: int) -> None:
        seconds, failure = self.thread.apply(self.checked, (make, points))
        self.environment.events.request.fire(
            request_type="gRPC",
            name=name,
            response_time=1000 * seconds,
            response_length=points,
            exception=failure,
        )

    def checked(self, make: Callable[[], cases.Case], count: int) -> tuple[float, Exception | None]:
        case, weights = make(), cases.random_weights(self.random, count)
        began = time.perf_counter()
        try:
            if count == 1:
                points = [self.solver.solve(case.problem, {case.term: weights[0]})]
            else:
                points = list(self.solver.sweep(case.problem, case.term, weights))
            seconds = time.perf_counter() - began
            case.check(points, weights)
        except Exception as failure:
            return time.perf_counter() - began, failure
        return seconds, None


def run(clients: int, seconds: float, workers: int, pause: float) -> list[str]:
    """Prints the figures, and returns what went wrong."""
    Client.wait_time = constant(pause)
    with (
        server_process(*SERVER_FLAGS, "--workers", str(workers)) as (address, server),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as watcher,
        threadpool_limits(1),
    ):
        watcher.submit(monitor.Readings).result()  # Its imports are done before the load begins.
        watching = watcher.submit(monitor.watch, address, server.pid, seconds)
        # Requests under way at the end may finish, so that none goes unchecked.
        locust = Environment(user_classes=[Client], host=address, stop_timeout=2 * REQUEST_SECONDS)
        runner = locust.create_local_runner()
        runner.start(clients, spawn_rate=clients)
        gevent.sleep(seconds)
        runner.quit()
        readings = watching.result()
    print(f"{clients} clients for {seconds:g} s, {workers} workers")
    failures = [f"A client broke: {error['msg']}" for error in runner.exceptions.values()]
    return failures + _report_requests(locust.stats) + _report_server(readings, seconds)


def _report_requests(stats: Any) -> list[str]:
    print(
        f"{'':12}{'requests':>9}{'failed':>7}{'points':>8}{'p50 ms':>8}{'p99 ms':>8}{'max ms':>8}"
    )
    for entry in sorted(stats.entries.values(), key=lambda entry: entry.name):
        p50, p99 = map(entry.get_response_time_percentile, (0.5, 0.99))
        print(
            f"{entry.name:12}{entry.num_requests:9}{entry.num_failures:7}"
            f"{entry.total_content_length:8}{p50:8.0f}{p99:8.0f}{entry.max_response_time:8.0f}"
        )
    failures = [f"{e.name}, {e.occurrences} times: {e.error!r}" for e in stats.errors.values()]
    return failures if stats.num_requests else ["No request finished."]


def _report_server(readings: monitor.Readings, seconds: float) -> list[str]:
    times = np.array(readings.health_seconds)
    p50, p99, worst = 1000 * np.percentile(times, [50, 99, 100])
    slow = np.count_nonzero(times > HEALTH_SECONDS)
    print(f"{times.size} health checks: p50 {p50:.1f} ms, p99 {p99:.1f} ms, max {worst:.1f} ms")
    parts = np.array_split(np.array(readings.memory_bytes) / 2**20, 5)
    memory = [np.median(part) for part in parts if part.size]
    print("Server MiB, the median of each fifth of the run:", *(f"{m:.0f}" for m in memory))
    failures = []
    if readings.health_failures:
        failures.append(f"{readings.health_failures} health checks failed.")
    if seconds >= STEADY_SECONDS and slow:
        failures.append(f"{slow} health checks took more than {1000 * HEALTH_SECONDS:.0f} ms.")
    if seconds >= STEADY_SECONDS and memory[-1] > MEMORY_GROWTH * memory[1]:
        failures.append(f"Memory grew from {memory[1]:.0f} to {memory[-1]:.0f} MiB.")
    return failures
