"""The server's log: JSON lines on stderr, and nothing else."""

from __future__ import annotations

import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

_STDERR = 2
_GRPC_LINE = re.compile(r"([IWEF])\d{4} [\d:. ]+ \S+\] (.*)")
_GRPC_PREAMBLE = "WARNING: All log messages before absl::InitializeLog"

log = structlog.get_logger()


@contextmanager
def json_log(level: str) -> Iterator[None]:
    """gRPC's core and the workers write to the descriptor itself, so a pipe takes its place."""
    stream = os.fdopen(os.dup(_STDERR), "w")
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.WriteLoggerFactory(stream),
        cache_logger_on_first_use=True,
    )
    source, sink = os.pipe()
    os.dup2(sink, _STDERR)
    os.close(sink)
    forwarding = threading.Thread(target=_forward, args=(source,), daemon=True)
    forwarding.start()
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(stream.fileno(), _STDERR)
        forwarding.join(1)


def _forward(source: int) -> None:
    with open(source, errors="replace") as lines:
        for line in map(str.rstrip, lines):
            if not (match := _GRPC_LINE.fullmatch(line)):
                if line and not line.startswith(_GRPC_PREAMBLE):
                    log.error("library output", text=line)
            elif "handshake" in match[2].lower():
                log.warning("TLS handshake failed", reason=match[2])
            else:
                (log.warning if match[1] in "IW" else log.error)("gRPC", text=match[2])
