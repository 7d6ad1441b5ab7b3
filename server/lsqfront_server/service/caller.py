"""The far end of one call."""

from __future__ import annotations

import math
import time
from typing import Any

import grpc

from lsqfront.remote.endpoint import USER_AGENT
from lsqfront_server.service.access import Authenticator

_CLOCK_SLACK_SECONDS, _TIMEOUT_ROUNDING = 0.05, 0.02


class Caller:
    def __init__(self, context: Any) -> None:
        self.context = context
        self.tenant, self.is_operator = "", False
        self.job_id: str | None = None
        self.began = time.monotonic()
        left = context.time_remaining()
        self._timeout = math.inf if left is None else left
        self._metadata = dict(tuple(context.invocation_metadata() or ()))

    def identify(self, authenticator: Authenticator) -> None:
        self.tenant, self.is_operator = authenticator.identify(self._metadata)

    @property
    def version(self) -> str:
        """What the client says that it is."""
        agent = self._metadata.get("user-agent", "").partition(" ")[0][:64]
        if agent.startswith(USER_AGENT):
            return f"lsqfront {agent.removeprefix(USER_AGENT)}"
        return f"of an unstated version ({agent or 'no user agent'})"

    def code_on_leaving(self) -> grpc.StatusCode:
        """A client cancels at its deadline, which comes a little before the server's copy."""
        waited = (time.monotonic() - self.began) * (1 + _TIMEOUT_ROUNDING) + _CLOCK_SLACK_SECONDS
        is_late = waited >= self._timeout
        return grpc.StatusCode.DEADLINE_EXCEEDED if is_late else grpc.StatusCode.CANCELLED
