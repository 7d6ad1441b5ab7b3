"""Starts a server of one's own, for a demo, a test or a benchmark."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

READY = "listening on "


@contextmanager
def server_process(*flags: str, **popen: Any) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """As `running_server`, with the process too. `popen` goes to `subprocess.Popen`."""
    command = [sys.executable, "-P", "-m", "lsqfront", "serve", "--listen", "127.0.0.1:0"]
    # The server watches its standard input, so it stops even if this process is killed.
    command += ["--stop-with-stdin", "--log-level", "warning", *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **popen) as process:
        assert process.stdout is not None
        try:
            line = process.stdout.readline()
            if not line.startswith(READY):
                raise RuntimeError("The server did not start; its messages say why.")
            yield line.removeprefix(READY).strip(), process
        finally:
            process.terminate()


@contextmanager
def running_server(*flags: str) -> Iterator[str]:
    """Runs `lsqfront serve` with these flags on a free loopback port, and yields its address."""
    with server_process(*flags) as (address, _):
        yield address
