"""Where a server is, and how to open a channel to it."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from lsqfront import __version__
from lsqfront.arrays import assign
from lsqfront.jobs import Job
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire import decode

DEFAULT_ADDRESS = "127.0.0.1:50051"
SERVICE = "lsqfront.v1.SolverService"
RETRY_HINT = "grpc-retry-pushback-ms"
JOB_TRAILER = "lsqfront-job"
USER_AGENT = "lsqfront/"
"""Goes before the client's version."""
PING_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 28_000),
    ("grpc.http2.ping_timeout_ms", 28_000),
    ("grpc.http2.max_pings_without_data", 0),
]
"""With these, either end notices within 40 s that the other has gone silent."""

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.primary_user_agent", USER_AGENT + __version__),
    *PING_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # gRPC's own retries cannot resume a sweep or upload again, so the client does its own.
    ("grpc.enable_retries", 0),
    # The server shares its time by connection, so each solver opens its own.
    ("grpc.use_local_subchannel_pool", 1),
]


def is_loopback(address: str) -> bool:
    """Whether HOST:PORT names this machine and nothing else."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def checked_token(token: str) -> str:
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("A token must be printable ASCII, without spaces.")
    return token


@dataclass(frozen=True)
class Endpoint:
    """The settings that `connect` takes."""

    address: str = ""
    """HOST:PORT. Default: $LSQFRONT_ADDRESS, or 127.0.0.1:50051."""
    token: str | None = field(default=None, repr=False)
    """Default: $LSQFRONT_TOKEN."""
    tls: bool = False
    """Encrypts, trusting the public authorities. `ca` and `cert` imply it."""
    ca: str | Path | None = None
    """A PEM file of the authorities to trust. Default: $LSQFRONT_CA."""
    cert: str | Path | None = None
    """A PEM file with this client's certificate, for mutual TLS. Default: $LSQFRONT_CERT."""
    key: str | Path | None = None
    """A PEM file with that certificate's key. Default: $LSQFRONT_KEY."""
    allow_plaintext_token: bool = False
    """Lets a token go to another host without TLS."""
    timeout: float | None = None
    """The most seconds for one solve, sweep or choice, after which it raises `TimeoutError`."""
    reconnect: float = 30.0
    """For how many seconds to keep trying a server that has gone away."""

    def __post_init__(self) -> None:
        for name in ("address", "token", "ca", "cert", "key"):
            given = getattr(self, name) or os.environ.get(f"LSQFRONT_{name.upper()}")
            assign(self, **{name: given or None})
        assign(self, address=self.address or DEFAULT_ADDRESS)
        assign(self, tls=bool(self.tls or self.ca or self.cert))
        if bool(self.cert) != bool(self.key):
            raise ValueError("Mutual TLS needs both cert and key.")
        if self.timeout is not None and not 0 < self.timeout < 1e9:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout}.")
        protected = self.tls or is_loopback(self.address) or self.allow_plaintext_token
        if self.token and checked_token(self.token) and not protected:
            raise ValueError(
                f"The token would travel to {self.address} in the clear. Pass tls=True, or "
                "allow_plaintext_token=True on a network that you trust."
            )

    @property
    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        return (("authorization", f"Bearer {self.token}"),) if self.token else None

    @property
    def call_options(self) -> dict[str, Any]:
        return {"timeout": self.timeout, "metadata": self.metadata}

    def open(self, library: Any, *more_options: tuple[str, int]) -> Any:
        """A channel from `grpc` or `grpc.aio`."""
        proxy = ("grpc.enable_http_proxy", int(not is_loopback(self.address)))
        options = [*_CHANNEL_OPTIONS, proxy, *more_options]
        if not self.tls:
            return library.insecure_channel(self.address, options)
        files = [Path(p).read_bytes() if p else None for p in (self.ca, self.key, self.cert)]
        return library.secure_channel(self.address, grpc.ssl_channel_credentials(*files), options)


class Stubs:
    """The service's calls on a channel of either kind. Those of a job pass serialized messages."""

    def __init__(self, channel: Any) -> None:
        self.streams = {
            name: channel.unary_stream(f"/{SERVICE}/{name}")
            for name in ("Solve", "Sweep", "Choose", "Explain")
        }
        self.solve_once = channel.unary_unary(f"/{SERVICE}/SolveOnce")
        self.exchange = channel.stream_stream(f"/{SERVICE}/Exchange")
        self.upload = channel.stream_unary(f"/{SERVICE}/Upload")
        self.find_missing = channel.unary_unary(f"/{SERVICE}/FindMissing")
        self.list_jobs = channel.unary_unary(f"/{SERVICE}/ListJobs", response_deserializer=_jobs)
        self.cancel_job = channel.unary_unary(
            f"/{SERVICE}/CancelJob", lambda id: pb.CancelJobRequest(id=id).SerializeToString()
        )


def _jobs(response: bytes) -> list[Job]:
    return [decode(job) for job in pb.ListJobsResponse.FromString(response).jobs]
