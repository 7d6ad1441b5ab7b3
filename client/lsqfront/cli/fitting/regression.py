"""A model of a table, ready to be solved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lsqfront.arrays import Array
from lsqfront.cli.fitting.observations import Observations
from lsqfront.requests import AnyProblem


@dataclass(frozen=True)
class Regression:
    problem: AnyProblem
    names: Sequence[str]
    observations: Observations
    draw: Callable[[Path, Array], None] | None
    is_complex: bool = False
    sensitivities: Array | None = None
    """For a linear model: the most that a unit of each coefficient adds, over the range of y."""
    explained: str | None = None
    """The left side, where the names are terms that make an equation worth printing."""
    has_intercept: bool = False
    is_centred: bool = False
    notes: Sequence[str] = ()
