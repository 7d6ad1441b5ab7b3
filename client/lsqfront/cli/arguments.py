"""The kinds of value that the commands take, and the options that several of them share."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np

from lsqfront.arrays import Array
from lsqfront.files.gaps import Missing
from lsqfront.files.tables import TableFormat
from lsqfront.losses import LOSSES
from lsqfront.output import require_writable
from lsqfront.requests import MAX_POINTS
from lsqfront.rules import GCV, Auto, Budget, Discrepancy, Knee, Rule

PICTURES = (".png", ".svg", ".pdf")
Command = Callable[..., None]
Decorator = Callable[[Command], Command]
Value = TypeVar("Value")


class Input(click.Path):
    """A file to read, which no output of the same command may replace."""

    def __init__(self) -> None:
        super().__init__(exists=True, dir_okay=False, path_type=Path)

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return _claim(super().convert(value, param, ctx), ctx, writing=False)


class Output(click.Path):
    """A file to write. It is checked before any work starts."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, readable=False, path_type=Path)
        self.suffixes = suffixes

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if path.suffix.lower() not in self.suffixes:
            self.fail(f"{path} must end in {' or '.join(self.suffixes)}.", param, ctx)
        try:
            require_writable(path)
        except OSError as error:
            self.fail(str(error), param, ctx)
        return _claim(path, ctx, writing=True)


def _explained(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """Passes on why a value is refused. Of a ValueError, older clicks show only the value."""

    @functools.wraps(parse)
    def parsed(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return parsed


@_explained
def named_number(text: str) -> tuple[str | None, float]:
    """NAME=NUMBER, or a number alone."""
    name, _, value = text.rpartition("=")
    return name.strip() or None, float(value)


@_explained
def weight_list(text: str) -> Array:
    """Numbers and FIRST:LAST:COUNT ranges, spaced by equal ratios, with commas between them."""
    weights: list[float] = []
    for item in text.split(","):
        parts = item.split(":")
        if len(parts) == 1:
            weights.append(float(item))
            continue
        if len(parts) != 3 or not all(0 < float(part) < np.inf for part in parts):
            raise ValueError("a range is FIRST:LAST:COUNT, all above zero, such as 1e-3:1e3:50.")
        if int(parts[2]) > MAX_POINTS:
            raise ValueError(f"a sweep has at most {MAX_POINTS} points.")
        weights.extend(np.geomspace(float(parts[0]), float(parts[1]), int(parts[2])))
    return np.array(weights)


@_explained
def seconds(text: str) -> float:
    if not float(text) > 0:
        raise ValueError("a time limit is a number of seconds above zero.")
    return float(text)


@_explained
def loss_scale(text: str) -> float:
    if not 0 < float(text) < np.inf:
        raise ValueError("a scale is a number above zero.")
    return float(text)


@_explained
def named_loss(text: str) -> tuple[str | None, str]:
    """NAME=LOSS, or a loss alone."""
    name, _, loss = text.rpartition("=")
    if loss.strip() not in LOSSES:
        raise ValueError(f"the losses are {', '.join(LOSSES)}.")
    return name.strip() or None, loss.strip()


@_explained
def rule(text: str) -> Rule:
    plain: dict[str, Rule] = {"auto": Auto(), "knee": Knee(), "gcv": GCV()}
    if text.lower() in plain:
        return plain[text.lower()]
    if match := re.fullmatch(r"auto=(.+)", text, re.IGNORECASE):
        return Auto(float(match[1]))
    if match := re.fullmatch(r"noise=(.+)", text):
        return Discrepancy(float(match[1]))
    if match := re.fullmatch(r"budget:(.+)=(.+)", text):
        return Budget(match[1], float(match[2]))
    raise ValueError("the rules are auto, auto=SIGMA, knee, gcv, noise=SIGMA and budget:TERM=COST.")


def bundle(name: str, holder: Any, options: Sequence[Decorator]) -> Decorator:
    """Adds `options` to a command, which gets them as one dataclass in its argument `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def bundled(**values: Any) -> None:
            fields = {field.name: values.pop(field.name) for field in dataclasses.fields(holder)}
            command(**values, **{name: holder(**fields)})

        decorated: Command = bundled
        for add in reversed(options):
            decorated = add(decorated)
        return decorated

    return decorate


@_explained
def _mark(text: str) -> str:
    marks = {"point": ".", "comma": ","}
    if marks.get(text, text) not in marks.values():
        raise ValueError("the decimal mark is point or comma.")
    return marks.get(text, text)


@_explained
def _separator(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(character) != 1:
        raise ValueError("the separator is one character, tab or space.")
    return character


missing_option = click.option(
    "--missing",
    multiple=True,
    callback=lambda ctx, param, marks: Missing(marks),
    metavar="CODE",
    help="The mark for a gap, such as -999, or none. Repeatable.",
)

table_options = bundle(
    "form",
    TableFormat,
    [
        click.option("--sheet", help="Tables: the worksheet to read."),
        click.option("--separator", type=_separator, metavar="CHAR", help="Tables: between cells."),
        click.option("--decimal", type=_mark, metavar="point|comma", help="Tables: decimal mark."),
        click.option(
            "--header-line",
            type=click.IntRange(min=0),
            metavar="N",
            help="Tables: the line that names the columns; 0 for none.",
        ),
        click.option("--encoding", default="utf-8-sig", help="Tables: if it is not UTF-8."),
        click.option(
            "--date-format",
            metavar="FORMAT",
            help="Tables: such as %d/%m/%Y, or none where digits are not dates.",
        ),
        missing_option,
    ],
)


def _claim(path: Any, ctx: click.Context, writing: bool) -> Path:
    claims: list[tuple[Path, bool]] = ctx.meta.setdefault("lsqfront.files", [])
    for other, is_written in claims:
        both_exist = path.exists() and other.exists()
        same = path.samefile(other) if both_exist else path.resolve() == other.resolve()
        if same and (writing or is_written):
            role = "two outputs" if writing and is_written else "both an input and an output"
            raise click.UsageError(f"{path} is {role}; name another file to write.", ctx)
    claims.append((path, writing))
    return Path(path)
