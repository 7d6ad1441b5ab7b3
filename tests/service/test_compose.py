"""docker-compose.yml, as Compose itself reads it. No container is started."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from lsqfront_server.service.command import main as serve

pytestmark = pytest.mark.skipif(
    shutil.which("docker-compose") is None, reason="docker-compose is not on the PATH"
)


def config(*flags, token="secret"):
    return subprocess.run(
        ["docker-compose", *flags, "config", "--format", "json"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LSQFRONT_TOKEN": token},
        capture_output=True,
        text=True,
    )


def test_without_the_profile_there_is_one_server():
    assert list(json.loads(config().stdout)["services"]) == ["server"]


def test_a_token_is_required():
    refusal = config(token="")
    assert refusal.returncode != 0
    assert "set LSQFRONT_TOKEN" in refusal.stderr


def test_only_the_servers_are_published_and_only_on_loopback():
    project = json.loads(config("--profile", "cluster").stdout)
    services = project["services"]
    assert {service["user"] for service in services.values()} == {"mambauser"}
    for name in ("server", "front"):
        assert [port["host_ip"] for port in services[name]["ports"]] == ["127.0.0.1"]
        assert services[name]["healthcheck"]["test"] == ["CMD", "lsqfront", "serve", "--check"]
    for name in ("scheduler", "worker"):
        assert "ports" not in services[name]
        assert "environment" not in services[name]
        assert list(services[name]["networks"]) == ["dask"]
    assert project["networks"]["dask"]["internal"]


def test_the_commands_parse():
    scheduler = pytest.importorskip("distributed.cli.dask_scheduler").main
    worker = pytest.importorskip("distributed.cli.dask_worker").main
    services = json.loads(config("--profile", "cluster").stdout)["services"]
    front, listener, joiner = (
        program.make_context(name, services[name]["command"][2:])
        for name, program in {"front": serve, "scheduler": scheduler, "worker": worker}.items()
    )
    address = "tcp://{host}:{port}".format(**listener.params)
    assert front.params["scheduler"] == joiner.params["scheduler"] == address
    assert not (listener.params["preload_argv"] or joiner.params["preload_argv"])
