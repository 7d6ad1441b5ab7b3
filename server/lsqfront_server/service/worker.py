"""A worker process: `python -m lsqfront_server.service.worker SETUP`, started by the pool."""

from __future__ import annotations

import fcntl
import gc
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from threadpoolctl import ThreadpoolController

from lsqfront_server import engine
from lsqfront_server.service.jobs import Kind
from lsqfront_server.service.limits import Limits
from lsqfront_server.service.link import Link
from lsqfront_server.service.process import die_with_parent, reuse_freed_memory
from lsqfront_server.service.runner import Runner


def main(descriptor: int, limits: dict[str, int], warm_up: bool, wait: float) -> None:
    """`wait` is the most seconds for which the warm-up may delay the first job."""
    die_with_parent()
    reuse_freed_memory()
    # A supervisor may signal the whole group; the server drains, then stops its workers itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    link, runner = Link(socket.socket(fileno=descriptor)), Runner(Limits(**limits))
    description = engine.describe()
    if warm_up:
        # A replacement, which does not wait, lets the job that is queued for it go first.
        warming = threading.Timer(0.0 if wait else 1.0, _warm_up, [runner.engine])
        warming.daemon = True
        warming.start()
        warming.join(wait)
    libraries, modules, threads = ThreadpoolController(), len(sys.modules), 0
    gc.freeze()  # Collections need not walk the imported modules.
    with suppress(ConnectionError):
        link.send([(Kind.READY, [description.encode()])])
        while True:
            job, share = link.next_job()
            if modules != len(sys.modules):  # An import may have brought another BLAS.
                libraries, modules, threads = ThreadpoolController(), len(sys.modules), 0
            if threads != share:
                libraries.limit(limits=(threads := share))
            runner.run(job, link)
    os._exit(0)


def _warm_up(solver: engine.Engine) -> None:
    """The first worker of an install compiles what is missing; the others then load its work."""
    with open(engine.__file__) as install:
        try:
            fcntl.flock(install, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            with suppress(OSError):  # A file system may have no locks.
                fcntl.flock(install, fcntl.LOCK_SH)
        solver.warm_up()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
