"""The settings of a server, and the combinations that it refuses."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from lsqfront_server.service.limits import Limits


@dataclass(frozen=True)
class Settings:
    """One field for each flag of `lsqfront serve`, which describes them."""

    listen: str
    scheduler: str | None
    workers: int
    threads: int
    queue: int
    max_unknowns: int
    max_job_seconds: float
    max_upload_mb: int
    upload_cache_mb: int
    memory_mb: int
    cache_mb: int
    warm_up: float
    drain: float
    token_file: Path | None
    operator_token_file: Path | None
    allow_anonymous: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    metrics: str | None
    stop_with_stdin: bool

    def __post_init__(self) -> None:
        for address in (self.listen, *filter(None, [self.metrics])):
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or int(port) > 65535:
                raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:50051.")
        if not self.max_job_seconds > 0:
            raise ValueError("--max-job-seconds must be a positive number.")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both --tls-cert and --tls-key.")

    @property
    def limits(self) -> Limits:
        return Limits(self.max_unknowns, self.memory_mb << 20, self.cache_mb << 20)
