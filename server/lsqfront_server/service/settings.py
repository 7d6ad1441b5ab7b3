"""The settings of a server, and the combinations that it refuses."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import grpc

from lsqfront.remote.endpoint import checked_token, is_loopback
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
    max_upload_mb: int
    upload_cache_mb: int
    memory_mb: int
    cache_mb: int
    warm_up: float
    drain: float
    tokens: tuple[str, ...] = field(repr=False)
    allow_anonymous: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    metrics: str | None
    stop_with_stdin: bool

    def __post_init__(self) -> None:
        for address in filter(None, (self.listen, self.metrics)):
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or int(port) > 65535:
                raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:50051.")
            if not (is_loopback(address) or self.tokens or self.allow_anonymous):
                raise ValueError(
                    f"Other machines can reach {address}. Set LSQFRONT_TOKEN or --token-file, "
                    "or pass --allow-anonymous to let anybody in."
                )
        for token in self.tokens:
            checked_token(token)
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both --tls-cert and --tls-key.")

    @property
    def limits(self) -> Limits:
        return Limits(self.max_unknowns, self.memory_mb << 20, self.cache_mb << 20)

    def credentials(self) -> grpc.ServerCredentials | None:
        if self.tls_cert is None or self.tls_key is None:
            return None
        clients = self.tls_client_ca.read_bytes() if self.tls_client_ca else None
        pair = self.tls_key.read_bytes(), self.tls_cert.read_bytes()
        return grpc.ssl_server_credentials([pair], clients, require_client_auth=bool(clients))
