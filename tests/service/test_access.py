"""Tokens, TLS, limits set by flag, metrics and logs."""

import hashlib
import json
import os
import urllib.request
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import trustme
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import lsqfront as lf
from lsqfront.launch import server_process
from lsqfront.remote.endpoint import Endpoint, is_loopback
from lsqfront.v1 import service_pb2 as pb
from lsqfront.v1.service_pb2_grpc import SolverServiceStub
from lsqfront_server.service.command import main
from tests.service.test_calls import shrinkage

SMALL = shrinkage([2.0, 4.0])
TOKENS = ("first-secret", "second-secret")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with mutual TLS, two tokens, two workers, tight limits and metrics."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    files = {name: folder / name for name in ("ca", "server", "client", "tokens", "log")}
    authority.cert_pem.write_to_path(files["ca"])
    for name in ("server", "client"):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[name])
    files["tokens"].write_text(TOKENS[0])
    flags = ["--tls-cert", files["server"], "--tls-key", files["server"]]
    flags += ["--tls-client-ca", files["ca"], "--token-file", files["tokens"]]
    flags += ["--workers", 2, "--warm-up", 0, "--metrics", "127.0.0.1:0", "--log-level", "info"]
    variables = {"TOKEN": TOKENS[1], "MAX_UPLOAD_MB": "4", "MAX_UNKNOWNS": "500000"}
    env = os.environ | {f"LSQFRONT_{name}": value for name, value in variables.items()}
    with (
        files["log"].open("w") as log,
        server_process(*map(str, flags), env=env, stderr=log) as (address, _),
    ):
        tls = {"ca": files["ca"], "cert": files["client"], "key": files["client"]}
        yield SimpleNamespace(address=address, tls=tls, log=files["log"])


@pytest.fixture
def client(guarded):
    with lf.connect(guarded.address, token=TOKENS[0], **guarded.tls) as solver:
        yield solver


@pytest.mark.parametrize("token", [None, "wrong-secret"])
def test_a_missing_or_wrong_token_is_refused(guarded, token):
    solver = lf.connect(guarded.address, token=token, **guarded.tls)
    with solver, pytest.raises(PermissionError, match="token"):
        solver.solve(SMALL)


@pytest.mark.parametrize("given", [(), ("ca",), ("cert", "key")])
def test_both_certificates_are_checked(guarded, given):
    tls = {name: guarded.tls[name] for name in given}
    solver = lf.connect(guarded.address, token=TOKENS[0], reconnect=0, **tls)
    with solver, pytest.raises(ConnectionError):
        solver.solve(SMALL)


def test_one_token_s_uploads_are_invisible_to_another(guarded, client):
    b = np.arange(50_000.0)
    np.testing.assert_allclose(client.solve(shrinkage(b)).x, b / 2)
    question = pb.FindMissingRequest(handles=[hashlib.sha256(b).hexdigest()])
    with Endpoint(guarded.address, **guarded.tls).open(grpc) as channel:
        ask = SolverServiceStub(channel).FindMissing
        answers = [ask(question, metadata=[("authorization", f"Bearer {t}")]) for t in TOKENS]
    assert [len(answer.handles) for answer in answers] == [0, 1]


def test_evicted_uploads_are_sent_again_and_limits_are_named(client):
    problems = [shrinkage(np.full(100_000, value)) for value in range(1, 6)]
    for value in [1, 2, 3, 4, 5, 1]:
        np.testing.assert_allclose(client.solve(problems[value - 1]).x, value / 2)
    with pytest.raises(lf.ProblemError, match="--max-upload-mb"):
        client.solve(shrinkage(np.ones(400_000)))
    with pytest.raises(lf.ProblemError, match="--max-unknowns"):
        client.solve(lf.Problem({"size": lf.Term(lf.ops.Identity(500_001))}))


def test_a_multistart_over_two_workers_finds_both_roots(client):
    problem = lf.NonlinearProblem("a**2 - 4", {"a": 1.0}, region=(-5, 5))
    minima = client.solve(problem, starts=16).minima
    assert sorted(minimum.x.item() for minimum in minima) == pytest.approx([-2, 2])
    assert sum(minimum.starts for minimum in minima) == 16


def test_logs_and_metrics_count_calls_and_hold_no_secret(guarded, client):
    assert len(list(client.sweep(SMALL, "size", [1, 2, 3]))) == 3
    client.solve(SMALL)
    text = guarded.log.read_text()
    records = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    assert {"method": "Sweep", "code": "OK", "tenant": "token-1"} in [
        {key: record.get(key) for key in ("method", "code", "tenant")} for record in records
    ]
    address = next(record["address"] for record in records if record["event"] == "metrics ready")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(f"http://{address}/metrics").read().decode()
    (calls,) = (f for f in text_string_to_metric_families(page) if f.name == "lsqfront_calls")
    assert [s.value for s in calls.samples if s.labels == {"method": "Sweep", "code": "OK"}] == [1]
    assert "secret" not in text + page + repr(Endpoint(guarded.address, token=TOKENS[0]))


def test_only_this_machine_counts_as_loopback():
    assert all(map(is_loopback, ["127.0.0.1:1", "127.8.0.1:1", "[::1]:1", "localhost:1"]))
    assert not any(map(is_loopback, ["0.0.0.0:1", "[::]:1", ":1", "127.0.0.1.invalid:1"]))


def test_a_token_does_not_leave_in_the_clear_unless_told_to():
    # An Endpoint only holds settings: it opens nothing.
    with pytest.raises(ValueError, match="in the clear"):
        Endpoint("solver.invalid:50051", token="secret")
    assert Endpoint("solver.invalid:50051", token="secret", tls=True).metadata
    assert Endpoint("solver.invalid:50051", token="secret", allow_plaintext_token=True).metadata


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--listen", "0.0.0.0:0"], "--allow-anonymous"),
        (["--metrics", "0.0.0.0:0"], "--allow-anonymous"),
        (["--listen", "50051"], "HOST:PORT"),
        (["--tls-client-ca", __file__], "--tls-cert"),
    ],
)
def test_unsafe_settings_are_refused(monkeypatch, flags, complaint):
    monkeypatch.delattr("lsqfront_server.service.command.serve")  # Nothing must get as far.
    result = CliRunner().invoke(main, flags)
    assert result.exit_code == 2
    assert complaint in result.output


def test_the_health_probe(server_address, guarded):
    assert CliRunner().invoke(main, ["--check", "--listen", server_address]).exit_code == 0
    assert CliRunner().invoke(main, ["--check", "--listen", guarded.address]).exit_code == 1


def test_a_taken_port_is_not_shared(server_address, capfd):
    with pytest.raises(RuntimeError), server_process("--listen", server_address):
        pass
    assert f"Cannot listen on {server_address}" in capfd.readouterr().err
