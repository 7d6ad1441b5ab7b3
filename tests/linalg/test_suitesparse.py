"""scikit-sparse is used only where it works."""

import os
import subprocess
import sys

import pytest

SOLVES = """
import numpy as np, scipy.sparse as sp, lsqfront as lf
from lsqfront_server import engine
rows = sp.csr_array(np.triu(np.ones((5, 5))))
problem = lf.Problem({"fit": lf.Term(rows, rows @ np.arange(5.0))})
for method in ("cholesky", "kkt", "qr"):
    assert np.allclose(lf.local().solve(problem, method=method).x, np.arange(5.0))
print(engine.describe())
"""


@pytest.mark.parametrize(
    ("package", "spqr", "said"),
    [
        ("__version__ = '0.4.16'", "", "0.4.16 is too old"),
        ("__version__ = '0.10.0'", "raise ImportError('no libcholmod')", "loaded: no libcholmod"),
        ("raise ValueError('numpy.dtype size changed')", "", "loaded: numpy.dtype"),
        ("raise ModuleNotFoundError(name='sksparse')", "", "is absent"),
    ],
)
def test_an_old_or_broken_install_gives_way_to_superlu(tmp_path, package, spqr, said):
    (tmp_path / "sksparse").mkdir()
    for name, source in {"__init__": package, "amd": "", "spqr": spqr}.items():
        (tmp_path / "sksparse" / f"{name}.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    line = subprocess.check_output([sys.executable, "-c", SOLVES], env=environment, text=True)
    assert "SuperLU" in line
    assert said in line
