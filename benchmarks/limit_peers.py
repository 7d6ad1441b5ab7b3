"""A problem with limits as PIQP, OSQP and Clarabel take it."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

import lsqfront as lf


def _csc(matrix):
    """PIQP misreads a matrix whose indices are not sorted."""
    return sp.csc_matrix(matrix).sorted_indices()


@dataclass
class Conic:
    """Minimise xᵀPx/2 + qᵀx with Cx = d, l ≤ Gx ≤ u, bounds, and balls (F, radii, rows each)."""

    P: sp.csc_matrix
    q: np.ndarray
    C: sp.csc_matrix | None
    d: np.ndarray | None
    G: sp.csc_matrix | None
    sides: np.ndarray | None
    bounds: np.ndarray | None
    balls: list

    @staticmethod
    def of(problem, weights=None):
        """It leaves out each step that the problem does not need, so as to be quick."""
        P, q = None, np.zeros(problem.size)
        for name, term in problem.terms.items():
            A, weight = term.A.to_sparse(), (weights or {}).get(name, term.weight)
            weighted = A.T if weight == 1 else weight * A.T
            if term.row_weights is not None:
                weighted = weighted @ sp.diags_array(1.0 * term.row_weights)
            P = weighted @ A if P is None else P + weighted @ A
            q -= 0.0 if term.b is None else weighted @ term.b
        equalities = list(problem.equalities.values())
        rows = [each for each in problem.limits.values() if isinstance(each, lf.Inequality)]
        balls = [each for each in problem.limits.values() if isinstance(each, lf.NormLimit)]
        d = [np.zeros(part.C.shape[0]) if part.d is None else part.d for part in equalities]
        sides = [_filled(each.lower, each.upper, count=each.G.shape[0]) for each in rows]
        return Conic(
            _csc(P),
            q,
            _stacked(equalities),
            np.concatenate(d) if d else None,
            _stacked(rows),
            np.hstack(sides) if sides else None,
            problem.bounds and _filled(*problem.bounds, count=problem.size),
            [(each.F.to_sparse(), each.at_most, each.F.shape[0] // each.count) for each in balls],
        )

    def reordered(self, order):
        """In the unknowns x[order]."""
        C, G = (None if M is None else _csc(M[:, order]) for M in (self.C, self.G))
        bounds = None if self.bounds is None else self.bounds[:, order].copy()
        P = _csc(self.P[order][:, order])
        return Conic(P, self.q[order], C, self.d, G, self.sides, bounds, [])

    def piqp(self, tol, multistage=False):
        """The solver, set up."""
        import piqp

        solver = piqp.SparseSolver()
        if multistage:
            solver.settings.kkt_solver = piqp.KKTSolver.sparse_multistage
        for setting in ("eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel"):
            setattr(solver.settings, setting, tol)
        sides, bounds = ((None, None) if s is None else s for s in (self.sides, self.bounds))
        solver.setup(self.P, self.q, self.C, self.d, self.G, *sides, *bounds)
        return solver

    def by_piqp(self, tol):
        (solver := self.piqp(tol)).solve()
        return solver.result.x.copy()

    def two_sided(self):
        """All the linear rows and their sides, the equalities first."""
        rows, sides = [self.C], [np.array([self.d, self.d])]
        if self.G is not None:
            rows, sides = [*rows, self.G], [*sides, self.sides]
        if self.bounds is not None:
            bounded = np.isfinite(self.bounds).any(axis=0)
            rows.append(sp.eye_array(self.q.size, format="csr")[bounded])
            sides.append(self.bounds[:, bounded])
        return _csc(sp.vstack(rows)), np.hstack(sides)

    def clarabel(self, tol, units):
        """The solver, set up for the unknowns x / units, with rows and cost of size one."""
        import clarabel

        scale = sp.diags_array(units)
        per_row = 1 / abs(self.C @ scale).max(axis=1).toarray().ravel()
        rows, sides = [sp.diags_array(per_row) @ self.C @ scale], [per_row * self.d]
        cones = [clarabel.ZeroConeT(self.d.size)]
        for F, radii, height in self.balls:
            count, places = F.shape[0] // height, np.arange(F.shape[0])
            lift = sp.csr_array((np.ones(places.size), (places + places // height + 1, places)))
            rows.append(lift @ F @ scale / radii.max())
            sides.append(
                np.kron(np.broadcast_to(radii / radii.max(), count), np.eye(height + 1)[0])
            )
            cones += [clarabel.SecondOrderConeT(height + 1)] * count
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tol
        P = scale @ self.P @ scale
        size = np.median(P.diagonal()[P.diagonal() > 0])
        matrices = _csc(sp.triu(P / size)), units * self.q / size, _csc(sp.vstack(rows))
        return clarabel.DefaultSolver(*matrices, np.concatenate(sides), cones, settings)


def _stacked(constraints):
    matrices = [part.operator.to_sparse() for part in constraints]
    if len(matrices) > 1:
        return _csc(sp.vstack(matrices))
    return sp.csc_matrix(matrices[0]) if matrices else None


def _filled(lower, upper, count):
    sides = np.empty((2, count))
    sides[0], sides[1] = lower, upper
    return sides
