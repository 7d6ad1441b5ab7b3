"""Watches a server from a process of its own, so that busy clients do not slow its probes."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

PROBE_SECONDS = 0.1
PROBES_PER_MEMORY_SAMPLE = 5


@dataclass
class Readings:
    health_seconds: list[float] = field(default_factory=list)
    health_failures: int = 0
    memory_bytes: list[int] = field(default_factory=list)
    """The resident memory of the server and its workers, at even intervals."""


def watch(address: str, pid: int, seconds: float) -> Readings:
    readings, server = Readings(), psutil.Process(pid)
    with grpc.insecure_channel(address) as channel:
        grpc.channel_ready_future(channel).result(10)
        check = health_pb2_grpc.HealthStub(channel).Check
        end = time.monotonic() + seconds
        while (began := time.monotonic()) < end:
            status = None
            with suppress(grpc.RpcError):
                status = check(health_pb2.HealthCheckRequest(), timeout=10).status
            readings.health_seconds.append(time.monotonic() - began)
            readings.health_failures += status != health_pb2.HealthCheckResponse.SERVING
            if len(readings.health_seconds) % PROBES_PER_MEMORY_SAMPLE == 1:
                with suppress(psutil.NoSuchProcess):
                    family = [server, *server.children()]
                    readings.memory_bytes.append(sum(p.memory_info().rss for p in family))
            time.sleep(PROBE_SECONDS)
    return readings
