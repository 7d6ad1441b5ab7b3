"""Mutated formulas: parsed, differentiated, and evaluated once."""

from __future__ import annotations

import re
from dataclasses import replace
from random import Random

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from lsqfront_server.engine.nonlinear.formula.compiled import Formula
from lsqfront_server.engine.nonlinear.formula.functions import FUNCTIONS
from stress.fuzz import JOB_BYTES

_VALID = [
    "a * (1 - exp(-a * t)) - t",
    "-v + 2**a / v**2 % a // pi",
    "v[i] * M[i, 0] + M[-1, 1]",
    "M[..., None][1:, ::-1] * v[None, :1]",
    "sin(v)[keep] + v[t > 1]",
    "tanh(S @ v) + M.T @ v @ M.T",
    "reshape(M, (2, 1, 3)) @ M",
    "sum(M, axis=1) + mean(M, (0, 1))",
    "M / norm(M, axis=1, keepdims=True)",
    "diff(v, axis=0), cross(v, t)",
    "concatenate([v, t]), stack([v, t], axis=1) * [a, 2]",
    "where((v > 0.3) & (t <= 2), clip(v, 0, a), hypot(v, t))",
    "u = v * a\np, q = M.T\nu - p, q",
]
_NAMES = ["a", "v", "M", "t", "i", "keep", "S", "wide", "e", "u", "None", "True", "...", "()", "[]"]
_NUMBERS = ["0", "1", "2", "3", "-1", "0.5", "64", "1e9", "1e18", "1e308", "1e999", "2j", "9" * 30]
_SHAPING = ["sum", "mean", "norm", "diff", "reshape", "cross", "clip", "concatenate", "stack"]
_SIGNS = ["+", "-", "*", "/", "**", "@", "%", "//", "<", "==", "&", "|", ",", "\n", ":", "="]
_NOISE = [*"()[]{}.'\"#\\;~\0\t\r\fé\ud800𝐚", "lambda", " if ", " for ", "f'{", "not ", "*", ":="]
_WRAPPERS = ["({})", "[{}]", "({}).T", "({})[None]", "({})[:, None]", "({})[i]", "({} > 0)", "-{}"]


def _tokens(text: str) -> list[str]:
    return re.findall(r"\.\.\.|[\w.]+|\*\*|//|[<=]=|\n|\S", text)


class Formulas:
    """Mostly swaps a token for another of its kind, so that most inputs get past the syntax."""

    def __init__(self) -> None:
        line = np.arange(1.0, 4.0)
        start = {"a": 0.4, "v": line / 4, "M": np.outer(line, [0.1, 0.2])}
        data = {"t": line, "i": [2, 0, -1], "keep": line > 1, "S": sp.eye_array(3)}
        self._problem = lf.NonlinearProblem("a", start, data=data | {"wide": np.zeros((2000, 1))})
        self._valid = [_tokens(text) for text in _VALID]

    def mutated(self, random: Random) -> str:
        tokens = random.choice(self._valid).copy()
        for place in random.choices(range(len(tokens)), k=random.randint(1, 4)):
            token = tokens[place]
            if random.random() < 0.08:
                noise = random.choice(_NOISE)
                tokens[place] = random.choice(["", token + noise, noise, token * 300])
            elif token in FUNCTIONS or token in _SHAPING:
                tokens[place] = random.choice(random.choice([_SHAPING, list(FUNCTIONS)]))
            elif token in _SIGNS:
                tokens[place] = random.choice(_SIGNS)
            elif token[:1].isalnum() and token not in ("axis", "keepdims"):
                tokens[place] = _expression(random, depth=2)
        return "".join(tokens)

    def feed(self, given: str) -> bool:
        problem = replace(self._problem, residual=given)
        with np.errstate(all="ignore"):
            formula = Formula(problem, JOB_BYTES)
            (residuals,) = formula.residuals(problem.flat_start[None])
            jacobian = formula.jacobian(problem.flat_start)
        assert {residuals.dtype.char, jacobian.dtype.char} <= set("dD"), "They are not doubles."
        assert jacobian.shape == (*residuals.shape, problem.size), "The shapes disagree."
        if isinstance(jacobian, sp.csr_array):
            jacobian.check_format()
        return True


def _expression(random: Random, depth: int) -> str:
    kind = random.randrange(8 if depth else 4)
    if kind < 4:
        return random.choice(_NAMES if kind < 3 else _NUMBERS)
    first, second = _expression(random, depth - 1), _expression(random, 0)
    if kind == 4:
        return f"({first}{random.choice(_SIGNS[:-3])}{second})"
    if kind == 5:
        return random.choice([f"{first}[{second}]", f"{random.choice(_SHAPING)}({first},{second})"])
    return random.choice(_WRAPPERS).format(first)
