"""`lsqfront serve`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import grpc
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lsqfront.remote.endpoint import DEFAULT_ADDRESS, Endpoint
from lsqfront_server import machine
from lsqfront_server.service.access import Access
from lsqfront_server.service.errors import StartError
from lsqfront_server.service.limits import JOB_MEMORY_SHARE
from lsqfront_server.service.logs import json_log
from lsqfront_server.service.process import reuse_freed_memory
from lsqfront_server.service.server import serve
from lsqfront_server.service.settings import Settings

_CORES, _MEMORY_MB = machine.cores(), machine.memory_bytes() >> 20
_DEFAULT_WORKERS = min(_CORES, 8, max(round(_MEMORY_MB / 4096), 2))
"""Each gets a fixed part of the memory, which must be enough for a large problem."""
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT, _SIZE, _SECONDS = click.IntRange(1), click.IntRange(0), click.FloatRange(0, 86400)
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def _flag(name: str, kind: Any, default: Any, text: str) -> Callable[[Any], Any]:
    """An option that the environment can set too."""
    variable = "LSQFRONT_" + name.upper().replace("-", "_")
    how = {"is_flag": True} if kind is bool else {"type": kind, "show_default": True}
    return click.option(
        f"--{name}", default=default, help=text, envvar=variable, show_envvar=True, **how
    )


@click.command("serve")
@_flag("listen", str, DEFAULT_ADDRESS, "HOST:PORT. Port 0 takes a free one.")
@_flag("scheduler", str, None, "Run jobs on the workers of this Dask scheduler.")
@_flag(
    "workers", _COUNT, None, "Processes (default: by cores and memory), or Dask workers to await."
)
@_flag("threads", _COUNT, _CORES, "BLAS threads, shared among the jobs that are running.")
@_flag("queue", _SIZE, 256, "Jobs that may wait, for each token.")
@_flag("max-unknowns", _COUNT, 200_000_000, "The most unknowns in one problem.")
@_flag("max-job-seconds", float, 86400.0, "The longest that one job may hold a worker.")
@_flag("max-upload-mb", _COUNT, _MEMORY_MB // 4, "The most MiB of uploads held at once.")
@_flag("upload-cache-mb", _SIZE, 512, "MiB of uploads kept for later requests.")
@_flag("memory-mb", _COUNT, None, "MiB for one worker. Default: 70% of memory over the workers.")
@_flag("cache-mb", _SIZE, 1024, "MiB of factors and bases that each worker keeps.")
@_flag("warm-up", _SECONDS, 8.0, "The most seconds to wait for kernels; 0 loads them on use.")
@_flag("drain", _SECONDS, 30.0, "Seconds for which calls may go on after SIGTERM.")
@_flag("token-file", _FILE, None, "Tokens to accept, one a line. LSQFRONT_TOKEN adds one.")
@_flag("operator-token-file", _FILE, None, "Tokens that also see and cancel every job.")
@_flag("allow-anonymous", bool, False, "Listen beyond loopback without a token.")
@_flag("tls-cert", _FILE, None, "The server's certificate chain, as PEM.")
@_flag("tls-key", _FILE, None, "The key of that certificate, as PEM.")
@_flag("tls-client-ca", _FILE, None, "Demand a client certificate signed by one of these.")
@_flag("metrics", str, None, "HOST:PORT for Prometheus metrics, /healthz and /readyz.")
@_flag("log-level", click.Choice(["info", "warning", "error"]), "info", "The least to log.")
@click.option("--stop-with-stdin", is_flag=True, help="Stop when standard input closes.")
@click.option("--check", is_flag=True, help="Exit 0 if the server at --listen is ready.")
def main(check: bool, log_level: str, **flags: Any) -> None:
    """Run a solver server."""
    if check:
        _check_health(flags["listen"], flags["tls_cert"])
        return
    flags["workers"] = flags["workers"] or (1 if flags["scheduler"] else _DEFAULT_WORKERS)
    sharing = 1 if flags["scheduler"] else flags["workers"]
    flags["memory_mb"] = flags["memory_mb"] or int(JOB_MEMORY_SHARE * _MEMORY_MB / sharing)
    try:
        settings = Settings(**flags)
        access = Access.read(settings)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    _tune_process()
    try:
        with json_log(log_level):
            uvloop.run(serve(settings, access))
    except StartError as error:
        raise click.ClickException(str(error)) from None


def _tune_process() -> None:
    reuse_freed_memory()
    sys.setswitchinterval(0.0005)  # A small call waits out this interval often if a thread is busy.


def _check_health(listen: str, certificate: Path | None) -> None:
    host, _, port = listen.rpartition(":")
    address = f"{_ANY_HOST.get(host, host)}:{port}"
    endpoint = Endpoint(address, tls=certificate is not None, allow_plaintext_token=True)
    try:
        # The call carries no token: health is open to all.
        with endpoint.open(grpc) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=5
            )
    except grpc.RpcError as error:
        raise click.ClickException(f"No answer from {address}: {error.details()}") from None
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        raise click.ClickException(f"The server at {address} is stopping, or has no worker.")
