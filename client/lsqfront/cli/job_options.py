"""The options that every solving command takes, which reach it as a `Job`."""

from __future__ import annotations

import click

from lsqfront.cli.arguments import (
    PICTURES,
    Output,
    bundle,
    named_number,
    rule,
    seconds,
    weight_list,
)
from lsqfront.cli.job import Job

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
            help="Pick the weight by auto, auto=SIGMA, knee, gcv, noise=SIGMA or budget:TERM=COST.",
        ),
        click.option(
            "--curve",
            type=Output(".csv", *PICTURES),
            multiple=True,
            help="Sweep, and write the trade-off curve: .csv, .png, .svg or .pdf. Repeatable.",
        ),
        click.option("--report", type=Output(".html"), help="Sweep, and write an HTML report."),
        click.option("--save", type=Output(".npz"), help="Sweep, and save the front for lf.load."),
        click.option(
            "--tol",
            type=float,
            help="Relative error allowed in x or, with a loss or penalty that is not squared, in "
            "the cost. By default 1e-8, or 1e-4 for the splitting method.",
        ),
        click.option("--method", help="Force a method, such as cholesky or lsqr."),
        click.option(
            "--explain", is_flag=True, help="List the methods that would be tried; solve nothing."
        ),
        click.option(
            "--time-limit",
            type=seconds,
            metavar="SECONDS",
            help="Stop after this much solving, sweep and choice together.",
        ),
        click.option(
            "--max-iterations",
            type=click.IntRange(min=1),
            metavar="N",
            help="Stop after this many iterations at one weight.",
        ),
        click.option("--server", metavar="HOST:PORT", help="Solve on this server."),
        click.option("--tls", is_flag=True, help="Encrypt the connection to the server."),
        click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON."),
    ],
)
