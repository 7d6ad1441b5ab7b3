"""The command group."""

import click

from lsqfront import in_process


@click.group()
def main() -> None:
    """Sparse least squares, and the whole trade-off between its objectives."""


@main.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def serve(arguments: tuple[str, ...]) -> None:
    """Run the gRPC server."""
    in_process.serve(list(arguments))
