import pytest

from lsqfront_server.engine.factoring import cholesky


@pytest.fixture(params=sorted({cholesky.BACKEND, "SuperLU"}))
def backend(request, monkeypatch):
    """Runs a test with each installed library of sparse factors."""
    monkeypatch.setattr(cholesky, "BACKEND", request.param)
