"""`--penalty` and `--loss`, which the commands pass on to their builders."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import click

import lsqfront as lf
from lsqfront.cli.arguments import Decorator, bundle, loss_scale
from lsqfront.losses import LOSSES
from lsqfront.models.images import PENALTIES


@dataclass(frozen=True)
class Losses:
    penalty: str
    penalty_scale: float | None
    loss: str
    loss_scale: float | None

    def __post_init__(self) -> None:
        require_huber("--penalty", self.penalty, self.penalty_scale)
        require_huber("--loss", self.loss, self.loss_scale)

    @property
    def are_squared(self) -> bool:
        return self.penalty == self.loss == "squared"

    @property
    def arguments(self) -> dict[str, Any]:
        return asdict(self)


def require_huber(option: str, loss: str, scale: float | None) -> None:
    if scale is not None and loss != "huber":
        raise click.UsageError(f"{option}-scale needs {option} huber.")


def scale_details(problem: lf.Problem) -> dict[str, float]:
    """The scales in use, since by default they come from the data."""
    roles = {"smooth": "penalty_scale", "fit": "loss_scale"}
    terms = {role: problem.terms[name] for name, role in roles.items() if name in problem.terms}
    return {role: term.loss_scale for role, term in terms.items() if term.loss == "huber"}


def _options(penalties: Iterable[str], effect: str, threshold: str) -> Decorator:
    options = [
        click.option(
            "--penalty", type=click.Choice(list(penalties)), default="squared", help=effect
        ),
        click.option("--penalty-scale", type=loss_scale, metavar="S", help=threshold),
        click.option(
            "--loss",
            type=click.Choice(LOSSES),
            default="squared",
            help="The cost of a misfit: l1 and huber resist outliers.",
        ),
        click.option(
            "--loss-scale",
            type=loss_scale,
            metavar="S",
            help="For huber, the misfit at which outliers begin. By default, from the noise.",
        ),
    ]
    return bundle("losses", Losses, options)


image_loss_options = _options(
    PENALTIES,
    "The cost of roughness: tv and huber keep edges.",
    "For huber, the step at which edges begin. By default 1% of the range.",
)
series_loss_options = _options(
    LOSSES,
    "The cost of roughness: l1 gives steps at --order 1, and kinks at 2.",
    "For huber, the difference at which steps or kinks begin.",
)
