"""The command group, and the one place where failures become messages and exit codes."""

from __future__ import annotations

import logging
import signal
import sys
import warnings
from typing import Any

import click

from lsqfront import __version__, in_process
from lsqfront.cli.demo import demo
from lsqfront.cli.fit_command import fit
from lsqfront.cli.hovercraft_command import hovercraft
from lsqfront.cli.image_command import image
from lsqfront.cli.matrix_commands import solve, sweep
from lsqfront.cli.scan_command import scan
from lsqfront.cli.server_commands import cancel, jobs
from lsqfront.cli.smooth_command import smooth

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            message, code = "Interrupted.", INTERRUPTED
        except ValueError as error:
            message, code = f"Error: {error}", BAD_INPUT
        except (RuntimeError, OSError, MemoryError, ModuleNotFoundError) as error:
            message, code = f"Error: {str(error) or type(error).__name__}", FAILED
        click.echo(message, err=True)
        raise click.exceptions.Exit(code)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The progress display stands in for sys.stderr while it shows.
        print(record.getMessage(), file=sys.stderr)


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def serve(arguments: tuple[str, ...]) -> None:
    """Run the gRPC server."""
    if hasattr(signal, "SIGHUP"):  # Until the server can reload, it must not die of one.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_process.serve(arguments)


@click.group(
    cls=Commands,
    commands=[solve, sweep, image, scan, hovercraft, smooth, fit, demo, serve, jobs, cancel],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="lsqfront")
def app() -> None:
    """Sparse least squares, and the whole trade-off between its objectives."""
    log = logging.getLogger("lsqfront")
    log.handlers = [_Remarks()]
    log.setLevel(logging.INFO)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)
