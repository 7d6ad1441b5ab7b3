import json
import shlex

import pytest
from click.testing import CliRunner

from lsqfront.cli.app import app
from lsqfront.files.tables import TableFormat, read_table


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line in a new folder that holds a small system, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "A.csv").write_text("1,0\n1,1\n1,2\n1,3\n")
    (tmp_path / "b.csv").write_text("1\n3\n2\n5\n")

    def run(line, code=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture(params=["local", "remote"])
def answer(request, run):
    """The JSON of a command, once in this process and once with --server."""
    remote = request.param == "remote"
    flags = f"--server {request.getfixturevalue('server_address')}" if remote else ""
    return lambda line, code=0: json.loads(run(f"{line} --json {flags}", code).stdout)


@pytest.fixture(params=["csv", "txt"])
def table(request, tmp_path):
    """Reads a text under both names, since a regular .csv is read straight to its types."""

    def read(text, **form):
        path = tmp_path / f"table.{request.param}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, TableFormat(**form))

    return read
