"""Measures a worker's peak under `--memory-mb`, for jobs that fit and jobs that cannot.

One worker takes every job in turn, so what it keeps of earlier ones counts too.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

import lsqfront as lf
from lsqfront.launch import server_process
from lsqfront.requests import AnyProblem
from stress.memory_cases import CASES

KINDS = {name.split(",")[0] for name in CASES}
MEMORY_MB = 300
FOLLOW_SECONDS, LOADING_SECONDS = 30, 8
LATER_LIBRARIES_MB = 40
"""Beyond those of a warm worker: rarer kernels, and the buffers of BLAS once they are written."""


class Workers:
    """The processes of a server with one worker, and the one for small jobs."""

    def __init__(self, pid: int) -> None:
        self._server = psutil.Process(pid)
        self.idle_mb = {
            child.pid: _status_mb(child.pid, "VmRSS") for child in self._server.children()
        }
        self._peak_mb, self._lock = 0.0, threading.Lock()
        self.replaced = self._awaited = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def take_peak_mb(self) -> float:
        """The highest since the last call, less the idle size."""
        with self._lock:
            self._read_peaks()
            peak, self._peak_mb = self._peak_mb, 0.0
            for child in self._server.children():
                with suppress(OSError):
                    Path(f"/proc/{child.pid}/clear_refs").write_text("5")
        return peak

    def await_replacement(self) -> None:
        """Lets a new worker load its kernels, so that its peaks compare with the others."""
        time.sleep(0.1)
        if self.replaced > self._awaited:
            self._awaited = self.replaced
            time.sleep(LOADING_SECONDS)

    def _watch(self) -> None:
        """A worker that is replaced after a job takes its record with it."""
        with suppress(psutil.NoSuchProcess):
            while True:
                with self._lock:
                    self._read_peaks()
                time.sleep(0.005)

    def _read_peaks(self) -> None:
        warm = max(self.idle_mb.values())
        for child in self._server.children():
            if child.pid not in self.idle_mb:
                self.idle_mb[child.pid] = warm
                self.replaced += 1
            with suppress(OSError, ValueError):
                peak = _status_mb(child.pid, "VmHWM") - self.idle_mb[child.pid]
                self._peak_mb = max(self._peak_mb, peak)


@contextmanager
def limited_server(memory_mb: int, warm_up: int = 600) -> Iterator[tuple[lf.Solver, Workers]]:
    flags = "--workers", "1", "--memory-mb", str(memory_mb), "--warm-up", str(warm_up)
    with server_process(*flags) as (address, server), lf.connect(address) as solver:
        yield solver, Workers(server.pid)


def outcome(solver: lf.Solver, problem: AnyProblem, **options: Any) -> lf.Solution:
    try:
        return solver.solve(problem, None, **({"tol": 1e-6} | options))
    except lf.SolveError as failure:
        return failure.solution


def needed_mb(solution: lf.Solution) -> int:
    """The estimate in a `LIMIT` that names the setting; 0 for any other outcome."""
    found = re.search(r"(\d+) MiB.*--memory-mb", solution.message)
    return int(found[1]) if found and solution.status is lf.Status.LIMIT else 0


def run(names: Collection[str], follow: bool) -> list[str]:
    failures = []
    with limited_server(MEMORY_MB) as (solver, workers):
        print(f"An idle worker holds {max(workers.idle_mb.values()):.0f} MiB.")
        print("| Problem | Size | Status | Peak, MiB | Seconds | Estimate, MiB |")
        print("|---|--:|---|--:|--:|---|")
        for name in (name for name in CASES if name.split(",")[0] in names):
            case = CASES[name]
            for size, should_fit in zip(case.sizes, (True, False), strict=True):
                problem, began = case.build(size), time.monotonic()
                solution = outcome(solver, problem, tol=case.tol)
                seconds, peak = time.monotonic() - began, workers.take_peak_mb()
                workers.await_replacement()
                needed = needed_mb(solution)
                estimate = str(needed or "")
                if needed and follow:
                    estimate += _at_estimate(needed, problem, case.tol)
                cells = name, f"{size:,}", solution.status.name, f"{peak:.0f}", f"{seconds:.1f}"
                print("|", " | ".join([*cells, estimate]), "|", flush=True)
                if peak > MEMORY_MB + LATER_LIBRARIES_MB:
                    failures.append(f"{name} at {size:,} took {peak:.0f} MiB.")
                if not (solution.status.ok if should_fit else needed > MEMORY_MB):
                    failures.append(f"{name} at {size:,}: {solution.status} {solution.message}")
        print(f"The worker was replaced {workers.replaced} times.")
    return failures


def _at_estimate(memory_mb: int, problem: AnyProblem, tol: float) -> str:
    with limited_server(memory_mb) as (solver, workers):
        solution = outcome(solver, problem, tol=tol, time_limit=FOLLOW_SECONDS)
        status = "out of time" if "time_limit" in solution.message else solution.status.name
        return f": {status} in {workers.take_peak_mb():.0f}"


def _status_mb(pid: int, field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 1024
