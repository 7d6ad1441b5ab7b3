import pytest

from lsqfront_server.engine.factoring import suitesparse


@pytest.fixture(params=["CHOLMOD", "SuperLU"] if suitesparse.is_usable() else ["SuperLU"])
def backend(request, monkeypatch):
    """Runs a test with each usable library of sparse factors."""
    if request.param == "SuperLU":
        monkeypatch.setattr(suitesparse, "obstacle", lambda: "it is set aside")
