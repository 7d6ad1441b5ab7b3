from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

import lsqfront as lf
from lsqfront_server.engine.linalg.factors import suitesparse

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_finish(session):
    """Test processes that run side by side would spend their time waiting on BLAS's threads."""
    if hasattr(session.config, "workerinput"):
        threadpool_limits(1)


@pytest.fixture(scope="session")
def data():
    """The folder of public reference problems, which is kept outside the project."""
    if not DATA.is_dir():
        pytest.skip("the public reference problems are not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def server_address():
    from lsqfront.launch import running_server

    with running_server("--workers", "1") as address:
        yield address


@pytest.fixture
def local():
    with lf.local() as solver:
        yield solver


@pytest.fixture
def remote(server_address):
    with lf.connect(server_address) as solver:
        yield solver


@pytest.fixture(params=["local", "remote"])
def solver(request):
    """Runs a test once in this process and once over gRPC."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["SuiteSparse", "SuperLU"] if suitesparse.is_usable() else ["SuperLU"])
def backend(request, monkeypatch):
    """Runs a test with each usable library of sparse factors."""
    if request.param == "SuperLU":
        monkeypatch.setattr(suitesparse, "obstacle", lambda: "it is set aside")
