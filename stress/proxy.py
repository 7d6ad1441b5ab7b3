"""A loopback TCP proxy that stops after a set number of bytes to let a fault happen."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeAlias

Direction: TypeAlias = Literal["up", "down"]
LOOPBACK = "127.0.0.1"


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards to the loopback port `target`, or hangs up on new clients while that is None."""

    daemon_threads = True

    def __init__(self, target: int) -> None:
        super().__init__((LOOPBACK, 0), socketserver.BaseRequestHandler)
        self.target: int | None = target
        self.address = f"{LOOPBACK}:{self.server_address[1]}"
        self.connections = 0
        self.is_mute = False
        """Passes nothing on, as if the network had failed."""
        self.bytes = {"up": 0, "down": 0}
        self._trap: tuple[Direction, int, Callable[[], None]] | None = None
        self._ends: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def after(self, direction: Direction, count: int, fault: Callable[[], None]) -> None:
        """Calls `fault` once `count` bytes have passed, and holds that direction meanwhile."""
        self._trap = direction, count, fault

    def cut(self) -> None:
        for end in self._ends.copy():
            _hang_up(end)

    def server_close(self) -> None:
        self.shutdown()
        self.cut()
        super().server_close()

    def finish_request(self, client: Any, address: Any) -> None:
        if (port := self.target) is None:
            return
        with suppress(ConnectionError), socket.create_connection((LOOPBACK, port)) as server:
            self.connections += 1
            self._ends |= {client, server}
            up = threading.Thread(target=self._pump, args=("up", client, server), daemon=True)
            up.start()
            self._pump("down", server, client)
            up.join()
            self._ends -= {client, server}

    def _pump(self, direction: Direction, source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while data := source.recv(1 << 16):
                self.bytes[direction] += len(data)
                trap = self._trap
                if trap and trap[0] == direction and self.bytes[direction] >= trap[1]:
                    self._trap = None
                    trap[2]()
                if not self.is_mute:
                    sink.sendall(data)
        except OSError:
            pass  # One end has gone, and the other follows.
        finally:
            _hang_up(source)
            _hang_up(sink)


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
