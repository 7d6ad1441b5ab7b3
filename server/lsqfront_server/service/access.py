"""Who may call: tokens and certificates, as their files say now."""

from __future__ import annotations

import hashlib
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import grpc

from lsqfront.remote.endpoint import checked_token, is_loopback
from lsqfront_server.service.errors import CallError
from lsqfront_server.service.settings import Settings

TOKEN_VARIABLES = "LSQFRONT_TOKEN", "LSQFRONT_OPERATOR_TOKEN"
_FILE_VARIABLES = [
    f"LSQFRONT_{name}"
    for name in ("TOKEN_FILE", "OPERATOR_TOKEN_FILE", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA")
]


@dataclass(frozen=True)
class Access:
    tokens: list[str] = field(repr=False)
    operator_tokens: list[str] = field(repr=False)
    certificates: grpc.ServerCertificateConfiguration | None

    @classmethod
    def read(cls, settings: Settings) -> Access:
        """Raises `ValueError` for any setting that cannot be honoured."""
        # An empty variable is most often a secret that a script failed to fetch.
        for name in _FILE_VARIABLES + ([] if settings.allow_anonymous else [*TOKEN_VARIABLES]):
            if os.environ.get(name) == "":
                raise ValueError(f"{name} is set but empty. Give it a value, or unset it.")
        files = settings.token_file, settings.operator_token_file
        try:
            tokens, operator_tokens = map(_tokens, files, TOKEN_VARIABLES)
            certificates = _certificates(settings)
        except OSError as error:
            raise ValueError(f"Cannot read {error.filename}: {error.strerror}.") from None
        for address in filter(None, (settings.listen, settings.metrics)):
            if not (is_loopback(address) or tokens or operator_tokens or settings.allow_anonymous):
                raise ValueError(
                    f"Other machines can reach {address}. Set LSQFRONT_TOKEN or --token-file, "
                    "or pass --allow-anonymous to let anybody in."
                )
        return cls(tokens, operator_tokens, certificates)


class Identity(NamedTuple):
    tenant: str
    """A name for the token that is safe to log."""
    is_operator: bool = False


class Authenticator:
    """Maps a call to its tenant. With no tokens everybody is the same tenant."""

    def __init__(self, access: Access) -> None:
        self._names: dict[bytes, str] = {}
        self.update(access)

    def update(self, access: Access) -> list[str]:
        """Returns the tokens' names, in order. A token keeps its name, and so its data."""
        self.certificates = access.certificates
        # Looking up a digest takes a time that says nothing about any token.
        self._identities: dict[bytes, Identity] = {}
        names = []
        for token in access.tokens + access.operator_tokens:
            digest = _digest(token)
            names.append(self._names.setdefault(digest, f"token-{len(self._names) + 1}"))
            self._identities[digest] = Identity(names[-1], token in access.operator_tokens)
        return names

    def identify(self, metadata: Mapping[str, str]) -> Identity:
        if not self._names:
            return Identity("anonymous")
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        identity = self._identities.get(_digest(token))
        if scheme.lower() != "bearer" or identity is None:
            message = "The token is missing or wrong; pass token= or set LSQFRONT_TOKEN."
            raise CallError(grpc.StatusCode.UNAUTHENTICATED, message)
        return identity


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _tokens(file: Path | None, variable: str) -> list[str]:
    """The file's tokens, then the variable's. An error names the place, never the token."""
    found = {}
    if file is not None:
        lines = map(str.strip, file.read_text("utf-8-sig", errors="replace").split("\n"))
        for number, line in enumerate(lines, 1):
            if line and not line.startswith("#"):
                found[f"{file}, line {number}"] = line
        if not found:
            raise ValueError(f"{file} holds no token.")
    if token := os.environ.get(variable):
        found[variable] = token
    for place, token in found.items():
        try:
            checked_token(token)
        except ValueError as error:
            advice = "" if place == variable else " A comment takes a line that starts with #."
            raise ValueError(f"{place}: {error}{advice}") from None
    return list(found.values())


def _certificates(settings: Settings) -> grpc.ServerCertificateConfiguration | None:
    """gRPC takes any bytes, and fails at each handshake or not at all, so `ssl` checks them."""
    chain, key, authorities = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if chain is None or key is None:
        return None
    pair = key.read_bytes(), chain.read_bytes()
    clients = authorities.read_bytes() if authorities else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain, key, password="")
    except ssl.SSLError:
        raise ValueError(
            f"--tls-cert {chain} and --tls-key {key} are not a PEM certificate and its own key, "
            "without a passphrase."
        ) from None
    if clients is not None:
        try:
            context.load_verify_locations(cadata=clients.decode("ascii", errors="ignore"))
        except (ssl.SSLError, ValueError):
            raise ValueError(
                f"--tls-client-ca {authorities} holds no PEM certificate, or a damaged one."
            ) from None
    return grpc.ssl_server_certificate_configuration([pair], clients)
