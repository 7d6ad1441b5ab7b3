"""Threads that help whoever asks. There may be none, so the caller must be able to do the work."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

from lsqfront_server.engine.backend.forking import in_child

Task = tuple[Future[None], Callable[[], None]]


class Pool:
    """Unlike a `ThreadPoolExecutor`, it queues nothing for threads that do not exist."""

    def __init__(self) -> None:
        self._empty()
        in_child(self._empty)

    def offer(self, work: Callable[[], None], count: int) -> list[Future[None]]:
        """Has up to `count` threads run `work`, as they come free."""
        with suppress(RuntimeError):  # A limit on memory or on threads allows no more.
            while self._size < count:
                threading.Thread(None, _serve, "kernels", (self._tasks,), daemon=True).start()
                self._size += 1
        futures: list[Future[None]] = [Future() for _ in range(min(count, self._size))]
        for future in futures:
            self._tasks.put((future, work))
        return futures

    def _empty(self) -> None:
        self._size = 0
        self._tasks: SimpleQueue[Task] = SimpleQueue()


def _serve(tasks: SimpleQueue[Task]) -> None:
    while True:
        _run(*tasks.get())


def _run(future: Future[None], work: Callable[[], None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)
