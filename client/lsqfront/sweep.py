"""A sweep under way: points stream through, and only what the front needs stays behind."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from typing import Self

from lsqfront.errors import SweepWarning
from lsqfront.requests import Request, SolveRequest, SweepRequest
from lsqfront.solution import Solution
from lsqfront.tradeoff.display import Display
from lsqfront.tradeoff.front import Entry, Front, ordered_front
from lsqfront.tradeoff.preview import detail, needs_detail, preview

KEPT_ENTRIES = 1000
"""An x with at most this many entries is its own preview, and stays in the front."""
PREVIEW_BYTES = 128 << 20
"""For the previews, and as much again for their details."""


class SweepRecord:
    """What has arrived so far. It does no I/O, so the blocking and asyncio sweeps share it."""

    def __init__(self, request: SweepRequest) -> None:
        self.cancelled = False
        self.failure: BaseException | None = None
        self.front: Front | None = None
        """Set by `finish`."""
        self._request = request
        self._entries: list[Entry] = []
        self._display = Display(request.problem)
        self._started = time.monotonic()
        self._preview_bytes = self._detail_bytes = 0
        self._warned = False

    def add(self, point: Solution) -> None:
        if not point.status.ok and not self._warned:
            self._warned = True
            warnings.warn(
                f"The point at weights {dict(point.weights)} is {point.status.name}, and the "
                f"sweep goes on; check each point's status. {point.message}",
                SweepWarning,
                stacklevel=3,
            )
        small, near = None, None
        # Points come coarse to fine, so those that fit the budget still span the front.
        has_room = self._preview_bytes < PREVIEW_BYTES
        if has_room and point.x is not None:
            small = preview(self._display, point.x)
            self._preview_bytes += small.nbytes
            if needs_detail(self._display) and self._detail_bytes < PREVIEW_BYTES:
                near = detail(self._display, point.x)
                self._detail_bytes += near.nbytes
        if has_room and point.x is not None and point.x.size <= KEPT_ENTRIES:
            kept = replace(point, x=point.x.copy())
        else:
            kept = replace(
                point, x=None, multipliers={}, null_space=None, standard_errors=None, minima=()
            )
        self._entries.append((kept, small, near))

    def require_whole(self) -> None:
        if self.failure is not None and not self.cancelled:
            raise RuntimeError(
                "The sweep was cut short. Call cancel() to accept the points that had arrived."
            ) from self.failure

    def knee_request(self) -> SolveRequest | None:
        """The solve that fetches the knee's x, where that was too large to keep."""
        if not self._request.solutions or all(point.x is not None for point, *_ in self._entries):
            return None
        knee = self._assembled(None).knee
        if knee is None or knee.x is not None:
            return None
        options = self._request.options
        if options.time_limit is not None:
            # This solve is part of the sweep, and has only what is left of its time.
            if (left := options.time_limit - (time.monotonic() - self._started)) <= 0:
                return None
            options = replace(options, time_limit=left)
        return SolveRequest(self._request.problem, knee.weights, options)

    def finish(self, knee: Solution | None) -> Front:
        self.front = self._assembled(knee)
        return self.front

    def _assembled(self, knee: Solution | None) -> Front:
        entries = self._entries
        if knee is not None and knee.status.ok:
            entries = [
                (replace(point, x=knee.x, multipliers=knee.multipliers), small, near)
                if point.weights == knee.weights
                else (point, small, near)
                for point, small, near in entries
            ]
        return ordered_front(self._request.problem, self._request.terms, entries)


class Sweep:
    """Iterate for each point as soon as it is ready, in any order; then ask for `front()`."""

    def __init__(
        self, request: SweepRequest, run: Callable[[Request], Generator[Solution, None, None]]
    ) -> None:
        self.count = request.count
        """How many points will come, or None where the solver picks them."""
        self._run = run
        self._record = SweepRecord(request)
        self._points = run(request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Solution:
        if self._record.cancelled:
            self._points.close()
        try:
            point = next(self._points)
        except StopIteration:
            raise
        except BaseException as failure:
            self._record.failure = failure
            raise
        self._record.add(point)
        return point

    def cancel(self) -> None:
        """Stops the sweep. `front()` then holds the points that had arrived."""
        self._record.cancelled = True
        # From another thread, a generator in mid-step is closed when it next yields.
        if not getattr(self._points, "gi_running", False):
            self._points.close()

    def front(self) -> Front:
        """Waits for the points still to come, and returns them all, ordered by weight."""
        self._record.require_whole()
        if self._record.front is not None:
            return self._record.front
        for _ in self:
            pass
        knee = None
        # With the solver closed the front is still whole; only its knee has no x.
        with suppress(ConnectionError):
            if request := self._record.knee_request():
                (knee,) = self._run(request)
        return self._record.finish(knee)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
