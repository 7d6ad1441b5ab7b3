"""`lsqfront demo`: the two headline jobs, on a real server."""

from __future__ import annotations

import json
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli import pictures
from lsqfront.cli.progress import showing
from lsqfront.cli.sweeping import followed
from lsqfront.files.images import Picture, write_image
from lsqfront.launch import running_server
from lsqfront.output import failures_naming, require_writable

CREDIT = "Photograph of a retina by Mikael Häggström (CC0), as shipped with scikit-image."
# Waiting for every kernel keeps the compiler out of the times that the demo prints.
SERVER_FLAGS = ("--workers", "1", "--warm-up", "600")
KNOWN_SHARE = 0.3
NOISE = 6.0
EDGE_WEIGHT = NOISE
"""The weight of total variation has the units of the pixels, and suits about the noise's size."""
WAYPOINTS = 20
MOST_BURN_STEPS = 5000
"""Burns last a step or two, so a longer flight would draw the same picture."""


class Files(NamedTuple):
    image_curve: Path = Path("image-curve.png")
    report: Path = Path("image-report.html")
    restored: Path = Path("image-restored.png")
    sharp: Path = Path("image-total-variation.png")
    comparison: Path = Path("image-comparison.png")
    flight_curve: Path = Path("hovercraft-curve.png")
    flight: Path = Path("hovercraft-path.png")
    burns: Path = Path("hovercraft-burns.png")


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="lsqfront-demo",
    show_default=True,
    help="The folder for the pictures.",
)
@click.option("--size", type=click.IntRange(64, 1024), default=1024, help="The photograph's side.")
@click.option(
    "--steps", type=click.IntRange(1000, 10**7), default=10**6, help="The flight's length."
)
@click.option("--server", metavar="HOST:PORT", help="Use this server in place of a new one.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def demo(output: Path, size: int, steps: int, server: str | None, as_json: bool) -> None:
    """Restore a photograph and fly a hovercraft on a real server."""
    with failures_naming(output):
        output.mkdir(parents=True, exist_ok=True)
    files = Files(*(output / name for name in Files()))
    for path in files:
        require_writable(path)
    photograph = _photograph(size)
    if server is None:
        _say("Starting a server. Its first start compiles the kernels, which takes a while.")
    with (
        nullcontext(server) if server else running_server(*SERVER_FLAGS) as address,
        lf.connect(address) as solver,
    ):
        _say(f"Connected to {address}.")
        facts = {"image": _restore(solver, photograph, files)}
        facts["hovercraft"] = _fly(solver, steps, files)
        facts["least_fuel"] = _burn(solver, min(steps, MOST_BURN_STEPS), files)
    if as_json:
        click.echo(json.dumps(facts | {"folder": str(output.resolve())}))
    else:
        click.echo(f"\nThe pictures and an interactive report are in {output.resolve()}")


def _photograph(size: int) -> Array:
    """The middle of the green channel, which shows the vessels best, stretched to 0 to 255."""
    from skimage import data, exposure, transform

    middle = transform.resize(data.retina()[205:1205, 205:1205, 1], (size, size))
    darkest, brightest = np.percentile(middle, [0.2, 99.5])
    return np.asarray(255 * exposure.rescale_intensity(middle, (darkest, brightest)) ** 0.7)


def _restore(solver: lf.Solver, photograph: Array, files: Files) -> dict[str, Any]:
    random = np.random.default_rng(0)
    known = random.random(photograph.shape) < KNOWN_SHARE
    damaged = np.where(known, random.normal(photograph, NOISE), 0.0)
    problem = lf.models.restore_image(damaged, known)
    _say(
        f"\nA noisy {len(photograph)} x {len(photograph)} photograph with "
        f"{1 - KNOWN_SHARE:.0%} of its pixels missing:"
    )
    front, facts = _sweep(solver, problem, "smooth", np.logspace(-3, 3, 50), solutions=True)
    with showing("Choosing a weight") as line:
        best = solver.choose(problem, "smooth", lf.Auto(), progress=line.on_progress)
    facts |= _judged(best, photograph, "Auto picks")
    front.plot(files.image_curve, at=best)
    front.report(files.report, at=best)
    edges = lf.models.restore_image(damaged, known, penalty="tv")
    with showing("Solving") as line:
        sharp = solver.solve(edges, {"smooth": EDGE_WEIGHT}, progress=line.on_progress)
    facts["total_variation"] = _judged(sharp, photograph, "Total variation keeps edges, at")
    panels = {"Original": photograph, "Given": damaged}
    answers = ("Smooth", best, files.restored), ("Total variation", sharp, files.sharp)
    for name, answer, path in answers:
        panels[f"{name}, at {answer.weights['smooth']:.3g}"] = x = np.asarray(answer.x)
        write_image(path, x, Picture(damaged.astype(np.uint8)))
    pictures.draw_images(files.comparison, panels, CREDIT)
    return facts


def _judged(best: lf.Solution, photograph: Array, opening: str) -> dict[str, Any]:
    weight, misfit = best.weights["smooth"], float(np.sqrt(np.mean((best.x - photograph) ** 2)))
    _say(f"  {opening} weight {weight:.3g}; pixels are then off by {misfit:.1f} of 255")
    if best.message:
        _say(f"  {best.message}")
    return {"weight": weight, "rms_pixel_error": misfit}


def _course(steps: int) -> tuple[Array, Array]:
    """The times and places of the waypoints."""
    random = np.random.default_rng(0)
    turns = (np.arange(1, WAYPOINTS + 1) + random.uniform(-0.25, 0.25, WAYPOINTS)) / WAYPOINTS
    times = np.rint(turns / turns[-1] * steps).astype(int)
    figure_of_eight = np.column_stack([np.sin(2 * np.pi * turns), np.sin(4 * np.pi * turns) / 2])
    return times, 1000 * figure_of_eight + random.normal(0, 60, (WAYPOINTS, 2))


def _fly(solver: lf.Solver, steps: int, files: Files) -> dict[str, Any]:
    times, waypoints = _course(steps)
    _say(f"\nA hovercraft through {WAYPOINTS} waypoints in {steps:,} steps:")
    start = time.perf_counter()
    flight = solver.solve(lf.models.hovercraft(times, waypoints))
    seconds = time.perf_counter() - start
    _say(f"  the exact flight in {seconds:.2f} s by {flight.method}, error {flight.error:.0e}")
    # Fuel falls with the cube of the time allowed, so these span close flights to lazy ones.
    weights = np.logspace(-9, -1, 50) * float(steps) ** 3
    loose = lf.models.hovercraft(times, waypoints, exact=False)
    front, facts = _sweep(solver, loose, "fuel", weights, solutions=False)
    front.plot(files.flight_curve)
    pictures.draw_flight(files.flight, flight, times, waypoints, ["x", "y"])
    return facts | {"exact_seconds": seconds, "exact_fuel": flight.costs["fuel"]}


def _burn(solver: lf.Solver, steps: int, files: Files) -> dict[str, Any]:
    times, waypoints = _course(steps)
    _say(f"The same course in {steps:,} steps, paying for the fuel burnt and not for its square:")
    problem = lf.models.hovercraft(times, waypoints, exact=False, loss="l1")
    # Fuel falls in proportion to the time allowed.
    front, facts = _sweep(solver, problem, "fuel", np.logspace(-1, 3, 25) * steps, solutions=False)
    flights = [solver.solve(problem, front.points[place].weights) for place in (2, 11, 17)]
    counts = [len(pictures.burns(np.linalg.norm(f["thrust"], axis=1))) for f in flights]
    for flight, count in zip(flights, counts, strict=True):
        fuel, miss = flight.costs["fuel"], np.sqrt(flight.costs["miss"] / WAYPOINTS)
        _say(f"  {count} burns use {fuel:.3g} of fuel, and miss the waypoints by {miss:.3g}")
    pictures.draw_burns(files.burns, front, flights, waypoints)
    return facts | {"burns": counts, "fuel": [flight.costs["fuel"] for flight in flights]}


def _sweep(
    solver: lf.Solver, problem: lf.Problem, term: str, weights: Array, solutions: bool
) -> tuple[lf.Front, dict[str, Any]]:
    start = time.perf_counter()
    front = followed(solver, problem, term, weights, solutions=solutions)
    seconds = time.perf_counter() - start
    for point in front.points:
        if not point.status.ok:
            raise lf.SolveError(point)
    error = max(point.error for point in front.points)
    _say(f"  {len(weights)} weights of {term!r} in {seconds:.2f} s, largest error {error:.0e}")
    return front, {"points": len(weights), "seconds": seconds, "error": error}


def _say(text: str) -> None:
    click.echo(text, err=click.get_current_context().params["as_json"])
