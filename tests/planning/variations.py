"""Changes to a large problem that users make, each of which a fast method must notice."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from lsqfront import ops


def units(rng, case):
    """Each operator is multiplied by a number of either sign, and the data by another."""
    fit, penalty = case.problem.terms.values()
    of_fit, of_penalty = (rng.choice([-1.0, 1.0], 2) * 2.0 ** rng.integers(-10, 11, 2)).tolist()
    shift = 2 * np.log10(abs(of_fit / of_penalty))
    return _with_terms(
        replace(case, exponents=tuple(np.add(case.exponents, shift))),
        fit=replace(fit, A=of_fit * fit.A, b=fit.b * of_fit * 10 ** rng.uniform(-8, 8)),
        penalty=replace(penalty, A=of_penalty * penalty.A),
    )


def compositions(rng, case):
    """The same penalty, behind a stack of one or a product with the identity."""
    penalty = case.problem.terms["penalty"]
    rows, columns = penalty.A.shape
    forms = [
        ops.Stack([penalty.A]),
        penalty.A @ ops.Identity(columns),
        ops.Identity(rows) @ penalty.A,
    ]
    return _with_terms(case, penalty=replace(penalty, A=forms[rng.integers(3)]))


def plain_matrices(rng, case):
    terms = case.problem.terms.items()
    return _with_terms(case, **{name: replace(term, A=term.A.to_sparse()) for name, term in terms})


def weighted_penalty(rng, case):
    """As in smoothing that keeps edges: as row weights, or as a diagonal operator."""
    penalty = case.problem.terms["penalty"]
    roots = 2.0 ** -rng.integers(0, rng.integers(2, 7), penalty.A.shape[0])
    if rng.random() < 0.5:
        return _with_terms(case, penalty=replace(penalty, row_weights=roots**2))
    return _with_terms(case, penalty=replace(penalty, A=ops.Diagonal(roots) @ penalty.A))


def penalty_target(rng, case):
    penalty = case.problem.terms["penalty"]
    target = 0.1 * rng.standard_normal(penalty.A.shape[0])
    return _with_terms(replace(case, unpenalised=None), penalty=replace(penalty, b=target))


def third_term(rng, case):
    size = case.problem.size
    prior = rng.standard_normal(size) if rng.random() < 0.5 else None
    term = lf.Term(ops.Identity(size), prior, weight=10 ** rng.uniform(-4, 0))
    return _with_terms(replace(case, fit_is=case.fit_is and "definite"), size=term)


def offset(rng, case):
    fit = case.problem.terms["fit"]
    level = fit.A.apply(np.full(case.problem.size, 10 ** rng.uniform(1, 5)))
    return _with_terms(case, fit=replace(fit, b=fit.b + level))


def pins(rng, case):
    """A few unknowns are given."""
    size = case.problem.size
    places = rng.choice(size, int(rng.integers(1, 30)), replace=False)
    return _with_rows(rng, case, sp.eye_array(size, format="csr")[places])


def means(rng, case):
    """The means of a few long runs of x are given."""
    size, count = case.problem.size, int(rng.integers(1, 5))
    runs = np.arange(size) * count // size == np.arange(count)[:, None]
    return _with_rows(rng, case, sp.csr_array(runs / runs.sum(axis=1, keepdims=True)))


def _with_terms(case, **terms):
    old = case.problem
    return replace(
        case, problem=lf.Problem({**old.terms, **terms}, old.constraints, blocks=old.blocks)
    )


def _with_rows(rng, case, C):
    """These may conflict with a limit's rows, which the reference cannot take."""
    rows = lf.Equality(C, rng.standard_normal(C.shape[0]))
    problem = case.problem.extended(constraints={"rows": rows})
    fit_is = case.fit_is if case.fit_is == "definite" else None
    return replace(case, problem=problem, fit_is=fit_is, unpenalised=None, iterate=False)
