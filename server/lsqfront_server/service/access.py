"""Who may call."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import grpc

from lsqfront_server.service.errors import CallError


class Gate:
    """Maps a call to its tenant. With no tokens everybody is the same tenant."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # Looking up a digest takes a time that says nothing about any token.
        self._tenants = {_digest(token): f"token-{i}" for i, token in enumerate(tokens, 1)}

    def tenant(self, context: Any) -> str:
        """A name that is safe to log: the token's place in the list."""
        if not self._tenants:
            return "anonymous"
        header = dict(tuple(context.invocation_metadata() or ())).get("authorization", "")
        scheme, _, token = header.partition(" ")
        tenant = self._tenants.get(_digest(token))
        if scheme.lower() != "bearer" or tenant is None:
            message = "The token is missing or wrong; pass token= or set LSQFRONT_TOKEN."
            raise CallError(grpc.StatusCode.UNAUTHENTICATED, message)
        return tenant


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
