"""Reads a server's Prometheus counters."""

from __future__ import annotations

import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from stress.proxy import LOOPBACK


class Metrics:
    """Pass `address` to the server's --metrics."""

    def __init__(self) -> None:
        with socket.create_server((LOOPBACK, 0)) as free:
            self.address = f"{LOOPBACK}:{free.getsockname()[1]}"

    def counter(self, name: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.address}/metrics", timeout=10) as page:
            families = text_string_to_metric_families(page.read().decode())
        return next(f.samples[0].value for f in families if f.name == f"lsqfront_{name}")
