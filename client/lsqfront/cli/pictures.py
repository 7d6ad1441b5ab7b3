"""Pictures of answers. The trade-off curve is `Front.plot`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.output import atomic_bytes
from lsqfront.solution import Solution
from lsqfront.tradeoff.front import Front

# A column's name may hold dollar signs, which matplotlib would set as mathematics.
PLAIN = {"parse_math": False}
MOST_ERROR_BARS = 2000
IDLE = 1e-4
"""A thrust below this share of the peak is no burn."""


def draw_fit(
    path: Path,
    across: Array | None,
    observed: Array,
    fitted: Array,
    x_label: str,
    y_label: str,
    sigma: Array | None = None,
    curve: tuple[Array, Array] | None = None,
) -> None:
    """Against `across`, or else against the fit. `curve` is the fit on a finer grid.

    Complex values get a panel for each part.
    """
    is_complex = np.iscomplexobj(fitted)
    parts = {", real part": np.real, ", imaginary part": np.imag} if is_complex else {"": np.real}
    figure = _figure(8, 2 + 2.5 * len(parts))
    panels = figure.subplots(len(parts), squeeze=False)[:, 0]
    for axes, (suffix, part) in zip(panels, parts.items(), strict=True):
        places = part(fitted) if across is None else across
        order, values = np.argsort(places), part(observed)
        if sigma is not None and len(sigma) <= MOST_ERROR_BARS:
            axes.vlines(places, values - sigma, values + sigma, color="0.75", linewidth=1)
        axes.plot(places, values, ".", color="0.6", markersize=5, label="data", rasterized=True)
        axes.plot(*curve or (places[order], part(fitted)[order]), label="fit")
        if _spans_decades(places):
            axes.set_xscale("log")
        axes.set_xlabel("fit" if across is None else x_label, **PLAIN)
        axes.set_ylabel(y_label + suffix, **PLAIN)
    figure.legend(handles=panels[0].lines, loc="outside upper right", ncols=2, frameon=False)
    _save(figure, path)


def draw_flight(
    path: Path,
    flight: Solution,
    times: Array,
    waypoints: Array,
    names: Sequence[str],
    max_thrust: float | None = None,
    shows_length: bool = False,
) -> None:
    """The path in the first two coordinates (or one against time), beside the thrust."""
    figure = _figure(11, 4.8)
    plan, thrust = figure.subplots(1, 2)
    position = flight["position"]
    if position.shape[1] == 1:
        position = np.column_stack([np.arange(len(position)), position])
        waypoints, labels = np.column_stack([times, waypoints]), ["step", *names]
    else:
        plan.set_aspect("equal", adjustable="datalim")
        labels = list(names)
    plan.plot(*position.T[:2], label="path")
    plan.plot(*waypoints.T[:2], "o", color="C3", label="waypoints")
    lengths = np.linalg.norm(flight["thrust"], axis=1)
    # Least fuel coasts between burns.
    if 0 < np.count_nonzero(lengths > IDLE * lengths.max()) < len(lengths) / 2:
        plan.plot(*position[burns(lengths)].T[:2], "^", color="C1", label="burns")
    plan.plot(0, 0, "s", color="black", label="start")
    plan.set_xlabel(labels[0], **PLAIN)
    plan.set_ylabel(labels[1], **PLAIN)
    plan.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    lines = thrust.plot(flight["thrust"])
    if shows_length or max_thrust is not None:
        lines += thrust.plot(lengths, color="black")
        names = [*names, "length"]
    if max_thrust is not None:
        lines += [thrust.axhline(max_thrust, color="C3", linestyle="--", linewidth=1)]
        names = [*names, "limit"]
    thrust.set(xlabel="step", ylabel="thrust")
    legend = thrust.legend(
        lines, names, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False
    )
    for text in legend.get_texts():
        text.set(**PLAIN)
    _save(figure, path)


def draw_burns(path: Path, front: Front, flights: Sequence[Solution], waypoints: Array) -> None:
    """The front of fuel against miss, and for some of its points the path and the burns."""
    figure = _figure(15, 4.8)
    curve, plan, spent = figure.subplots(1, 3, width_ratios=(1, 1.5, 1))
    curve.plot(front.costs["fuel"], front.costs["miss"], ".-", color="0.6")
    plan.plot(*waypoints.T, "k*", markersize=8, zorder=3)
    for index, flight in enumerate(flights):
        lengths, colour = np.linalg.norm(flight["thrust"], axis=1), f"C{index}"
        starts, position = burns(lengths), flight["position"]
        curve.plot(flight.costs["fuel"], flight.costs["miss"], "o", color=colour)
        plan.plot(*position.T, "^-", color=colour, markevery=starts, label=f"{len(starts)} burns")
        spent.plot(np.r_[0, lengths.cumsum()], color=colour)
    curve.set(title="Fuel against miss", xlabel="fuel", ylabel="miss", yscale="log")
    plan.set_title("Paths, with a mark at each burn")
    plan.set_aspect("equal", adjustable="datalim")
    plan.legend(loc="lower center", ncols=len(flights), frameon=False)
    spent.set(title="Fuel burnt so far", xlabel="step")
    _save(figure, path)


def burns(lengths: Array) -> Array:
    """The steps at which the engine starts, from the length of its thrust at each."""
    is_on = lengths > IDLE * lengths.max()
    return np.flatnonzero(is_on & ~np.r_[False, is_on[:-1]])


def draw_images(path: Path, panels: Mapping[str, Array], credit: str) -> None:
    """Images of values from 0 to 255 side by side, each above a close-up."""
    figure = _figure(4.4 * len(panels), 9)
    for (whole, close), (title, pixels) in zip(
        figure.subplots(2, len(panels)).T, panels.items(), strict=True
    ):
        detail = tuple(slice(size // 16, size // 4) for size in pixels.shape[:2])
        for axes, shown in ((whole, pixels), (close, pixels[detail])):
            axes.imshow(np.rint(shown).clip(0, 255).astype(np.uint8), "gray", vmin=0, vmax=255)
            axes.set_axis_off()
        whole.set_title(title)
    figure.supxlabel(credit, fontsize="small")
    _save(figure, path)


def _spans_decades(places: Array) -> bool:
    """Whether half the points would crowd the left edge, as a sweep's frequencies do."""
    return places.dtype.kind == "f" and places.min() > 0 and np.median(places) < places.max() / 30


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _save(figure: Any, path: Path) -> None:
    with atomic_bytes(path) as file:
        figure.savefig(file, format=path.suffix[1:])
