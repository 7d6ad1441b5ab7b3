"""Injects one fault into each of many sweeps, and requires every point once and right.

A fault counts only with evidence that it broke the sweep, such as a retry or a second upload.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import psutil

import lsqfront as lf
from lsqfront.launch import server_process
from lsqfront.requests import Axis, SweepRequest
from stress import cases
from stress.metrics import Metrics
from stress.proxy import Proxy

UNKNOWNS = 100_000
POINTS = 40
"""Together more than the buffers on the way hold, so the worker is still busy at the fault."""
UPLOAD_BYTES, POINT_BYTES = 16 * UNKNOWNS, 8 * UNKNOWNS
SWEEP_SECONDS = 90
SPARE_ATTEMPTS = 5
# There is room for two problems' uploads, and a worker keeps only its last problem.
SERVER_FLAGS = ("--workers", "1", "--warm-up", "0", "--max-upload-mb", "4", "--cache-mb", "1")


class Server(ExitStack):
    """A server that can be harmed and started again."""

    def start(self) -> None:
        self.close()
        self._metrics = Metrics()
        launch = server_process(*SERVER_FLAGS, "--drain", "0", "--metrics", self._metrics.address)
        self.address, self.process = self.enter_context(launch)
        self.port = int(self.address.rpartition(":")[2])

    def kill_workers(self) -> None:
        for worker in psutil.Process(self.process.pid).children():
            worker.kill()

    def retries(self) -> float:
        return self._metrics.counter("retries")


class Trial:
    """One sweep through a proxy. Each fault's method says whether the fault broke the sweep."""

    def __init__(
        self, server: Server, proxy: Proxy, solver: lf.Solver, random: np.random.Generator
    ) -> None:
        self._server, self._proxy, self._solver, self._random = server, proxy, solver, random
        self._case = cases.gains(random, UNKNOWNS)
        self._weights = cases.random_weights(random, POINTS)
        self._request = SweepRequest(self._case.problem, (Axis(self._case.term, self._weights),))

    def kill(self) -> bool:
        before = self._server.retries()
        self._sweep_with(self._server.kill_workers)
        return self._server.retries() > before

    def restart(self) -> bool:
        stop = self._server.process.kill if self._coin() else self._server.process.terminate

        def fault() -> None:
            self._proxy.target = None
            stop()
            self._server.process.wait()
            self._server.start()
            self._proxy.target = self._server.port

        self._sweep_with(fault)
        return self._uploaded_again()

    def cut(self) -> bool:
        if self._coin():
            self._sweep_with(self._proxy.cut)
        else:
            midway = int(self._random.uniform(0.01, 1) * UPLOAD_BYTES)
            self._proxy.after("up", midway, self._proxy.cut)
            self._case.check(self._solver.run(self._request), self._weights)
        return self._proxy.connections > 1

    def cancel(self) -> bool:
        with closing(self._solver.run(self._request)) as sweep:
            first = list(itertools.islice(sweep, int(self._random.integers(1, POINTS // 2))))
        was_cut_short = self._proxy.bytes["down"] < POINTS * POINT_BYTES
        rest = replace(self._request, delivered=[[p.weights[self._case.term]] for p in first])
        self._case.check(itertools.chain(first, self._solver.run(rest)), self._weights)
        return was_cut_short

    def evict(self) -> bool:
        """A call holds on to its arrays, so they are pushed out while the client reconnects."""

        def fault() -> None:
            self._proxy.target = None
            self._proxy.cut()
            with lf.connect(self._server.address, timeout=SWEEP_SECONDS) as rival:
                for _ in range(3):
                    rival.solve(cases.gains(self._random, UNKNOWNS).problem)
            self._proxy.target = self._server.port

        self._sweep_with(fault)
        return self._uploaded_again()

    def _sweep_with(self, fault: Callable[[], None]) -> None:
        self._proxy.after("down", int(self._random.uniform(0.1, POINTS / 2) * POINT_BYTES), fault)
        self._case.check(self._solver.run(self._request), self._weights)

    def _uploaded_again(self) -> bool:
        return self._proxy.bytes["up"] > 1.4 * UPLOAD_BYTES

    def _coin(self) -> bool:
        return bool(self._random.integers(2))


def run(kinds: Sequence[str], each: int, seed: int) -> list[str]:
    """Prints the figures, and returns what went wrong."""
    failures, random = [], np.random.default_rng(seed)
    print(f"{'':8}{'faults':>7}{'missed':>7}{'failed':>7}{'points':>7}{'seconds':>8}")
    with Server() as server:
        server.start()
        for kind in kinds:
            began, landed, missed, failed = time.monotonic(), 0, 0, 0
            while landed + failed < each and missed < each + SPARE_ATTEMPTS:
                try:
                    has_landed = _try(kind, server, random)
                    landed, missed = landed + has_landed, missed + (not has_landed)
                except Exception as error:
                    failed += 1
                    failures.append(f"{kind}: {error!r}")
            if landed + failed < each:
                failures.append(f"{kind}: only {landed} of {each} faults broke their sweep.")
            points, seconds = POINTS * (landed + missed), time.monotonic() - began
            print(f"{kind:8}{landed:7}{missed:7}{failed:7}{points:7}{seconds:8.0f}", flush=True)
    return failures


def _try(kind: str, server: Server, random: np.random.Generator) -> bool:
    with Proxy(server.port) as proxy, lf.connect(proxy.address, timeout=SWEEP_SECONDS) as solver:
        return getattr(Trial(server, proxy, solver, random), kind)()
