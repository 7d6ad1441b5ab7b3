"""`python -m stress COMMAND`. The exit status is 1 if anything went wrong."""

from __future__ import annotations

import click

FAULTS = ("kill", "restart", "cut", "cancel", "evict")
PARSERS = ("decoder", "formula")


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Tests under stress. Each runs on this machine and stops by itself."""


@main.command()
@click.option("--clients", type=click.IntRange(1, 256), default=64)
@click.option("--seconds", type=click.FloatRange(1, 3600), default=300)
@click.option("--workers", type=click.IntRange(1, 64), default=2)
@click.option("--pause", type=click.FloatRange(0, 10), default=0, help="Seconds between requests.")
def load(clients: int, seconds: float, workers: int, pause: float) -> None:
    """Many clients mix small solves, uploads and image sweeps."""
    from stress import load

    _finish(load.run(clients, seconds, workers, pause))


@main.command()
@click.option("--seconds", type=click.FloatRange(1, 3600), default=120)
@click.option("--workers", type=click.IntRange(1, 64), default=2)
def sharing(seconds: float, workers: int) -> None:
    """One token sends endless, huge and abandoned jobs, while another does ordinary work."""
    from stress import sharing

    _finish(sharing.run(seconds, workers))


@main.command()
@click.argument("kinds", nargs=-1, type=click.Choice(FAULTS))
@click.option("--each", type=click.IntRange(1, 1000), default=40, help="Faults of each kind.")
@click.option("--seed", type=click.IntRange(0), default=0)
def faults(kinds: tuple[str, ...], each: int, seed: int) -> None:
    """Sweeps meet faults of these kinds, by default all."""
    from stress import faults

    _finish(faults.run(kinds or FAULTS, each, seed))


@main.command()
@click.argument("parsers", nargs=-1, type=click.Choice(PARSERS))
@click.option("--each", type=click.IntRange(1, 10**7), default=500_000, help="Inputs for each.")
@click.option("--seed", type=click.IntRange(0), default=0)
def fuzz(parsers: tuple[str, ...], each: int, seed: int) -> None:
    """Mutated inputs go to these parsers, by default both."""
    from stress import fuzz
    from stress.fuzz_decoder import Requests
    from stress.fuzz_formula import Formulas

    targets: dict[str, fuzz.Target] = {"decoder": Requests(), "formula": Formulas()}
    runs = [fuzz.run(name, targets[name], each, seed) for name in parsers or PARSERS]
    _finish([finding for findings in runs for finding in findings])


@main.command()
@click.argument("problems", nargs=-1)
@click.option("--follow", is_flag=True, help="Repeat each refused job at its estimate.")
def memory(problems: tuple[str, ...], follow: bool) -> None:
    """A worker's peak under --memory-mb 300, for these kinds of problem, by default all."""
    from stress import memory

    if unknown := set(problems) - memory.KINDS:
        raise click.UsageError(f"Unknown {sorted(unknown)}; the kinds are {sorted(memory.KINDS)}.")
    _finish(memory.run(problems or memory.KINDS, follow))


def _finish(failures: list[str]) -> None:
    for failure in failures:
        click.echo(f"FAILED: {failure}")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
