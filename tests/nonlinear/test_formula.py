"""The grammar: values against NumPy, derivatives against differences, and what is refused."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy import special

import lsqfront as lf
from lsqfront_server.engine.nonlinear.formula.compiled import Formula
from lsqfront_server.engine.nonlinear.formula.functions import ALIASES, FUNCTIONS

rng = np.random.default_rng(0)
START = {"a": 0.4, "v": rng.uniform(0.1, 0.9, 4), "M": rng.uniform(0.1, 0.9, (4, 3))}
DATA = {
    "t": rng.uniform(0.1, 0.9, 4),
    "i": np.array([3, 0, 0, 2, -1]),
    "j": np.array([1, 0, 2, 2, 0]),
    "keep": np.array([True, False, True, True]),
    "B": rng.standard_normal((5, 4)),
    "S": sp.random_array((6, 4), density=0.5, rng=rng, format="csr"),
    "z": rng.standard_normal(8).view(complex),
    "Z": sp.csr_array(rng.standard_normal((3, 8)).view(complex)),
}
NUMPY = vars(np) | {"norm": np.linalg.norm, "erf": special.erf, "erfc": special.erfc}


def call(name):
    count = len(FUNCTIONS[ALIASES.get(name, name)].partials)
    arguments = ["1 + v" if "cosh" in name else "v", "a * t + 0.2", "a"][:count]
    return f"{name}({', '.join(arguments)}) * a"


EXPRESSIONS = [
    "a",
    "-v + +a - 2**a / v**3 + v**2 + v % a + v // a + pi * e",
    "v[i] * v[j] - v[i]",
    "M[i, j] * M[i, 0] + M[-1, 2]",
    "exp(M)[1:, ::-1] * a",
    "M[..., None] * v[None, None, :2]",
    "sin(v)[keep] + v[t > 0][1:]",
    "B @ exp(v)",
    "tanh(S @ v) * a",
    "S @ M",
    "v @ M",
    "v @ v",
    "M.T @ M",
    "M @ B[:3]",
    "reshape(M, (2, 2, 3)) @ M.T",
    "sum(M * M, axis=1) * v + sum(v) + mean(M)",
    "M / norm(M, axis=1, keepdims=True)",
    "mean(M, 0) + sum(M, (0, 1))",
    "diff(M**2, axis=0)",
    "cross(M, M[::-1] ** 2)",
    "concatenate([v * a, t, M[0]]) ** 2",
    "stack([v, t * a], axis=1) * [a, 2]",
    "where((v > 0.3) & (t <= 0.8) | (t == 0), v * a, sqrt(v))",
    "where(t < 0, log(v - 5), v)",
    "clip(v, 0.3, a + 0.3)",
    "floor(a) + v[0] * (v > a)",
    *map(call, [*FUNCTIONS, *ALIASES]),
    "a + v / (1 + 1j * t * v * a) - z",
    "(1j * t) ** a + (v * z) ** 1.5 + (a - 2) ** z",
    "real(z * v) * imag(exp(z * a)) + imag(v) + real(v)",
    "conj(z * v) * z * a + conj(v)",
    "abs(z - v) + 1j * angle(z * a - v) + norm(z * v)",
    "sum(exp(1j * M) * v[:, None], axis=1)[i] + B @ (z * v)",
    "Z @ v + Z @ exp(1j * v)",
    "where(t > 0.5, z * a, v) + sqrt(v - 1 + 0j)",
    *(
        f"{name}(z * v - a)"
        for name, function in FUNCTIONS.items()
        if len(function.partials) == 1 and not function.is_real
    ),
]


@pytest.mark.parametrize("text", EXPRESSIONS)
@np.errstate(all="ignore")
def test_values_match_numpy_and_derivatives_match_differences(text):
    def expected(x):
        parameters = {"a": x[0], "v": x[1:5], "M": x[5:].reshape(4, 3)}
        return np.ravel(eval(text, NUMPY | DATA | parameters))

    problem = lf.NonlinearProblem(text, START, data=DATA)
    formula, x = Formula(problem, 1 << 30), problem.flat_start
    np.testing.assert_allclose(formula.residuals(x[None])[0], expected(x), rtol=1e-12, atol=1e-15)
    slopes = [(expected(x + h) - expected(x - h)) / 2e-6 for h in 1e-6 * np.eye(x.size)]
    jacobian = sp.csr_array(formula.jacobian(x))
    assert jacobian.has_canonical_format
    np.testing.assert_allclose(jacobian.toarray(), np.transpose(slopes), rtol=1e-6, atol=1e-7)


def test_lines_name_intermediates_and_add_blocks(solver):
    text = """
        east, north = p      # a comment
        product = east * north
        product - 6, east - 2
        z[keep] - north; z[1]
    """
    start = {"p": [1, 1], "z": np.zeros(3)}
    solution = solver.solve(lf.NonlinearProblem(text, start, data={"keep": [True, False, True]}))
    np.testing.assert_allclose(solution.x, [2, 3, 3, 0, 3], atol=1e-10)


def test_a_long_sum_is_not_deep(local):
    problem = lf.NonlinearProblem(" + ".join(["a"] * 500) + " - 1000", {"a": 0})
    assert local.solve(problem)["a"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a * (t", "malformed at line 1"),
        ("a\0", "malformed"),
        ("", "no residual"),
        ("t + 1", "none of the parameters"),
        ("a * tt", "Unknown name 'tt'. Did you mean 't'"),
        ("epx(a)", "Unknown function 'epx'"),
        ("exp(a, a)", "exp takes 1 argument"),
        ("sum(v, out=1)", "unexpected keyword"),
        ("clip(v, lower=0, upper=1)", "by position"),
        ("a ^ 2", r"write \*\*"),
        ("np.exp(a)", "Attributes are not allowed"),
        ("a.real", "not allowed"),
        ("import os", "not allowed"),
        ("[a for a in t]", "not allowed"),
        ("a + 'text'", "str is not allowed"),
        ("a + 2j > 0", "need real numbers"),
        ("v[1j]", "whole numbers"),
        ("a * 1" + "0" * 400, "too large"),
        ("t = a\nt", "already has a value"),
        ("v + i", r"Shapes \(4,\) and \(5,\) do not match"),
        ("v - column", "pair every entry"),
        ("v[7]", "out of bounds"),
        ("v[t]", "whole numbers"),
        ("v[a]", "cannot depend on the parameters"),
        ("v[2:2]", "selects nothing"),
        ("S * v", "left of @"),
        ("M @ v", "Cannot multiply"),
        pytest.param("a+" * 20_000 + "a", "too long", id="long"),
        pytest.param("(" * 5000 + "a" + ")" * 5000, "too deeply", id="brackets"),
        pytest.param("-" * 9000 + "a", "too deeply", id="signs"),
        pytest.param("sin(" * 150 + "a" + ")" * 150, "too deeply", id="calls"),
    ],
)
def test_bad_formulas_are_refused_with_the_cause(solver, text, cause):
    data = DATA | {"column": np.ones((4, 1))}
    with pytest.raises(lf.ProblemError, match=cause):
        solver.solve(lf.NonlinearProblem(text, START, data=data))


@pytest.mark.parametrize("text", ["a * many[:, None] * many", "M[many[:, None], many]"])
def test_a_broadcast_beyond_the_memory_is_named_before_it_is_made(local, remote, text):
    problem = lf.NonlinearProblem(text, START, data=DATA | {"many": np.zeros(2_000_000)})
    with pytest.raises(lf.ProblemError, match=r"shapes broadcast.*machine's memory"):
        local.solve(problem)
    with pytest.raises(lf.SolveError, match=r"LIMIT.*--memory-mb.*shapes broadcast"):
        remote.solve(problem)
