"""Small random problems with bounds and inequalities, and their answers in rational arithmetic."""

from fractions import Fraction

import numpy as np

import lsqfront as lf

HUGE = Fraction(10) ** 80
"""The ratio between one priority and the next: constraints, inf, finite weights, 0, and ‖x‖."""


def rational(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values, float))


def solve_definite(matrix, rhs):
    table = np.column_stack([matrix, rhs])
    for i in range(len(table)):
        pivot_row = table[i] / table[i, i]
        table -= np.outer(table[:, i], pivot_row)
        table[i] = pivot_row
    return table[:, -1]


def exact_answer(problem, weights):
    """x, or None if the problem is infeasible. A weight of 0 is the limit from above.

    Inequalities become bounded slack variables and priorities huge weights. Then Murty's rule,
    which cannot cycle, visits faces until one meets the optimality conditions exactly.
    """
    limits = {0: 1 / HUGE, np.inf: HUGE}
    rows = [limit.G.to_sparse().toarray() for limit in problem.limits.values()]
    G = np.vstack([np.zeros((0, problem.size)), *rows])
    size = problem.size + len(G)

    def widened(operator):
        return np.pad(operator.to_sparse().toarray(), ((0, 0), (0, len(G))))

    parts = [(HUGE**2, np.hstack([G, -np.eye(len(G))]), np.zeros(len(G)))] if len(G) else []
    parts += [(HUGE**2, widened(part.C), part.d) for part in problem.equalities.values()]
    constraints = len(parts)
    for name, term in problem.terms.items():
        weight = limits.get(weights[name]) or Fraction(weights[name])
        parts.append((weight, widened(term.A), term.b))
    parts = [(w, rational(A), rational(b)) for w, A, b in parts]
    norm = rational(np.diag(np.arange(size) < problem.size)) / HUGE**2
    hessian = norm + sum(w * (A.T @ A) for w, A, _ in parts)
    rhs = sum(w * (A.T @ b) for w, A, b in parts)
    boxes = [(problem.size, problem.bounds or (-np.inf, np.inf))]
    boxes += [(limit.G.shape[0], (limit.lower, limit.upper)) for limit in problem.limits.values()]
    lower, upper = (np.hstack([np.broadcast_to(box[k], n) for n, box in boxes]) for k in (0, 1))
    sides = np.zeros(size, int)
    while True:
        free = sides == 0
        x = rational(np.select([sides < 0, sides > 0], [lower, upper]))
        x[free] = solve_definite(hessian[free][:, free], (rhs - hessian @ x)[free])
        failing = (x < lower) | (x > upper) | (sides * (hessian @ x - rhs) > 0)
        if not failing.any():
            break
        first = failing.argmax()
        sides[first] = 0 if sides[first] else (-1 if x[first] < lower[first] else 1)
    unmet = [abs(A @ x - b).max() for _, A, b in parts[:constraints]]
    return None if max(unmet, default=0) > 1e-30 else x[: problem.size].astype(float).round(30)


def random_problem(seed, kind):
    """A problem and its weights. Small integers make ties and degenerate corners common."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 8))

    def draw(*shape):
        if kind == "generic":
            return rng.normal(size=shape)
        return rng.integers(-2, 3, shape) * (rng.random(shape) < 0.7).astype(float)

    units = 2.0 ** rng.integers(-20, 21, size) if kind == "scaled" else np.ones(size)
    rows = [int(rng.integers(1, size + 3)), int(rng.integers(1, size + 1))]
    terms = {
        name: lf.Term(draw(count, size) * units, 2 * draw(count))
        for name, count in zip(("fit", "other"), rows, strict=True)
    }
    lower = np.where(rng.random(size) < 0.8, draw(size).round(2) / 2, -np.inf)
    lower[0] = 0.0
    width = rng.choice([0, 1, 2, np.inf], size, p=[0.1, 0.3, 0.2, 0.4])
    upper = np.where(np.isfinite(lower), lower, 0.0) + width
    constraints = {}
    if rng.random() < 0.5:
        C = draw(int(rng.integers(1, size // 2 + 2)), size)
        reachable = kind != "generic" and rng.random() < 0.7
        d = C @ np.clip(draw(size), lower, upper) if reachable else draw(len(C))
        constraints["rows"] = lf.Equality(C * units, d)
    extremes = [1e-16, 1e-8, 1e8, 1e16]
    weight = rng.choice(extremes if kind == "stiff" else [0, 0.125, 1, 30, np.inf])
    problem = lf.Problem(terms, constraints, (lower / units, upper / units))
    return problem, {"fit": 1.0, "other": float(weight)}


def random_inequalities(seed, kind):
    """As `random_problem`, with rows that may repeat, add up to others or all meet in one point."""
    problem, weights = random_problem(seed, kind)
    rng, size = np.random.default_rng([seed, 1]), problem.size
    count = int(rng.integers(1, size + 3))
    is_generic = kind == "generic"
    G = rng.normal(size=(count, size)) if is_generic else rng.integers(-2, 3, (count, size)) * 1.0
    if count > 2 and not is_generic and rng.random() < 0.5:
        G[-1] = rng.choice([-1, 1, 2]) * G[0] + rng.choice([0, 1]) * G[1]
    inside = G @ rng.integers(-1, 2, size)
    below, above = rng.choice([0, 0.5, 2, np.inf], (2, count), p=[0.3, 0.15, 0.15, 0.4])
    if is_generic:
        above = above + rng.random(count)
    if kind == "scaled":
        G *= np.abs(problem.terms["fit"].A.values).max(axis=0).clip(2.0**-20)
    shift = rng.integers(-2, 3, count) * (rng.random() < 0.25)
    limit = lf.Inequality(G, inside - below + shift, inside + above + shift)
    bounds = problem.bounds if rng.random() < 0.3 else None
    kept = problem.constraints if rng.random() < 0.5 else {}
    return lf.Problem(problem.terms, {**kept, "limit": limit}, bounds), weights
