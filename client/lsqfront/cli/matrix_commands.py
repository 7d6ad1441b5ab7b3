"""`lsqfront solve` and `lsqfront sweep`: problems given as matrices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import lsqfront as lf
from lsqfront.cli import summary
from lsqfront.cli.arguments import PICTURES, Output, bundle, named_loss, named_number, table_options
from lsqfront.cli.job import Job, Outcome
from lsqfront.cli.job_options import job_options
from lsqfront.cli.sources import Reader, Source, SourceType
from lsqfront.files import matrices
from lsqfront.files.tables import TableFormat
from lsqfront.limits import AnyLimit

SOURCE = SourceType()


@dataclass(frozen=True)
class Matrices:
    matrix: Source
    target: Source | None
    terms: tuple[tuple[str, Source, Source], ...]
    ridge: float | None
    lasso: float | None
    losses: tuple[tuple[str | None, str], ...]
    loss_scales: tuple[tuple[str | None, float], ...]
    groups: tuple[tuple[str, Source], ...]
    constraints: tuple[tuple[Source, Source], ...]
    inequalities: tuple[tuple[Source, Source, Source], ...]
    norm_limits: tuple[tuple[Source, Source, Source], ...]
    group_limits: tuple[tuple[Source, Source, Source, Source], ...]
    lower: Source | None
    upper: Source | None

    def problem(self, form: TableFormat, with_size: bool) -> lf.Problem:
        if self.target is None and not self.matrix.is_archive:
            raise click.UsageError("Name the TARGET too; this kind of file holds one array.")
        if self.ridge is not None and self.lasso is not None:
            raise click.UsageError("Give either --ridge or --lasso; --term adds a second penalty.")
        reader, size_weight = Reader(form), self.ridge if self.lasso is None else self.lasso
        fit = reader.system(self.matrix, self.target or Source(self.matrix.path), "Ab")
        terms = {"fit": lf.Term(*fit)}
        for name, matrix, target in self.terms:
            if name in terms or (name == "size" and size_weight is not None):
                raise click.UsageError(f"There is already a term named {name!r}.")
            terms[name] = lf.Term(*reader.system(matrix, target, "Ab"))
        if with_size or size_weight is not None:
            identity = lf.ops.Identity(fit[0].shape[1])
            loss = "squared" if self.lasso is None else "l1"
            terms.setdefault("size", lf.Term(identity, weight=size_weight or 0.0, loss=loss))
        self._set_losses(terms, reader)
        constraints = {
            f"constraint {number}": lf.Equality(*reader.system(matrix, target, "Cd"))
            for number, (matrix, target) in enumerate(self.constraints, start=1)
        }
        lower = None if self.lower is None else reader.bound(self.lower, "lower")
        upper = None if self.upper is None else reader.bound(self.upper, "upper")
        return lf.Problem(terms, {**constraints, **dict(self._limits(reader))}, (lower, upper))

    def _set_losses(self, terms: dict[str, lf.Term], reader: Reader) -> None:
        groups = [(name, reader.groups(source, "groups")) for name, source in self.groups]
        # The loss comes first, since the others depend on it.
        settings: dict[str, Any] = {"loss": self.losses, "loss_scale": self.loss_scales}
        for field, pairs in (settings | {"groups": groups}).items():
            for name, value in ((name or "fit", value) for name, value in pairs):
                option = "--" + field.replace("_", "-")
                if name not in terms:
                    advice = " Give it a --weight, or a rule to --choose by." * (name == "size")
                    raise click.UsageError(
                        f"{option} names {name!r}, but the terms are {', '.join(terms)}.{advice}"
                    )
                if field == "loss_scale" and terms[name].loss != "huber":
                    raise click.UsageError(f"{option} needs --loss {name}=huber.")
                if field == "groups" and terms[name].loss == "squared":
                    raise click.UsageError(
                        f"{option} has no effect on squares; give {name!r} a --loss."
                    )
                terms[name] = replace(terms[name], **{field: value})

    def _limits(self, reader: Reader) -> Iterator[tuple[str, AnyLimit]]:
        for number, (matrix, lower, upper) in enumerate(self.inequalities, start=1):
            yield (
                f"inequality {number}",
                lf.Inequality(*reader.limit(matrix, "G", l=lower, u=upper)),
            )
        for number, (matrix, centre, radius) in enumerate(self.norm_limits, start=1):
            yield (
                f"norm limit {number}",
                lf.NormLimit(*reader.limit(matrix, "F", r=radius, c=centre)),
            )
        for number, (matrix, centre, radius, labels) in enumerate(self.group_limits, start=1):
            F, r, c, groups = reader.limit(matrix, "F", r=radius, c=centre, groups=labels)
            yield f"group limit {number}", lf.NormLimit(F, r, c, groups)

    def run(self, job: Job, form: TableFormat, over: str | None, sweep: bool) -> Outcome:
        term = over or (self.terms[-1][0] if self.terms else "size")
        with_size = "size" in dict(job.weight) or (term == "size" and (sweep or job.trades_off))
        return job.run(self.problem(form, with_size), term, sweep=sweep)


matrix_options = bundle(
    "given",
    Matrices,
    [
        click.argument("matrix", type=SOURCE),
        click.argument("target", type=SOURCE, required=False),
        click.option(
            "--term",
            "terms",
            type=(str, SOURCE, SOURCE),
            multiple=True,
            metavar="NAME MATRIX TARGET",
            help="Add a term, at weight 1. TARGET may be a number, such as 0. Repeatable.",
        ),
        click.option("--ridge", type=float, metavar="W", help="Add the term 'size', W |x|^2."),
        click.option(
            "--lasso", type=float, metavar="W", help="Add 'size' as W times the sum of |x|."
        ),
        click.option(
            "--loss",
            "losses",
            type=named_loss,
            multiple=True,
            metavar="[TERM=]LOSS",
            help="The cost of 'fit', or of a named term: squared, l1, huber or max. Repeatable.",
        ),
        click.option(
            "--loss-scale",
            "loss_scales",
            type=named_number,
            multiple=True,
            metavar="[TERM=]S",
            help="The residual at which huber stops squaring; by default 1. Repeatable.",
        ),
        click.option(
            "--groups",
            type=(str, SOURCE),
            multiple=True,
            metavar="TERM GROUPS",
            help="Take a term's loss of the length of each run of GROUPS rows, or by a file's "
            "label for each row. Repeatable.",
        ),
        click.option(
            "--constraint",
            "constraints",
            type=(SOURCE, SOURCE),
            multiple=True,
            metavar="C D",
            help="Require Cx = D. Repeatable.",
        ),
        click.option(
            "--inequality",
            "inequalities",
            type=(SOURCE, SOURCE, SOURCE),
            multiple=True,
            metavar="G L U",
            help="Require L <= Gx <= U. A side may be a number, -inf or inf. Repeatable.",
        ),
        click.option(
            "--norm-limit",
            "norm_limits",
            type=(SOURCE, SOURCE, SOURCE),
            multiple=True,
            metavar="F C R",
            help="Require |Fx - C| <= R. C and R may be numbers. Repeatable.",
        ),
        click.option(
            "--group-limit",
            "group_limits",
            type=(SOURCE, SOURCE, SOURCE, SOURCE),
            multiple=True,
            metavar="F C R GROUPS",
            help="The same for each run of GROUPS rows, or by a file's label for each row.",
        ),
        click.option("--lower", type=SOURCE, help="Lower bound on x: a number or a file."),
        click.option("--upper", type=SOURCE, help="Upper bound on x: a number or a file."),
    ],
)
over_option = click.option(
    "--over", metavar="TERM", help="The trade-off term: by default the last --term, or 'size'."
)
output_option = click.option(
    "-o", "--output", type=Output(*matrices.WRITABLE), help="Write x: .csv, .npy, .mtx and others."
)


@click.command()
@matrix_options
@over_option
@output_option
@job_options
@table_options
def solve(
    given: Matrices, over: str | None, output: Path | None, job: Job, form: TableFormat
) -> None:
    """Minimise |Ax - b|^2, or another loss, for matrices in files.

    MATRIX and TARGET are Matrix Market, Harwell-Boeing, NumPy, MATLAB or HDF5 files, or tables.
    FILE:NAME picks an array, as in data.mat:train.A or data.h5:train/A, and FILE:NAME,NAME picks a
    table's columns. A file that holds A and b needs no TARGET.

    \b
      lsqfront solve A.mtx b.mtx -o x.csv
      lsqfront solve data.csv:size,age data.csv:price --ridge 0.1
      lsqfront solve A.mtx b.mtx --inequality G.mtx -inf h.mtx
      lsqfront solve A.mtx b.mtx --loss huber --loss-scale 0.5 --lasso 2
    """
    _deliver(given.run(job, form, over, sweep=False), job, output)


@click.command()
@matrix_options
@over_option
@output_option
@click.option("--plot", type=Output(*PICTURES), help="Draw the trade-off curve.")
@job_options
@table_options
def sweep(
    given: Matrices,
    over: str | None,
    output: Path | None,
    plot: Path | None,
    job: Job,
    form: TableFormat,
) -> None:
    """Trace the trade-off between |Ax - b|^2 and another term.

    The files are as for solve. With no --term the other term is 'size', |x|^2. With no --weights
    the solver picks them.

    \b
      lsqfront sweep A.mtx b.mtx --plot curve.png -o knee.npy
      lsqfront sweep A.mtx b.mtx --term smooth D.mtx 0 --weights 1e-3:1e3:50
      lsqfront sweep A.mtx b.mtx --loss size=l1 --groups size 3 --curve path.csv
    """
    _deliver(given.run(job.plotting(plot), form, over, sweep=True), job, output)


def _deliver(outcome: Outcome, job: Job, output: Path | None) -> None:
    if output:
        matrices.write_array(output, np.asarray(outcome.answer().x))
    details = summary.multiplier_details(outcome.solution, job.as_json)
    if outcome.solution is not None and not output:
        details["x"] = outcome.solution.x
    job.finish(outcome, details)
