"""Sparse least squares, and the whole trade-off between its objectives."""

from lsqfront import models, ops
from lsqfront.errors import ProblemError, SolveError, SweepWarning
from lsqfront.in_process import local
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.problem import Block, Equality, Problem, Term
from lsqfront.requests import Options
from lsqfront.rules import GCV, Budget, Discrepancy, Knee
from lsqfront.solution import Minimum, Progress, Solution, Status
from lsqfront.solver import Solver
from lsqfront.sweep import Sweep
from lsqfront.tradeoff.front import Front, Trade, load

__version__ = "0.1.0"


def connect(*a, **k):  # SCAFFOLD
    from lsqfront.remote import connect
    return connect(*a, **k)
