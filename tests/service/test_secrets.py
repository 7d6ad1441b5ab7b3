"""Token files and certificates: what stops a start, and what SIGHUP changes."""

import os
import signal
from types import SimpleNamespace

import pytest
import trustme
from click.testing import CliRunner

from lsqfront_server.service import command
from lsqfront_server.service.access import Authenticator
from lsqfront_server.service.errors import CallError
from tests.servers import TOKENS, SharedServer, until
from tests.service.test_faults import LARGE, SMALL, WEIGHTS, assert_each_point_once


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs `serve` up to the point where it would listen, with files of the given contents."""
    started = []

    async def serve(settings, access):
        started.append(Authenticator(access))

    def run(env=None, **files):
        flags = []
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
            flags += [f"--{name.replace('_', '-')}", str(tmp_path / name)]
        result = CliRunner().invoke(command.main, flags, env=env)
        return SimpleNamespace(code=result.exit_code, text=result.output, authenticators=started)

    monkeypatch.setattr(command, "serve", serve)
    monkeypatch.setattr(command, "_tune_process", lambda: None)
    return run


def accepts(authenticator, token):
    try:
        return authenticator.identify({"authorization": f"Bearer {token}"})
    except CallError:
        return None


@pytest.mark.parametrize(("mark", "ending"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_comments_in_a_token_file_are_no_tokens(start, mark, ending):
    lines = ["# staff", "#old-token", "", "  one  ", "\t# café", "t#wo"]
    (authenticator,) = start(token_file=(mark + ending.join(lines)).encode()).authenticators
    tried = ["#", "staff", "# staff", "#old-token", "old-token", "", "one", "t#wo", "t"]
    assert [token for token in tried if accepts(authenticator, token)] == ["one", "t#wo"]


def test_an_operator_s_token_alone_closes_the_server_to_others(start):
    (authenticator,) = start(operator_token_file=b"chief\n").authenticators
    assert accepts(authenticator, "chief").is_operator
    assert not accepts(authenticator, "")


AUTHORITY = trustme.CA()
PAIR, OTHER = (AUTHORITY.issue_cert("127.0.0.1") for _ in range(2))
CERTIFICATE, KEY = PAIR.cert_chain_pems[0].bytes(), PAIR.private_key_pem.bytes()
TLS = {"tls_cert": CERTIFICATE, "tls_key": KEY}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"token_file": b"good\nsecret # staff\n"}, "line 2"),
        ({"token_file": b"secret\tother"}, "line 1"),
        ({"token_file": "secret".encode("utf-16")}, "line 1"),
        ({"token_file": b"# secret\n\n"}, "holds no token"),
        ({"operator_token_file": b""}, "holds no token"),
        ({"env": {"LSQFRONT_TOKEN": "a secret"}}, "LSQFRONT_TOKEN"),
        ({"env": {"LSQFRONT_TOKEN": ""}}, "set but empty"),
        ({"env": {"LSQFRONT_TLS_CLIENT_CA": ""}, **TLS}, "set but empty"),
        ({"tls_client_ca": b"", **TLS}, "no PEM certificate"),
        ({"tls_client_ca": b"# none yet\n", **TLS}, "no PEM certificate"),
        ({"tls_client_ca": KEY, **TLS}, "no PEM certificate"),
        ({"tls_client_ca": AUTHORITY.cert_pem.bytes()[:300], **TLS}, "no PEM certificate"),
        (TLS | {"tls_key": OTHER.private_key_pem.bytes()}, "its own key"),
        (TLS | {"tls_key": b""}, "its own key"),
        (TLS | {"tls_cert": b""}, "its own key"),
    ],
)
def test_an_access_setting_that_cannot_be_honoured_stops_the_start(start, settings, complaint):
    result = start(**settings)
    assert (result.code, result.authenticators) == (2, [])
    assert complaint in " ".join(result.text.split())
    assert "secret" not in result.text


def certify(folder, name):
    """Puts a new authority's files where the server reads them, and returns a client's."""
    authority = trustme.CA()
    for path in ("clients.pem", f"{name}-ca.pem"):
        authority.cert_pem.write_to_path(folder / path)
    for path in ("server.pem", f"{name}.pem"):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            folder / path
        )
    return {"ca": folder / f"{name}-ca.pem", "cert": folder / f"{name}.pem", "key": folder / path}


def test_sighup_rereads_tokens_and_certificates_and_drops_no_call(tmp_path):
    old = certify(tmp_path, "old")
    flags = ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.pem"]
    flags += ["--tls-client-ca", tmp_path / "clients.pem", "--workers", 1]
    with SharedServer(tmp_path, *flags, tls=old) as server:

        def hang_up(event):
            before = len(server.records(event=event))
            os.kill(server.process.pid, signal.SIGHUP)
            until(lambda: len(server.records(event=event)) > before)

        def solves(token, **tls):
            return server.connect(token, reconnect=0, **tls).solve(SMALL).status.ok

        sweep = server.first.sweep(LARGE, "size", WEIGHTS)
        first = next(sweep)
        assert server.second.jobs() == []
        new = certify(tmp_path, "new")
        server.tokens.write_text(f"newcomer\n{TOKENS['second']}\n")
        hang_up("access reloaded")
        assert server.connect("newcomer", **new).jobs() == []  # It has the first token's line.
        assert_each_point_once(first, sweep)
        assert len(server.records(event="job started")) == 1
        with pytest.raises(PermissionError):
            server.first.solve(SMALL)
        assert server.second.solve(SMALL).status.ok
        assert solves("newcomer", **new)
        for stale in (old, old | {"ca": new["ca"]}, {"ca": new["ca"], "cert": None, "key": None}):
            with pytest.raises(ConnectionError):
                solves("newcomer", **stale)
        assert server.logged(event="TLS handshake failed")

        for damaged in (tmp_path / "clients.pem", server.tokens):
            damaged.write_text("")
            hang_up("access not reloaded; the former settings hold")
            assert solves("newcomer", **new)
            with pytest.raises(PermissionError):
                solves(None, **new)
            with pytest.raises(ConnectionError):
                solves("newcomer", ca=new["ca"], cert=None, key=None)
