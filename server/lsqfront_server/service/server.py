"""A server's life: bind, start the workers, serve, drain."""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import grpc
import structlog
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lsqfront.launch import READY
from lsqfront.remote.endpoint import PING_OPTIONS, SERVICE, is_loopback
from lsqfront_server.service.access import Access, Authenticator
from lsqfront_server.service.calls import SolverService
from lsqfront_server.service.dispatch import Dispatcher
from lsqfront_server.service.errors import StartError
from lsqfront_server.service.executor import Executor
from lsqfront_server.service.fair_queue import FairQueue
from lsqfront_server.service.jobs import WorkerLostError
from lsqfront_server.service.limits import MAX_MESSAGE_BYTES
from lsqfront_server.service.pool import ProcessPool
from lsqfront_server.service.probes import Probes
from lsqfront_server.service.settings import Settings
from lsqfront_server.service.uploads import Uploads

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise two servers share a port without a word.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    *PING_OPTIONS,
]

log = structlog.get_logger()


async def serve(settings: Settings, access: Access) -> None:
    executor, authenticator = _executor(settings), Authenticator(access)
    asked, hurried = _stop_requests(settings)
    _reload_on_hangup(settings, authenticator)
    has_started = False

    def obstacle() -> str:
        if asked.is_set():
            return "stopping"
        if not has_started:
            return "starting"
        return "" if executor.has_worker else "no worker"

    server, probes = grpc.aio.server(options=_OPTIONS), Probes(obstacle)
    health_pb2_grpc.add_HealthServicer_to_server(probes.service, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME], server)
    address = _bind(server, settings, authenticator)
    if settings.metrics:
        probes.serve_http(settings.metrics)
    following = asyncio.create_task(probes.follow())
    try:
        queue = FairQueue(executor.slots, settings.queue)
        await _unless(asked, executor.start(queue.resize))
        if asked.is_set():
            return
        dispatcher = Dispatcher(executor, queue, settings.max_job_seconds)
        uploads = Uploads(settings.max_upload_mb << 20, settings.upload_cache_mb << 20)
        service = SolverService(dispatcher, uploads, authenticator, settings.limits)
        server.add_generic_rpc_handlers([service.handler()])
        await server.start()
        has_started = True
        await probes.update()
        gc.freeze()  # Collections need not walk the imported modules while calls wait.
        print(f"{READY}{address}", flush=True)
        await asked.wait()
        log.info("draining", seconds=settings.drain)
        await probes.update()
        await _unless(hurried, server.stop(settings.drain))
    except WorkerLostError:
        raise StartError("A worker could not start; its messages are above.") from None
    finally:
        await server.stop(0)
        await executor.close()
        following.cancel()


def _executor(settings: Settings) -> Executor:
    if settings.scheduler is None:
        return ProcessPool(settings.workers, settings.threads, settings.limits, settings.warm_up)
    try:
        from lsqfront_server.service.cluster.executor import Cluster
    except ImportError as error:
        raise StartError(f"--scheduler needs the extra lsqfront[cluster]: {error}.") from None
    return Cluster(settings.scheduler, settings.workers, settings.limits, settings.warm_up)


def _bind(server: grpc.aio.Server, settings: Settings, authenticator: Authenticator) -> str:
    try:
        if authenticator.certificates is None:
            port = server.add_insecure_port(settings.listen)
        else:
            credentials = grpc.dynamic_ssl_server_credentials(
                authenticator.certificates,
                lambda: authenticator.certificates,
                settings.tls_client_ca is not None,
            )
            port = server.add_secure_port(settings.listen, credentials)
    except RuntimeError:
        raise StartError(f"Cannot listen on {settings.listen}; check that it is free.") from None
    if authenticator.certificates is None and not is_loopback(settings.listen):
        log.warning("traffic is not encrypted; see --tls-cert")
    return f"{settings.listen.rpartition(':')[0]}:{port}"


def _reload_on_hangup(settings: Settings, authenticator: Authenticator) -> None:
    def reload() -> None:
        try:
            names = authenticator.update(Access.read(settings))
        except ValueError as error:
            log.error("access not reloaded; the former settings hold", reason=str(error))
        else:
            log.info("access reloaded", tokens=names)

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)


def _stop_requests(settings: Settings) -> tuple[asyncio.Event, asyncio.Event]:
    """The first event asks for a drain, and the second cuts it short."""
    loop, asked, hurried = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def ask() -> None:
        (hurried if asked.is_set() else asked).set()

    def watch_stdin() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        with suppress(RuntimeError):  # The loop may have closed already.
            loop.call_soon_threadsafe(hurried.set)
            loop.call_soon_threadsafe(asked.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, ask)
    if settings.stop_with_stdin:
        threading.Thread(target=watch_stdin, daemon=True).start()
    return asked, hurried


async def _unless(event: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    """Waits for the work to finish or the event to be set."""
    task, interruption = asyncio.create_task(work), asyncio.create_task(event.wait())
    await asyncio.wait([task, interruption], return_when=asyncio.FIRST_COMPLETED)
    interruption.cancel()
    if task.done():
        task.result()
