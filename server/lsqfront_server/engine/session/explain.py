"""Says which methods a request would try, without preparing any."""

from __future__ import annotations

from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.requests import ExplainRequest, Options
from lsqfront.solution import Explanation, MethodReason
from lsqfront_server.engine.planning import planner
from lsqfront_server.engine.session.job import Session


def explain(session: Session, request: ExplainRequest) -> Explanation:
    if session.linear is None:
        assert isinstance(session.problem, NonlinearProblem)
        return Explanation([_nonlinear(session.problem, request.options)])
    with session.lock:
        planned = planner.explain(session.linear.model, request.sweep, request.options.method)
    return Explanation(map(MethodReason._make, planned))


def _nonlinear(problem: NonlinearProblem, options: Options) -> MethodReason:
    """How each step is solved depends on the Jacobian, which only a solve evaluates."""
    from lsqfront_server.engine.nonlinear.session import METHODS

    if options.method not in (None, *METHODS):
        raise ProblemError(
            f"Unknown method {options.method!r}; a nonlinear problem takes {' or '.join(METHODS)}."
        )
    if options.linearisation == "sampled":
        jacobian = "is fitted to samples"
    elif problem.callback is None:
        jacobian = "comes from the formula"
    elif problem.callback.has_jacobian:
        jacobian = "comes from its own function"
    else:
        jacobian = "comes from finite differences"
        jacobian += "" if problem.sparsity is None else " on the given sparsity"
    why = "it was asked for" if options.method else "the residuals are nonlinear"
    return MethodReason(options.method or METHODS[0], f"{why}; the Jacobian {jacobian}")
