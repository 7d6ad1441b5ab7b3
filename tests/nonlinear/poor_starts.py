"""Curve fits from seeded poor starts, judged by descent in high precision."""

from types import SimpleNamespace

import mpmath
import numpy as np

import lsqfront as lf

# The true parameters, given the span of t and the height of y.
MODELS = {
    "cooling": ("(a - c) * exp(-t / b) + c", lambda span, height: [height, span / 3, height / 4]),
    "decay": ("a * exp(-b * t) + c", lambda span, height: [height, 4 / span, height / 5]),
    "growth": ("a * exp(b * t)", lambda span, height: [height / 10, 2.5 / span]),
    "logistic": (
        "a / (1 + exp(-b * (t - c)))",
        lambda span, height: [height, 12 / span, span / 2],
    ),
    "gaussian": (
        "a * exp(-((t - b) / c) ** 2) + d",
        lambda span, height: [height, span / 2, span / 8, height / 5],
    ),
    "lorentzian": (
        "a / (1 + ((t - b) / c) ** 2)",
        lambda span, height: [height, span / 2, span / 12],
    ),
}
DIGITS = 120


def drawn(seed, models=MODELS):
    """Data in random units, and a start of ones or one that is off by up to 1,000 times."""
    rng = np.random.default_rng(seed)
    name = list(models)[seed % len(models)]
    text, typical = models[name]
    span, height = 10 ** rng.uniform(-1, 3.3), 10 ** rng.uniform(-1, 3)
    truth = np.array(typical(span, height))
    truth *= rng.uniform(0.7, 1.3, truth.size)
    names = "abcdefgh"[: truth.size]
    t = span * np.linspace(rng.choice([0, 0.05]), 1, rng.integers(12, 30))
    model = eval(f"lambda t, {', '.join(names)}: {text}", dict(vars(np)))
    y = model(t, *truth) + 0.02 * height * rng.standard_normal(t.size)
    start = truth * 10 ** rng.uniform(-3, 3, truth.size) * rng.choice([1, 1, 1, -1], truth.size)
    start = np.ones(truth.size) if rng.random() < 0.2 else start
    with np.errstate(all="ignore"):
        while not np.abs(model(t, *start)).max() < 1e150:
            start = (start + truth) / 2
    return SimpleNamespace(
        name=name,
        text=text,
        names=names,
        t=t,
        y=y,
        truth=truth,
        start=start,
        residual=lambda p: model(t, *p) - y,
    )


def stated(case, kind, **fields):
    if kind == "callable":
        return lf.NonlinearProblem(case.residual, case.start, **fields)
    start = dict(zip(case.names, case.start, strict=True))
    return lf.NonlinearProblem(f"{case.text} - y", start, data={"t": case.t, "y": case.y}, **fields)


@mpmath.workdps(DIGITS)
def descends(case, x, steps=40):
    """Whether Levenberg-Marquardt in high precision lowers the cost, or leads away from x."""
    functions = vars(mpmath) | {"arctan": mpmath.atan}
    model = eval(f"lambda t, {', '.join(case.names)}: {case.text}", functions)
    samples = [(mpmath.mpf(t), mpmath.mpf(y)) for t, y in zip(case.t, case.y, strict=True)]

    def residuals(p):
        return mpmath.matrix([model(t, *p) - y for t, y in samples])

    def jacobian(p):
        # Complex steps lose nothing to cancellation, however small the derivative.
        columns = []
        for k in range(len(p)):
            moved, step = list(p), (abs(p[k]) or 1) * mpmath.mpf(10) ** -DIGITS
            moved[k] += 1j * step
            columns.append([model(t, *moved).imag / step for t, _ in samples])
        return mpmath.matrix(columns).T

    p = origin = mpmath.matrix(list(x))
    r = residuals(p)
    first = cost = mpmath.norm(r) ** 2
    for _ in range(steps):
        J = jacobian(p) * mpmath.diag([abs(value) or 1 for value in p])
        gram, gradient = J.T * J, J.T * r
        lengths = [mpmath.sqrt(gram[k, k]) for k in range(len(p))]
        if min(lengths) < 1e-30 * mpmath.sqrt(cost):
            return True  # Deep in a plateau, where even this precision sees no slope.
        for power in (*range(-60, -12, 6), *range(-12, 8)):
            shift = mpmath.diag([length**2 * mpmath.mpf(10) ** power for length in lengths])
            shares = mpmath.lu_solve(gram + shift, -gradient)
            if mpmath.norm(shares) > 0.5:
                shares *= 0.5 / mpmath.norm(shares)
            trial = p + mpmath.diag([abs(value) or 1 for value in p]) * shares
            if mpmath.norm(reached := residuals(trial)) ** 2 < cost:
                break
        else:
            return False
        p, r, cost = trial, reached, mpmath.norm(reached) ** 2
        moved = max(abs(new - old) / abs(old or 1) for new, old in zip(p, origin, strict=True))
        if cost < first * (1 - 1e-7) or moved > 0.05:
            return True
        if power == -60 and mpmath.norm(shares) < 1e-6:
            return False
    # At a minimum the steps shrink; in a valley they go on.
    return power > 0 or mpmath.norm(shares) > 1e-4


def verdict(solver, case, problem, **options):
    """ "best", "local" (a true minimum above the best), "refused" or "false"; and the solution."""
    try:
        solution = solver.solve(problem, **options)
    except lf.SolveError as error:
        return "refused", error.solution
    if descends(case, solution.x):
        return "false", solution
    is_best = solution.costs["fit"] <= np.sum(case.residual(case.truth) ** 2)
    return "best" if is_best else "local", solution
