"""What every solving command does with its problem: solve, sweep or choose, here or remotely."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli import summary
from lsqfront.cli.arguments import PICTURES, Output, bundle, named_number, rule, weight_list
from lsqfront.cli.progress import showing
from lsqfront.requests import AnyProblem
from lsqfront.rules import Rule


@dataclass(frozen=True)
class Outcome:
    solution: lf.Solution | None
    """None after a sweep whose curve has no knee."""
    front: lf.Front | None = None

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
    tol: float
    method: str | None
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
        **options: Any,
    ) -> Outcome:
        """Finds and writes the front of `term` if that was asked for, then finds one answer."""
        given = {name or term: value for name, value in self.weight}
        if term in given and self.choose is not None:
            raise click.UsageError(f"Give {term!r} either a --weight or a rule to --choose by.")
        fixed = {name: value for name, value in given.items() if name != term}
        accuracy: dict[str, Any] = {"tol": self.tol, "method": self.method}
        front = None
        with self.solver() as solver:
            if sweep or self.sweeps:
                previews = bool(self.report or self.save)
                with _stopping_at_once():
                    points = solver.sweep(problem, term, self.weights, fixed, previews, **accuracy)
                    front = followed(points, term)
                self._write(front)
            chosen = None if term in given else self.choose or usual_rule
            if front is not None and term not in given and chosen is None:
                if front.knee is None:
                    return Outcome(None, front)
                given = dict(front.knee.weights)
            with _stopping_at_once(), showing("Solving") as update:
                options |= accuracy | {"progress": lambda report: update(report.stage, 0)}
                try:
                    if chosen is None:
                        return Outcome(solver.solve(problem, given, **options), front)
                    return Outcome(solver.choose(problem, term, chosen, fixed, **options), front)
                except lf.SolveError as error:
                    failure = error
        summary.show(failure.solution, front, {}, self.as_json)
        raise failure

    def finish(self, outcome: Outcome, details: Mapping[str, Any] | None = None) -> None:
        """Prints the summary, and fails if any point of the sweep did."""
        summary.show(outcome.solution, outcome.front, details or {}, self.as_json)
        points = outcome.front.points if outcome.front is not None else ()
        if failed := sum(not point.status.ok for point in points):
            raise click.ClickException(f"{failed} of {len(points)} points are not solved.")

    def _write(self, front: lf.Front) -> None:
        for path in self.curve:
            (front.to_csv if path.suffix.lower() == ".csv" else front.plot)(path)
        if self.report:
            front.report(self.report)
        if self.save:
            front.save(self.save)


def followed(sweep: lf.Sweep, term: str) -> lf.Front:
    """The sweep's front, with progress shown as its points arrive."""
    with sweep, showing("Sweeping", sweep.count) as update:
        for point in sweep:
            update(f"{term} = {point.weights[term]:.3g}", 1)
        return sweep.front()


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


job_options = bundle(
    "job",
    Job,
    [
        click.option(
            "--weight",
            type=named_number,
            multiple=True,
            metavar="[TERM=]W",
            help="Fix the trade-off weight, or that of a named term. Repeatable.",
        ),
        click.option(
            "--weights",
            type=weight_list,
            metavar="LIST",
            help="Sweep these weights: 0,0.1,inf or FIRST:LAST:COUNT.",
        ),
        click.option(
            "--choose",
            type=rule,
            metavar="RULE",
            help="Pick the weight by knee, gcv, noise=SIGMA or budget:TERM=COST.",
        ),
        click.option(
            "--curve",
            type=Output(".csv", *PICTURES),
            multiple=True,
            help="Sweep, and write the trade-off curve: .csv, .png, .svg or .pdf. Repeatable.",
        ),
        click.option("--report", type=Output(".html"), help="Sweep, and write an HTML report."),
        click.option("--save", type=Output(".npz"), help="Sweep, and save the front for lf.load."),
        click.option("--tol", default=1e-8, show_default=True, help="Relative error allowed in x."),
        click.option("--method", help="Force a method, such as cholesky or lsqr."),
        click.option("--server", metavar="HOST:PORT", help="Solve on this server."),
        click.option("--tls", is_flag=True, help="Encrypt the connection to the server."),
        click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON."),
    ],
)
