"""`lsqfront jobs` and `lsqfront cancel`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import click

import lsqfront as lf

TIMEOUT_SECONDS = 30
_COLUMNS = "ID", "OWNER", "KIND", "STATE", "UNKNOWNS", "MIB", "AGE", "WORKED", "PROGRESS"


def _server_options(command: Callable[..., None]) -> Callable[..., None]:
    where = "Default: $LSQFRONT_ADDRESS, or 127.0.0.1:50051."
    tls = click.option("--tls", is_flag=True, help="Encrypt the connection to the server.")
    return click.option("--server", metavar="HOST:PORT", help=where)(tls(command))


@click.command()
@_server_options
@click.option("--json", "as_json", is_flag=True, help="Print the jobs as JSON.")
def jobs(server: str | None, tls: bool, as_json: bool) -> None:
    """List a server's running and waiting jobs.

    The token in LSQFRONT_TOKEN sees its own; an operator's sees all.
    """
    with lf.connect(server, tls=tls, timeout=TIMEOUT_SECONDS) as solver:
        found = solver.jobs()
    if as_json:
        click.echo(json.dumps([asdict(job, dict_factory=_json_object) for job in found]))
    elif not found:
        click.echo("No job is running or waiting.")
    else:
        rows = [_COLUMNS, *map(_row, found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@_server_options
def cancel(ids: tuple[str, ...], server: str | None, tls: bool) -> None:
    """Stop jobs that `lsqfront jobs` lists."""
    failures = []
    with lf.connect(server, tls=tls, timeout=TIMEOUT_SECONDS) as solver:
        for job_id in ids:
            try:
                solver.cancel(job_id)
            except lf.ServerError as error:  # One that has just ended must not spare the rest.
                failures.append(str(error))
            else:
                click.echo(f"Cancelled {job_id}.")
    if failures:
        raise lf.ServerError(" ".join(failures))


def _json_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no infinity or NaN, and a listed report has no x."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields
        if name != "x"
    }


def _row(job: lf.Job) -> tuple[str, ...]:
    progress = [f"{job.points_done}/{job.points or '?'} points"] if job.kind == "sweep" else []
    if (report := job.progress) is not None:
        progress += [report.stage, f"iteration {report.iteration}"]
        progress += [] if report.cost is None else [f"cost {report.cost:.6g}"]
    sizes = f"{job.unknowns:,}", f"{job.data_bytes / 2**20:.1f}"
    times = (str(timedelta(seconds=int(seconds))) for seconds in (job.age, job.worked))
    return job.id, job.owner, job.kind, job.state, *sizes, *times, ", ".join(progress)
