"""Progress on a terminal. Nothing is shown where stderr is a file or a pipe."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lsqfront.solution import Progress


class ProgressLine:
    """The points so far, the latest of them, and the work under way."""

    def __init__(self, update: Callable[..., Any] | None = None) -> None:
        self._update = update

    @property
    def on_progress(self) -> Callable[[Progress], None] | None:
        """For a solver's `progress`."""
        return self._working if self._update else None

    def arrived(self, remark: str) -> None:
        if self._update:
            self._update(advance=1, point=remark)

    def _working(self, report: Progress) -> None:
        assert self._update is not None
        count = f", iteration {report.iteration}" if report.iteration else ""
        self._update(stage=report.stage + count)


_display: ContextVar[Any] = ContextVar("display", default=None)


@contextmanager
def showing(title: str, points: int | None = None) -> Iterator[ProgressLine]:
    """Within another such block, it adds a line below that one's."""
    if not sys.stderr.isatty():
        yield ProgressLine()
        return
    with _displayed() as display:
        task = display.add_task(title, total=points, point="", stage="")
        try:
            yield ProgressLine(lambda **fields: display.update(task, **fields))
        finally:
            display.refresh()
            display.remove_task(task)


@contextmanager
def _displayed() -> Iterator[Any]:
    if (outer := _display.get()) is not None:
        yield outer
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=16),
        progress.TaskProgressColumn("{task.completed}/{task.total}"),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[point]}", markup=False),
        progress.TextColumn("{task.fields[stage]}", markup=False),
        console=Console(stderr=True),
        transient=True,
    ) as display:
        # Ctrl-C may end the process outright, and must not leave the cursor hidden.
        display.console.show_cursor(True)
        token = _display.set(display)
        try:
            yield display
        finally:
            _display.reset(token)
