"""Several inputs on one solver, each with its own outputs and its own success or failure."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

import lsqfront as lf
from lsqfront.cli import summary
from lsqfront.cli.job import Job, Outcome
from lsqfront.cli.progress import showing
from lsqfront.output import failures_naming, require_writable


@dataclass(frozen=True)
class Item:
    source: Path
    output: Path | None
    job: Job

    def outputs(self) -> Iterator[Path]:
        return filter(None, (self.output, *self.job.curve, self.job.report, self.job.save))


Work = Callable[[Item, lf.Solver], tuple[Outcome, dict[str, Any]]]
"""Solves one item and writes its output, if it is solved. Also gives the summary's details."""


def items(sources: Sequence[Path], outputs: Sequence[Path | None], job: Job) -> list[Item]:
    """Each file of a sweep gets its input's name in front."""

    def own(source: Path) -> Job:
        def named(path: Path) -> Path:
            return path.with_name(f"{source.stem}-{path.name}")

        report, save = job.report and named(job.report), job.save and named(job.save)
        return replace(job, curve=tuple(map(named, job.curve)), report=report, save=save)

    return [Item(s, output, own(s)) for s, output in zip(sources, outputs, strict=True)]


def prepare(batch: Sequence[Item], other_inputs: Sequence[Path]) -> None:
    """Makes the folder, unless an output would replace an input or another output."""
    inputs = [*other_inputs, *(item.source for item in batch)]
    taken = {_identity(path): f"the input {path}" for path in inputs}
    for item in batch:
        for path in item.outputs():
            if (key := _identity(path)) in taken:
                raise click.UsageError(
                    f"{path}, for {item.source}, would replace {taken[key]}. "
                    "Name another folder, or rename the input."
                )
            taken[key] = f"the output for {item.source}"
    if (first := batch[0].output) and not batch[0].job.explain:
        try:
            with failures_naming(first.parent):
                first.parent.mkdir(parents=True, exist_ok=True)
            require_writable(first)
        except OSError as error:
            raise click.UsageError(str(error)) from None


def run(batch: Sequence[Item], work: Work, term: str) -> None:
    """Prints one summary, and exits with the highest code that any input would have had alone."""
    job = batch[0].job
    records: list[dict[str, Any]] = []
    with job.solver() as solver, showing("Files", len(batch)) as line:
        for item in batch:
            records.append(_record(item, work, solver, is_first=not records))
            line.arrived(item.source.name)
    failed = sum(record["exit_code"] != 0 for record in records)
    rows = {
        record["input"]: {
            "status": record["status"],
            f"weight of {term}": record.get("weights", {}).get(term, ""),
            "output": record["output"] or "",
        }
        for record in records
    }
    listed = {"files": records} if job.as_json else {"file": rows}
    summary.show(None, None, listed | {"failed": failed}, job.as_json)
    raise click.exceptions.Exit(max(record["exit_code"] for record in records))


def _record(item: Item, work: Work, solver: lf.Solver, is_first: bool) -> dict[str, Any]:
    record: dict[str, Any] = {"input": str(item.source), "output": None, "exit_code": 0}
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome, details = work(item, solver)
            record |= summary.json_record(outcome.answer()) | details
            if item.output and not outcome.is_unsolved:
                record["output"] = str(item.output)
            item.job.require_solved(outcome)
        except click.UsageError:
            raise
        except (ValueError, click.ClickException, RuntimeError, OSError, MemoryError) as error:
            if is_first and isinstance(error, ConnectionError):
                raise  # Each of the others would wait for the same server.
            message = str(error) or type(error).__name__
            record.setdefault("status", "ERROR")
            record |= {"message": message, "exit_code": 2 if isinstance(error, ValueError) else 1}
            _remark("Error", item.source, message)
    for warning in caught:
        _remark("Warning", item.source, str(warning.message))
    return record


def _remark(kind: str, source: Path, message: str) -> None:
    subject = "" if message.startswith(str(source)) else f"{source}: "
    # The progress display stands in for sys.stderr while it shows.
    print(f"{kind}: {subject}{message}", file=sys.stderr)


def _identity(path: Path) -> object:
    """The same for links to one file, and for new names that some file systems take for one."""
    if not path.exists():
        return str(path.resolve()).casefold()
    facts = path.stat()
    return facts.st_dev, facts.st_ino
