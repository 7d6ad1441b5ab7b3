"""Readers for the public reference problems. Each takes the `data` fixture's folder."""

import re
from dataclasses import dataclass

import numpy as np
import scipy.io
import scipy.sparse as sp

import lsqfront as lf
from lsqfront_server.engine.linalg.factors.superlu import mmd_order

MAROS_MESZAROS = {
    "AUG2D": "1.6874118e6",
    "AUG2DC": "1.8183681e6",
    "AUG2DQP": "6237012",
    "AUG3D": "554.06773",
    "AUG3DC": "771.26244",
    "AUG3DCQP": "993.36215",
    "AUG3DQP": "675.23767",
    "CONT-050": "-4.5638509",
    "CVXQP1_M": "1087511.6",
    "DPKLO1": "0.37009622",
    "DTOC3": "235.26248",
    "DUALC8": "18309.359",
    "GENHS28": "0.92717369",
    "GOULDQP2": "0.0001842745",
    "HS21": "-99.960000",
    "HS51": "0.00000000000000",
    "HS52": "5.3266476",
    "HS53": "4.0930233",
    "KSIP": "0.57579794",
    "LASER": "2409601.4",
    "LISWET1": "36.122402",
    "MOSARQP2": "-1597.4821",
    "QPCBOEI1": "11503914",
    "STADAT3": "-35.779453",
    "YAO": "197.70426",
}
"""The optima, to the digits that are known. That of LISWET1 is Maros and Mészáros's own."""

NIST_DEGREES = {
    "Norris": 1,
    "Pontius": 2,
    "NoInt1": 1,
    "NoInt2": 1,
    "Filip": 10,
    "Longley": 1,
    **{f"Wampler{number}": 5 for number in range(1, 6)},
}


def _find(folder, name):
    return next(path for path in sorted(folder.rglob(f"{name}.*")) if ".rra" not in path.suffixes)


def nist_linear(data, name):
    """The design matrix, the response, and the certified coefficients and standard errors."""
    lines = _find(data / "nist_linear", name).read_text().splitlines()
    certified = np.array([line.split()[1:] for line in lines if re.match(r"\s+B\d+\s+-?\d", line)])
    table = np.loadtxt(lines[60:])
    columns = [] if name.startswith("NoInt") else [np.ones((len(table), 1))]
    columns += [table[:, 1:] ** power for power in range(1, NIST_DEGREES[name] + 1)]
    return np.hstack(columns), table[:, 0], *certified.astype(float).T


def stored_matrix(folder, name):
    """A Matrix Market or SuiteSparse matrix, and its right-hand side or else ones."""
    path = _find(folder, name)
    if ".mat" in path.suffixes:
        stored = scipy.io.loadmat(path, simplify_cells=True)["Problem"]
        matrix, target = stored["A"], stored.get("b")
    else:
        matrix = scipy.io.mmread(path, spmatrix=False)
        target = next(map(scipy.io.mmread, folder.glob(f"{name}_*")), None)
    target = np.ones(matrix.shape[0]) if target is None else np.ravel(target)
    return sp.csr_array(matrix, dtype=float), target


@dataclass
class QuadraticProgram:
    """Minimise xᵀPx/2 + qᵀx + r, written as a least-squares problem."""

    problem: lf.Problem
    P: sp.csr_array
    q: np.ndarray
    r: float

    def objective(self, x):
        return x @ (self.P @ x) / 2 + self.q @ x + self.r


def maros_meszaros(data, name):
    """One of Maros and Mészáros's programs, whose q must lie in the range of P."""
    stored = scipy.io.loadmat(_find(data / "maros_meszaros", name), spmatrix=False)
    P, A = (sp.csr_array(stored[key].astype(float)) for key in "PA")
    q, r, lower, upper = (stored[key].astype(float).ravel() for key in "qrlu")
    lower, upper = np.where(lower < -1e19, -np.inf, lower), np.where(upper > 1e19, np.inf, upper)
    equal, rows = lower == upper, A.shape[0] - q.size
    constraints = {"rows": lf.Equality(A[equal], lower[equal])} if equal.any() else {}
    if (limited := np.flatnonzero(~equal[:rows])).size:
        constraints["limits"] = lf.Inequality(A[limited], lower[limited], upper[limited])
    bounds = np.where(equal, -np.inf, lower)[rows:], np.where(equal, np.inf, upper)[rows:]
    problem = lf.Problem({"cost": lf.Term(*_square_root(P, q))}, constraints, bounds)
    return QuadraticProgram(problem, P, q, r.item())


def _square_root(P, q):
    """A sparse F, and g, with FᵀF = P and Fᵀg = −q: Cholesky's factor without its zero rows."""
    if P.count_nonzero() == np.count_nonzero(P.diagonal()):
        kept = np.flatnonzero(P.diagonal())
        root = sp.diags_array(np.sqrt(P.diagonal()), format="csr")[kept]
        target = -q[kept] / np.sqrt(P.diagonal()[kept])
    else:
        left, rows = np.column_stack([P.toarray(), -q]), []
        floor = 1e-11 * P.diagonal()
        for k in mmd_order(P + sp.eye_array(q.size, format="csr")):
            if left[k, k] > floor[k]:
                rows.append(row := left[k] / np.sqrt(left[k, k]))
                touched = np.flatnonzero(row[:-1])
                left[touched] -= np.outer(row[touched], row)
            left[:, k] = 0.0
        root, target = sp.csr_array(np.array(rows)[:, :-1]), np.array(rows)[:, -1]
    if not np.allclose(root.T @ target, -q):
        raise ValueError("The linear cost is outside the range of P.")
    return root, target
