"""What every solving command does with its problem: solve, sweep or choose, here or remotely."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn

import click

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli import summary
from lsqfront.cli.progress import showing
from lsqfront.cli.sweeping import extended, followed
from lsqfront.requests import AnyProblem
from lsqfront.rules import Rule


@dataclass(frozen=True)
class Outcome:
    solution: lf.Solution | None
    """None after a sweep whose curve has no knee."""
    front: lf.Front | None = None
    is_picked: bool = False
    """Whether a weight or a rule named the solution. If not, a sweep answers with its knee."""

    @property
    def is_unsolved(self) -> bool:
        return self.solution is not None and not self.solution.status.ok

    def answer(self) -> lf.Solution:
        """The solution, for a command that has been asked to write it."""
        if self.solution is None:
            raise click.ClickException(
                "The curve has no knee, so there is no one answer to write. "
                "Pick a point with --weight or --choose."
            )
        return self.solution


@dataclass(frozen=True)
class Job:
    weight: tuple[tuple[str | None, float], ...]
    weights: Array | None
    choose: Rule | None
    curve: tuple[Path, ...]
    report: Path | None
    save: Path | None
    tol: float | None
    method: str | None
    explain: bool
    time_limit: float | None
    max_iterations: int | None
    server: str | None
    tls: bool
    as_json: bool

    @property
    def sweeps(self) -> bool:
        return self.weights is not None or bool(self.curve or self.report or self.save)

    @property
    def trades_off(self) -> bool:
        """Whether any option speaks of the command's own trade-off weight."""
        return self.sweeps or self.choose is not None or None in dict(self.weight)

    def plotting(self, plot: Path | None) -> Job:
        """This job, also drawing its curve to `plot`."""
        return replace(self, curve=(*self.curve, plot)) if plot else self

    def solver(self) -> lf.Solver:
        return lf.connect(self.server, tls=self.tls) if self.server else lf.local()

    def run(
        self,
        problem: AnyProblem,
        term: str,
        usual_rule: Rule | None = None,
        sweep: bool = False,
        axes: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Outcome:
        """Finds one answer and, if that was asked for, finds and writes the front of `term`.

        `axes` holds the `positions` and `labels` of the report.
        """
        with self.solver() as solver:
            outcome = self.attempt(solver, problem, term, usual_rule, sweep, axes, **options)
        if outcome.is_unsolved:
            self.finish(outcome)
        return outcome

    def attempt(
        self,
        solver: lf.Solver,
        problem: AnyProblem,
        term: str,
        usual_rule: Rule | None = None,
        sweep: bool = False,
        axes: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Outcome:
        """As `run`, but it neither prints nor fails if the answer is not solved."""
        given = {name or term: value for name, value in self.weight}
        if term in given and self.choose is not None:
            raise click.UsageError(f"Give {term!r} either a --weight or a rule to --choose by.")
        rule = None if term in given else self.choose or usual_rule
        sweeps = sweep or self.sweeps
        if self.explain:
            self._explain(solver, problem, given, sweeps or rule is not None, options)
        solution, front = None, None
        with _stopping_at_once():
            work = _Work(self, solver, problem, term, given)
            # The answer comes first, so that a time limit cuts the curve short and not that.
            if term in given or rule is not None or not sweeps:
                solution = work.answer(given, rule, options)
            is_late = solution is not None and not solution.status.ok and work.time_left <= 0
            if sweeps and not is_late:
                front = work.front(solution)
            if solution is None and front is not None and front.knee is not None:
                solution = work.answer(front.knee.weights, None, options)
        outcome = Outcome(solution, front, is_picked=term in given or rule is not None)
        if front is not None:
            self._write(front, None if outcome.is_unsolved else solution, axes or {})
        return outcome

    def finish(self, outcome: Outcome, details: Mapping[str, Any] | None = None) -> None:
        """Prints the summary, and fails if the answer or any point of the sweep did."""
        suggests_rule = not (outcome.is_picked or outcome.is_unsolved)
        summary.show(outcome.solution, outcome.front, details or {}, self.as_json, suggests_rule)
        self.require_solved(outcome)

    def require_solved(self, outcome: Outcome) -> None:
        if outcome.is_unsolved:
            raise click.ClickException(self._failure(outcome.answer()))
        points = outcome.front.points if outcome.front is not None else ()
        if failed := [point for point in points if not point.status.ok]:
            count = f"{len(failed)} of {len(points)} points are not solved."
            raise click.ClickException(f"{count} {self._failure(failed[0])}")

    def _explain(
        self,
        solver: lf.Solver,
        problem: AnyProblem,
        weights: Mapping[str, float],
        sweep: bool,
        options: Mapping[str, Any],
    ) -> NoReturn:
        """Ends the command, which has no answer to write."""
        options = {**options, "tol": self.tol, "method": self.method}
        explanation = solver.explain(problem, weights, sweep=sweep, **options)
        summary.show_explanation(explanation, self.as_json)
        raise SystemExit(0)  # A batch would take click's own Exit for one file's failure.

    def _failure(self, solution: lf.Solution) -> str:
        """The solver's message, with its options under their names on the command line."""
        text = str(lf.SolveError(solution))
        if self.time_limit is not None:
            text = text.replace("time_limit", f"--time-limit {self.time_limit:g}")
        count = "" if self.max_iterations is None else f" {self.max_iterations}"
        return text.replace("max_iterations", f"--max-iterations{count}")

    def _write(self, front: lf.Front, at: lf.Solution | None, axes: Mapping[str, Any]) -> None:
        for path in self.curve:
            if path.suffix.lower() == ".csv":
                front.to_csv(path)
            else:
                front.plot(path, at)
        if self.report:
            front.report(self.report, at, **axes)
        if self.save:
            front.save(self.save)


class _Work:
    """The calls that one command makes to its solver, which share one time limit."""

    def __init__(
        self,
        job: Job,
        solver: lf.Solver,
        problem: AnyProblem,
        term: str,
        given: Mapping[str, float],
    ) -> None:
        self._job, self._solver, self._problem, self._term = job, solver, problem, term
        self._fixed = {name: value for name, value in given.items() if name != term}
        self._deadline = monotonic() + (job.time_limit or math.inf)

    @property
    def time_left(self) -> float:
        return self._deadline - monotonic()

    def answer(
        self, weights: Mapping[str, float], rule: Rule | None, options: Mapping[str, Any]
    ) -> lf.Solution:
        """The solution, whatever its status."""
        with showing("Solving" if rule is None else "Choosing") as line:
            options = {**options, **self._options(), "progress": line.on_progress}
            try:
                if rule is None:
                    return self._solver.solve(self._problem, weights, **options)
                return self._solver.choose(self._problem, self._term, rule, self._fixed, **options)
            except lf.SolveError as error:
                return error.solution

    def front(self, chosen: lf.Solution | None) -> lf.Front:
        front = self._swept(self._job.weights)
        if self._job.weights is not None or chosen is None or not chosen.status.ok:
            return front
        return extended(front, chosen.weights[self._term], self._swept)

    def _swept(self, weights: Array | None) -> lf.Front:
        options = {"fixed": self._fixed, "solutions": bool(self._job.report or self._job.save)}
        return followed(
            self._solver, self._problem, self._term, weights, **options, **self._options()
        )

    def _options(self) -> dict[str, Any]:
        job = self._job
        # With no time left the solver is still asked, so that it says LIMIT in its own words.
        seconds = None if job.time_limit is None else max(self.time_left, 1e-9)
        limits = {"time_limit": seconds, "max_iterations": job.max_iterations}
        return {"tol": job.tol, "method": job.method, **limits}


@contextmanager
def _stopping_at_once() -> Iterator[None]:
    """Lets Ctrl-C end the process, since Python would wait for a factorisation to return.

    No file is open for writing meanwhile, and a server cancels work whose client has gone.
    """
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
