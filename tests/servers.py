"""Servers with tokens and a log that a test can read, and jobs that never end."""

import json
import os
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from threading import Thread

import psutil
import pytest

import lsqfront as lf
from lsqfront.launch import server_process

TOKENS = {"first": "first-secret", "second": "second-secret", "operator": "operator-secret"}
CYCLE = lf.NonlinearProblem("a**3 - 2*a + 2", {"a": 0.0})
ENDLESS = {"method": "gauss-newton", "max_iterations": 10**12}
"""Newton's method goes from 0 to 1 and back for ever on that cubic."""


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def fetch(address, path):
    """The status and text of a page."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        page = direct.open(f"http://{address}{path}", timeout=30)
    except urllib.error.HTTPError as refusal:
        page = refusal
    with page:
        return page.status, page.read().decode().strip()


class Background(Thread):
    """A call whose result or exception is kept."""

    def __init__(self, call, *arguments, **options):
        super().__init__(target=self._keep, args=(call, arguments, options), daemon=True)
        self.start()

    def _keep(self, call, arguments, options):
        try:
            self._outcome = call(*arguments, **options)
        except Exception as error:
            self._outcome = error

    def outcome(self):
        self.join(60)
        assert not self.is_alive()
        return self._outcome


class SharedServer(ExitStack):
    """Has a client for each of `TOKENS`, under its name."""

    def __init__(self, folder, *flags, tls=None):
        super().__init__()
        self.tokens, self._log, self._tls = folder / "tokens", folder / "log", tls or {}
        self.tokens.write_text(f"{TOKENS['first']}\n{TOKENS['second']}\n")
        flags = "--token-file", self.tokens, "--warm-up", 0, "--metrics", "127.0.0.1:0", *flags
        environment = os.environ | {"LSQFRONT_OPERATOR_TOKEN": TOKENS["operator"]}
        with self._log.open("w") as log:
            running = server_process(
                *map(str, flags), "--log-level", "info", env=environment, stderr=log
            )
            self.address, process = self.enter_context(running)
        self.process = psutil.Process(process.pid)
        self.first, self.second, self.operator = map(self.connect, TOKENS.values())
        self.metrics = self.logged(event="metrics ready")[0]["address"]

    def connect(self, token, **settings):
        settings = {"timeout": 120, **self._tls, **settings}
        return self.enter_context(lf.connect(self.address, token=token, **settings))

    def records(self, **fields):
        """Fails if any whole line of the log is not JSON."""
        records = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [record for record in records if fields.items() <= record.items()]

    def logged(self, **fields):
        return until(lambda: self.records(**fields))

    def running(self, owner):
        return [j for j in self.operator.jobs() if (j.owner, j.state) == (owner, "running")]

    def hog(self, solver, count=1):
        """Starts endless jobs, and returns when each has proved not to be small."""
        before = len(self.records(event="job is not small"))
        calls = [Background(solver.solve, CYCLE, **ENDLESS) for _ in range(count)]
        until(lambda: len(self.records(event="job is not small")) >= before + count)
        return calls

    def cancel_all(self):
        for job in self.operator.jobs():
            self.operator.cancel(job.id)
        until(lambda: fetch(self.metrics, "/readyz")[0] == 200)


def shared_server(*flags):
    """The fixtures of one server for a module, which each test finds idle."""

    @pytest.fixture(scope="module")
    def module_server(tmp_path_factory):
        with SharedServer(tmp_path_factory.mktemp("server"), *flags) as server:
            yield server

    @pytest.fixture
    def server(module_server):
        yield module_server
        module_server.cancel_all()

    return module_server, server
