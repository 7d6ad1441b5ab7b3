"""`--bounds`, `--lower` and `--upper`: limits on parameters by name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import click
import numpy as np

import lsqfront as lf
from lsqfront.cli.arguments import bundle
from lsqfront.cli.fitting.regression import Regression

NAMES_LISTED = 30


@dataclass(frozen=True)
class Bounds:
    bounds: tuple[str, ...]
    lower: tuple[str, ...]
    upper: tuple[str, ...]

    def imposed_on(self, model: Regression, has_chosen_basis: bool) -> Regression:
        limits = np.array([[-math.inf], [math.inf]]).repeat(len(model.names), axis=1)
        # A limit on one parameter overrides a limit on all.
        for name, side, value in sorted(self._items(), key=lambda item: bool(item[0])):
            limits[side, _place(name, model.names) if name else slice(None)] = value
        lower, upper = limits
        if np.isinf(limits).all():
            return model
        if (is_crossed := lower > upper).any():
            name = model.names[is_crossed.argmax()]
            raise click.UsageError(f"The lower bound of {name!r} exceeds its upper one.")
        if model.is_centred and not has_chosen_basis and np.isfinite(limits[:, 0]).any():
            raise click.UsageError(
                f"Plain powers would lose too many digits, and centring them changes what "
                f"{model.names[0]!r} means. Say which to bound: --basis centred or --basis plain."
            )
        # As a constraint, a fixed parameter also counts as known in the standard errors.
        fixed = np.flatnonzero(lower == upper)
        rows = np.arange(lower.size) == fixed[:, None]
        held = {"fixed": lf.Equality(rows, lower[fixed])} if fixed.size else {}
        return replace(model, problem=model.problem.extended(None, held, (lower, upper)))

    def _items(self) -> Iterator[tuple[str, int, float]]:
        """A name or "", 0 for lower or 1 for upper, and the limit."""
        forms = [
            ("--bounds", "NAME=LOW:HIGH", self.bounds, [0, 1]),
            ("--lower", "NAME=VALUE", self.lower, [0]),
            ("--upper", "NAME=VALUE", self.upper, [1]),
        ]
        for option, form, texts, sides in forms:
            for item in (item for text in texts for item in _separated(text)):
                name, _, values = item.rpartition("=")
                try:
                    for side, value in zip(sides, values.split(":"), strict=True):
                        if value.strip():
                            yield name.strip(), side, _number(value)
                except ValueError:
                    raise click.UsageError(f"{option} takes {form}, not {item!r}.") from None


bound_options = bundle(
    "bounds",
    Bounds,
    [
        click.option(
            "--bounds",
            multiple=True,
            metavar="[NAME=]LOW:HIGH",
            help="Limit a parameter, or all. A side may be empty. Repeatable.",
        ),
        click.option("--lower", multiple=True, metavar="[NAME=]LOW", help="A lower bound alone."),
        click.option("--upper", multiple=True, metavar="[NAME=]HIGH", help="An upper bound alone."),
    ],
)


def _separated(text: str) -> list[str]:
    """At commas, unless there is one name, which may hold some."""
    return text.split(",") if text.count("=") > 1 else [text]


def _number(text: str) -> float:
    if math.isnan(value := float(text)):
        raise ValueError(text)
    return value


def _place(wanted: str, names: Sequence[str]) -> int:
    def loosely(name: str) -> str:
        return re.sub(r"[\s_]", "", name.casefold())

    for key in (str, loosely):
        if len(found := [k for k, name in enumerate(names) if key(name) == key(wanted)]) == 1:
            return found[0]
    known = ", ".join(map(repr, names[:NAMES_LISTED]))
    raise click.UsageError(f"A bound names {wanted!r}, but the parameters are {known}.")
