"""Loads a worker's kernels before jobs need them. Run as a module, it compiles them all.

The loading comes between jobs and the compiling in another process, since neither could share
a worker's limit on memory with a job.
"""

from __future__ import annotations

import fcntl
import subprocess
import sys
import traceback
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import IO

from lsqfront_server import engine
from lsqfront_server.engine.backend.libraries import NotCompiled, loading_only
from lsqfront_server.service.memory import MemoryLimit
from lsqfront_server.service.process import die_with_parent, return_freed_memory

POLL_SECONDS = 0.2


def steps(memory_limit: MemoryLimit) -> Iterator[float]:
    """Does a brief piece of the work at a time, and yields the seconds to wait before the next."""
    with memory_limit.lifted():
        from lsqfront_server.engine.session.warm_up import samples, solve_sample

    has_compiled = False
    for request in samples():
        while True:
            try:
                with memory_limit.lifted(), loading_only():
                    solve_sample(request)
                break
            except NotCompiled:
                if has_compiled:
                    break
            except Exception:  # Jobs that need other kernels can still be served.
                traceback.print_exc()
                break
            has_compiled = yield from _compiling()
        return_freed_memory()
        yield 0.0


def _compiling() -> Generator[float, None, bool]:
    """Waits for the one compiler of this install, and says whether that was this worker's."""
    with open(engine.__file__) as install:
        try:
            fcntl.flock(install, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            while _is_locked(install):
                yield POLL_SECONDS
            return False
        except OSError:  # A file system may have no locks.
            pass
        # It inherits the lock, which so ends with it even if this worker is busy.
        compiler = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=install)
    while compiler.poll() is None:
        yield POLL_SECONDS
    return True


def _is_locked(install: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(install, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    return True


if __name__ == "__main__":
    die_with_parent()
    engine.Engine().warm_up()
