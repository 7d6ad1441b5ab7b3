"""Progress on a terminal. Nothing is shown where stderr is a file or a pipe."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Update = Callable[[str, int], None]
"""Takes a remark, and how many points have arrived since the last call."""


@contextmanager
def showing(title: str, points: int | None = None) -> Iterator[Update]:
    if not sys.stderr.isatty():
        yield lambda remark, arrived: None
        return
    from rich import progress
    from rich.console import Console

    counter = [progress.MofNCompleteColumn()] if points else []
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        *counter,
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[remark]}", markup=False),
        console=Console(stderr=True),
        transient=True,
    ) as display:
        # Ctrl-C may end the process outright, and must not leave the cursor hidden.
        display.console.show_cursor(True)
        task = display.add_task(title, total=points, remark="")
        yield lambda remark, arrived: display.update(task, advance=arrived, remark=remark)
