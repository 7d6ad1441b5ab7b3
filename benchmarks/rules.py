"""How near each rule comes to the best weight, and what it and an automatic sweep cost."""

from collections import defaultdict

import numpy as np

import lsqfront as lf
from benchmarks import loss_truths
from benchmarks.harness import Row, timed, timed_sweep
from benchmarks.truths import trials

SWEEP = "A sweep with no weights"


def rules(trial):
    return {
        "Auto()": lf.Auto(),
        "Auto(sigma)": lf.Auto(trial.sigma),
        "GCV()": lf.GCV(),
        "Discrepancy(sigma)": lf.Discrepancy(trial.sigma),
        "Knee()": lf.Knee(),
    }


def best_weight(trial):
    """The weight whose x is nearest to the truth, and that error."""
    solver, errors = lf.local(), {}

    def look(weights):
        for point in solver.sweep(trial.problem, trial.term, weights):
            if point.status.ok and 0 < point.weights[trial.term] < np.inf:
                errors[point.weights[trial.term]] = trial.error(point.x)
        return min(errors, key=errors.get)

    best = look(look(None) * np.logspace(-1, 1, 41))
    return best, errors[best]


def quickest(work):
    """Each run has a new solver. One that takes milliseconds is the best of three."""
    runs = [timed(lambda: work(lf.local()))]
    while len(runs) < 3 and runs[0][0] < 0.5:
        runs.append(timed(lambda: work(lf.local())))
    return min(runs, key=lambda run: run[0])


def measure(trial):
    """By rule: its error over the best weight's, its seconds, and those of the plain sweep."""
    problem, term = trial.problem, trial.term
    best, least = best_weight(trial)
    useful = best * np.logspace(-2, 3, 50)
    plain, _ = quickest(lambda solver: timed_sweep(solver, problem, term, useful))

    def chosen(solver, rule):
        try:
            return trial.error(solver.choose(problem, term, rule).x) / least
        except lf.SolveError:
            return np.inf

    found = {SWEEP: (quickest(lambda solver: timed_sweep(solver, problem, term, None))[0], None)}
    for name, rule in rules(trial).items():
        found[name] = quickest(lambda solver, rule=rule: chosen(solver, rule))
    return {name: (ratio, seconds, plain) for name, (seconds, ratio) in found.items()}


def row(work, results):
    ratios, seconds, plain = zip(*results, strict=True)
    shares = np.divide(seconds, plain)
    note, slowest = f"median time {np.median(shares):.1f} sweeps", int(shares.argmax())
    if ratios[0] is not None:
        within = sum(ratio <= 1.5 for ratio in ratios)
        note += (
            f"; error over the best: median {np.median(ratios):.3f}, "
            f"at most 1.5 in {within} of {len(ratios)}, worst {max(ratios):.3g}"
        )
    peer = "our 50-weight sweep"
    return Row(work, peer, seconds[slowest], plain[slowest], must=1 / 3, note=note)


def known_truths(_):
    """In process, since a server would know each problem from the rule before."""
    by_rule, by_kind = defaultdict(list), defaultdict(list)
    for trial in trials():
        results = measure(trial)
        by_kind[trial.kind].append(results["Auto()"])
        for name, result in results.items():
            by_rule[name].append(result)
    for name, results in by_rule.items():
        yield row(name if name == SWEEP else f"`{name}`", results)
    for kind, results in by_kind.items():
        yield row(f"`Auto()`: {kind.lower().replace('ar(1)', 'AR(1)')}", results)


def measure_with_losses(trial):
    """The errors of `Auto()` and `Auto(sigma)` over the best weight's; the seconds of the first,
    and those of a sweep of 13 weights over the decade around its choice.
    """
    problem, term, errors = trial.problem, trial.term, {}
    seconds, chosen = quickest(lambda solver: solver.choose(problem, term, lf.Auto()))
    weights = chosen.weights[term] * np.logspace(-0.5, 0.5, 13)
    plain, _ = quickest(lambda solver: timed_sweep(solver, problem, term, weights))
    while len(errors) < 60 and weights.size:
        for point in lf.local().sweep(problem, term, weights):
            errors[point.weights[term]] = trial.error(point.x) if point.status.ok else np.inf
        best = min(errors, key=errors.get)
        onward = int(best == max(errors)) - int(best == min(errors))
        weights = best * np.logspace(onward / 8, onward, 8)[: 8 * abs(onward)]
    told = lf.local().choose(problem, term, lf.Auto(trial.sigma or None))
    return *(trial.error(each.x) / errors[best] for each in (chosen, told)), seconds, plain


def with_losses(_):
    by_kind = defaultdict(list)
    for trial in loss_truths.trials():
        by_kind[trial.kind].append(measure_with_losses(trial))
    for kind, results in by_kind.items():
        alone, told, seconds, plain = np.transpose(results)
        note = (
            f"error over the best in {len(alone)}: median {np.median(alone):.3f}, worst "
            f"{alone.max():.3g}; with sigma, {np.median(told):.3f} and {told.max():.3g}"
        )
        work = f"`Auto()` with losses: {kind.lower()}"
        yield Row(work, "our 13-weight sweep", seconds.sum(), plain.sum(), note=note)


CASES = {"truths": known_truths, "losses": with_losses}
