"""Whether the server is alive and ready, told by gRPC's health service and beside the metrics."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

import prometheus_client
import structlog
from grpc_health.v1 import health, health_pb2

from lsqfront.remote.endpoint import SERVICE
from lsqfront_server.service.errors import StartError

CHECK_SECONDS = 0.1
HUNG_SECONDS = 10.0
"""An event loop that has not turned for this long answers no call."""

log = structlog.get_logger()


class Probes:
    def __init__(self, obstacle: Callable[[], str]) -> None:
        """`obstacle` says why no worker can take a job, or is empty."""
        self.service = health.aio.HealthServicer()
        self._obstacle = obstacle
        self._reason: str | None = None
        self._checked = time.monotonic()

    async def update(self) -> None:
        self._checked = time.monotonic()
        if (reason := self._obstacle()) != self._reason:
            self._reason = reason
            statuses = health_pb2.HealthCheckResponse
            for name in (health.OVERALL_HEALTH, SERVICE):
                await self.service.set(name, statuses.NOT_SERVING if reason else statuses.SERVING)
            if reason:
                log.info("not ready", reason=reason)
            else:
                log.info("ready")

    async def follow(self) -> None:
        while True:
            await self.update()
            await asyncio.sleep(CHECK_SECONDS)

    def serve_http(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        try:
            server, _ = prometheus_client.start_http_server(int(port), host.strip("[]"))
        except OSError as error:
            raise StartError(f"Cannot serve metrics on {address}: {error}.") from None
        metrics: Any = server.get_app()

        def application(request: dict[str, Any], respond: Any) -> Iterable[bytes]:
            if (path := request["PATH_INFO"]) not in ("/healthz", "/readyz"):
                return metrics(request, respond)
            is_hung = time.monotonic() - self._checked > HUNG_SECONDS
            reason = "the event loop hangs" if is_hung else ""
            if path == "/readyz" and not reason:
                reason = "starting" if self._reason is None else self._reason
            status = "503 Service Unavailable" if reason else "200 OK"
            respond(status, [("Content-Type", "text/plain")])
            return [f"{reason or 'ok'}\n".encode()]

        server.set_app(application)
        log.info("metrics ready", address=f"{host}:{server.server_port}")
