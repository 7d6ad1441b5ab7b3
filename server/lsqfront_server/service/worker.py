"""A worker process: `python -m lsqfront_server.service.worker SETUP`, started by the pool."""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from lsqfront_server import engine
from lsqfront_server.service import preloading
from lsqfront_server.service.jobs import Kind
from lsqfront_server.service.limits import Limits
from lsqfront_server.service.link import Link
from lsqfront_server.service.memory import MemoryLimit
from lsqfront_server.service.process import die_with_parent, exit_abruptly, reuse_freed_memory
from lsqfront_server.service.runner import Runner

IDLE_SECONDS = 1.0
"""How long a worker must have had no job before it goes on loading kernels."""


def main(descriptor: int, limits: dict[str, Any], warm_up: bool, wait: float) -> None:
    """`wait` is the most seconds for which the warm-up may delay the first job."""
    die_with_parent()
    reuse_freed_memory()
    # A supervisor may signal the whole group; the server sees to its workers itself.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # With no handler to serve, the engine keeps long calls on this thread.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    allowed, description = Limits(**limits), engine.describe()
    exit_abruptly()
    memory_limit = MemoryLimit(allowed.memory_bytes)
    link, runner = Link(socket.socket(fileno=descriptor)), Runner(allowed, memory_limit)
    gc.freeze()  # Collections need not walk the imported modules.
    loading = preloading.steps(memory_limit) if warm_up else iter(())
    deadline, pause = time.monotonic() + wait, 0.0 if warm_up else None
    while pause is not None and time.monotonic() + pause < deadline:
        time.sleep(pause)
        pause = next(loading, None)
    gc.freeze()
    with suppress(ConnectionError):
        link.send([(Kind.READY, [description.encode()])])
        while True:
            if pause is not None:
                pause = IDLE_SECONDS
            while pause is not None and link.stays_idle(pause):
                pause = next(loading, None)
            job, threads = link.next_job()
            runner.run(job, link, threads)
    os._exit(0)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
