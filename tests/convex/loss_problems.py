"""Random problems with losses, and their minimum by Clarabel from a formulation of their own."""

import clarabel
import numpy as np
import scipy.sparse as sp

import lsqfront as lf

LOSSES = ["squared", "l1", "l1", "huber", "max"]


def random_problem(seed):
    """Small integers make ties common. Some have limits, which may conflict."""
    rng = np.random.default_rng(seed)
    size, is_whole = int(rng.integers(1, 25)), seed % 3 == 1

    def draw(*shape):
        if is_whole:
            return rng.integers(-2, 3, shape) * (rng.random(shape) < 0.6).astype(float)
        return rng.normal(size=shape)

    terms, kinds = {}, rng.choice(LOSSES, rng.integers(1, 4)).tolist()
    if set(kinds) == {"squared"}:
        kinds[-1] = "l1"
    for name, loss in zip(("fit", "other", "third"), kinds, strict=False):
        shape, height = rng.integers(4) if terms else rng.integers(1, 4), int(rng.integers(1, 4))
        rows = height * int(rng.integers(1, size + 3))
        A = [np.eye(size), draw(rows, size), draw(rows, size), np.eye(size, k=1) - np.eye(size)][
            shape
        ]
        rows = len(A)
        groups = [
            None,
            None,
            rng.integers(0, rows // 2 + 1, rows),
            rows if rows % height else height,
        ][rng.integers(4)]
        labels = labels_of(groups, rows)
        shares = 10 ** rng.uniform(-1, 1, rows)[labels] * (rng.random(rows) < 0.85)
        b = 3 * draw(rows) if name == "fit" or rng.random() < 0.3 else None
        weight = 1.0 if name == "fit" else 10 ** rng.uniform(-3, 3)
        row_weights = shares if rng.random() < 0.3 else None
        terms[name] = lf.Term(A, b, weight, row_weights, loss, 10 ** rng.uniform(-2, 1), groups)
    inside, constraints = draw(size), {}
    if rng.random() < 0.25:
        C = draw(int(rng.integers(1, size // 2 + 2)), size)
        constraints["rows"] = lf.Equality(C, C @ inside)
    if rng.random() < 0.25:
        G = draw(int(rng.integers(1, size + 3)), size)
        room = rng.choice([0, 0.5, np.inf], (2, len(G)), p=[0.2, 0.4, 0.4])
        shift = G @ inside + (rng.random() < 0.1) * draw(len(G))
        constraints["sides"] = lf.Inequality(G, shift - room[0], shift + room[1])
    if rng.random() < 0.15:
        F = draw(2 * int(rng.integers(1, 4)), size)
        constraints["balls"] = lf.NormLimit(F, 1.0, F @ inside + 0.4, groups=2)
    bounds = (inside - rng.choice([0, 1, np.inf], size), inside + rng.choice([1, np.inf], size))
    return lf.Problem(terms, constraints, bounds if rng.random() < 0.25 else None)


def in_other_units(problem, seed):
    """The same problem in x / units, with costs times a factor. Both are powers of two."""
    rng = np.random.default_rng([seed, 1])
    units, factor = 2.0 ** rng.integers(-20, 21, problem.size), 2.0 ** int(rng.integers(-40, 41))
    terms, constraints = {}, {}
    for name, t in problem.terms.items():
        gain = 2.0 ** int(rng.integers(-20, 21))
        weight = factor * t.weight / gain ** (1 if t.loss in ("l1", "max") else 2)
        A, b = gain * t.A.values * units, None if t.b is None else gain * t.b
        terms[name] = lf.Term(A, b, weight, t.row_weights, t.loss, gain * t.loss_scale, t.groups)
    for name, part in problem.constraints.items():
        sides = part.right_hand_side
        extra = {"groups": part.groups} if isinstance(part, lf.NormLimit) else {}
        sides = sides if isinstance(sides, tuple) else (sides,)
        constraints[name] = type(part)(part.operator.values * units, *sides, **extra)
    bounds = problem.bounds and tuple(side / units for side in problem.bounds)
    return lf.Problem(terms, constraints, bounds), units


def labels_of(groups, rows):
    if groups is None or np.ndim(groups) == 0:
        return np.arange(rows) // (groups or 1)
    return np.unique(groups, return_inverse=True)[1]


def rows_of(term):
    """The matrix, data, labels and group weights, without the rows of weight 0."""
    A = sp.csr_array(term.A.to_sparse())
    rows = A.shape[0]
    shares = np.ones(rows) if term.row_weights is None else 1.0 * term.row_weights
    kept = np.flatnonzero(shares)
    groups = None if term.loss == "squared" else term.groups
    _, first, labels = np.unique(labels_of(groups, rows)[kept], True, True)
    return (
        A[kept],
        (np.zeros(rows) if term.b is None else term.b)[kept],
        labels,
        shares[kept][first],
    )


def cost_of(term, x):
    A, b, labels, w = rows_of(term)
    lengths, s = np.sqrt(np.bincount(labels, (A @ x - b) ** 2)), term.loss_scale
    if term.loss == "max":
        return (w * lengths).max(initial=0)
    huber = np.where(lengths <= s, lengths**2, 2 * s * lengths - s**2)
    return w @ {"squared": lengths**2, "l1": lengths, "huber": huber}[term.loss]


def total_cost(problem, x, weights=None):
    weights = problem.default_weights | (weights or {})
    return sum(weights[name] * cost_of(term, x) for name, term in problem.terms.items())


def violation(problem, x):
    lower, upper = problem.bounds or (-np.inf, np.inf)
    found = [lower - x, x - upper]
    for part in problem.constraints.values():
        image = part.operator.apply(x)
        if isinstance(part, lf.Equality):
            found.append(abs(image - (0 if part.d is None else part.d)))
        elif isinstance(part, lf.Inequality):
            found += [part.lower - image, image - part.upper]
        else:
            image = image - (0 if part.centre is None else part.centre)
            found.append(np.sqrt(np.bincount(part.labels(), image**2)) - part.at_most)
    return max(0, *map(np.max, found))


class ConeProgram:
    """Minimises ½vᵀPv + qᵀv with h − Gv in cones. v is x, and then what each loss needs."""

    def __init__(self, problem, weights=None):
        self.size, self.blocks = problem.size, []
        self.curvature, self.q = [np.zeros(self.size)], [np.zeros(self.size)]
        for name, term in problem.terms.items():
            self._add_term(term, (problem.default_weights | (weights or {}))[name])
        sides = [(sp.eye_array(self.size, format="csr"), *problem.bounds)] if problem.bounds else []
        for part in problem.constraints.values():
            M = sp.csr_array(part.operator.to_sparse())
            zero = np.zeros(M.shape[0])
            if isinstance(part, lf.Equality):
                self._add([(0, M)], zero if part.d is None else part.d, "Zero")
            elif isinstance(part, lf.Inequality):
                sides.append((M, part.lower, part.upper))
            else:
                centre = zero if part.centre is None else part.centre
                radii = np.broadcast_to(part.at_most, part.count)
                self._add_balls([(0, M)], centre, part.labels(), [], radii)
        for M, *pair in sides:
            for sign, side in zip((-1, 1), pair, strict=True):
                side = np.broadcast_to(side, M.shape[0])
                finite = np.flatnonzero(np.isfinite(side))
                self._add([(0, sign * M[finite])], sign * side[finite], "Nonnegative")

    def solver(self, tol, units=1.0):
        """`units` has the sizes expected of x."""
        curvature, q = np.concatenate(self.curvature), np.concatenate(self.q)
        G = sp.vstack([self._placed(parts, h.size, q.size) for parts, h, _ in self.blocks], "csc")
        h = np.concatenate([h for _, h, _ in self.blocks])
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tol
        cones = [cone for _, _, own in self.blocks for cone in own]
        return clarabel.DefaultSolver(
            sp.diags_array(curvature, format="csc"), q, G, h, cones, settings
        )

    def _unknowns(self, curvature, q):
        first = sum(map(len, self.q))
        curvature, q = np.broadcast_arrays(curvature, q)
        self.curvature.append(curvature)
        self.q.append(q)
        return first

    def _add_term(self, term, weight):
        A, b, labels, w = rows_of(term)
        parts, identity = [(0, A)], sp.eye_array(b.size, format="csr")
        if not (b.size and weight):
            return
        if term.loss in ("squared", "huber"):
            parts.append((self._unknowns(2 * weight * w[labels], 0.0), -identity))
        if term.loss == "squared":
            self._add(parts, b, "Zero")
            return
        if term.loss == "max":
            heads = self._unknowns(np.zeros(1), weight), sp.csr_array(-1 / w[:, None])
        else:
            price = weight * w * (2 * term.loss_scale if term.loss == "huber" else 1)
            heads = self._unknowns(0.0, price), -sp.eye_array(w.size, format="csr")
        if w.size > labels.size - 1:
            for sign in -1, 1:
                own = [(first, sign * M) for first, M in parts]
                self._add([*own, (heads[0], heads[1][labels])], sign * b, "Nonnegative")
        else:
            self._add_balls(parts, b, labels, [heads], np.zeros(w.size))

    def _add(self, parts, h, kind):
        self.blocks.append((parts, h, [getattr(clarabel, f"{kind}ConeT")(h.size)]))

    def _add_balls(self, parts, centre, labels, heads, radii):
        order = np.argsort(np.append(np.arange(radii.size), labels), kind="stable")
        lift = sp.eye_array(order.size, format="csr")[order]
        placed = [(first, lift[:, : radii.size] @ M) for first, M in heads]
        placed += [(first, lift[:, radii.size :] @ M) for first, M in parts]
        cones = [clarabel.SecondOrderConeT(int(count) + 1) for count in np.bincount(labels)]
        self.blocks.append((placed, lift @ np.append(radii, centre), cones))

    @staticmethod
    def _placed(parts, rows, columns):
        shifted = (M @ sp.eye_array(M.shape[1], columns, k=first) for first, M in parts)
        return sum(shifted, sp.csr_array((rows, columns)))


def by_clarabel(problem, weights=None, tol=1e-12):
    """A minimiser, or None if the constraints conflict."""
    program = ConeProgram(problem, weights)
    if not program.blocks:
        return np.zeros(problem.size)
    found = program.solver(tol).solve()
    return None if "PrimalInfeasible" in str(found.status) else np.array(found.x[: problem.size])
