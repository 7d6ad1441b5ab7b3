"""`--start` and `--starts`: where a formula's search begins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import click

import lsqfront as lf
from lsqfront.cli.job import Job
from lsqfront.nonlinear import MAX_STARTS, OUT_OF_TIME, merge_starts

USUAL_STARTS = 20
"""For a start that is a range."""


@dataclass(frozen=True)
class Starts:
    values: Mapping[str, Sequence[float]]
    """Every combination is tried. A range stands here as its middle."""
    ranges: Mapping[str, Sequence[float]]
    drawn: int
    """How many more are drawn at random."""

    @property
    def first(self) -> dict[str, float]:
        return {name: values[0] for name, values in self.values.items()}

    @property
    def count(self) -> int:
        return math.prod(map(len, self.values.values())) + self.drawn

    def search(self, problem: lf.NonlinearProblem, job: Job) -> lf.Solution:
        """The lowest minimum, which lists the others, or the failure that came nearest."""
        low, high = ({name: ends[side] for name, ends in self.ranges.items()} for side in (0, 1))
        problem = replace(problem, region=(low, high))
        weights = {name or "size": weight for name, weight in job.weight}
        runs: list[dict[str, Any]] = [{"x0": x} for x in itertools.product(*self.values.values())]
        runs += [{"starts": self.drawn, "first_start": 1}] if self.drawn else []
        options: dict[str, Any] = {"tol": job.tol, "method": job.method}
        options["max_iterations"] = job.max_iterations
        deadline = monotonic() + (job.time_limit or math.inf)
        found, refusals = [], []
        with job.solver() as solver:
            for run in runs:
                left = job.time_limit and max(deadline - monotonic(), 1e-9)
                try:
                    found.append(solver.solve(problem, weights, time_limit=left, **options, **run))
                except lf.SolveError as error:
                    found.append(error.solution)
                    if OUT_OF_TIME in error.solution.message:
                        break
                except lf.ProblemError as error:  # The formula may be NaN at only this start.
                    refusals.append(error)
        if not found:
            raise refusals[0]
        return merge_starts(found, problem)


def parsed_starts(texts: Sequence[str], count: int | None) -> Starts:
    values: dict[str, list[float]] = {}
    ranges: dict[str, list[float]] = {}
    for text in texts:
        name = ""
        for item in text.split(","):
            named, _, value = item.rpartition("=")
            name = named.strip() or name
            try:
                ends = sorted(map(float, value.split(":")))
            except ValueError:
                ends = []
            if not name or len(ends) not in (1, 2) or not all(map(math.isfinite, ends)):
                raise click.UsageError(
                    f"--start takes NAME=VALUE, NAME=VALUE,VALUE or NAME=LOW:HIGH, not {text!r}."
                )
            values.setdefault(name, []).append(sum(ends) / len(ends))
            if len(ends) == 2:
                ranges[name] = ends
    listed = math.prod(map(len, values.values()))
    starts = Starts(values, ranges, max((count or USUAL_STARTS * bool(ranges)) - listed, 0))
    if starts.count > MAX_STARTS:
        raise click.UsageError(f"That makes {starts.count:,} starts; the limit is {MAX_STARTS:,}.")
    return starts
