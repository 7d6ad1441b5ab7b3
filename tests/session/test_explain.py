"""What a solver says that it would try, and what it says that it tried."""

import asyncio
import json

import numpy as np
import pytest
from click.testing import CliRunner

import lsqfront as lf
from lsqfront import aio
from lsqfront.cli.app import app
from lsqfront_server.engine.solvers import catalogue

LINE = lf.Problem({"fit": lf.Term([[1, 0], [1, 1], [1, 2]], [1, 3, 2]), "size": lf.Term(np.eye(2))})


def names(methods):
    return [method for method, _ in methods]


def inpainting():
    random = np.random.default_rng(0)
    return lf.models.restore_image(random.normal(size=(48, 48)), random.random((48, 48)) < 0.5)


def test_a_solve_goes_through_the_explanation_in_order(solver, tmp_path):
    problem = inpainting()
    explanation, solution = solver.explain(problem, {"smooth": 2}), solver.solve(problem)
    assert names(explanation)[:2] == ["dct", "multigrid"]
    assert (names(solution.attempts), solution.method) == (["dct"], "multigrid")
    assert solution.attempts[0].reason.startswith("declined")
    lines = str(explanation).splitlines()
    assert [line.split(None, 2) for line in lines] == [
        [f"{number}.", *entry] for number, entry in enumerate(explanation, 1)
    ]
    solver.sweep(problem, "smooth", [1]).front().save(tmp_path / "front.npz")
    assert lf.load(tmp_path / "front.npz").points[0].attempts == solution.attempts
    assert np.load(tmp_path / "front.npz")["version"] == 1


def test_the_plan_follows_the_request(solver):
    assert solver.explain(LINE)[0].method == "dense"
    assert solver.explain(LINE, sweep=True)[0].method == "spectral"
    assert names(solver.explain(LINE, method="lsqr")) == ["lsqr"]
    assert names(solver.explain(LINE.extended(bounds=(0, None))))[0] == "active-set"
    shuffled = lf.models.smooth(np.ones(3000), positions=np.arange(3000) * 7 % 2000)
    assert solver.explain(shuffled)[0].method == "banded"
    with pytest.raises(lf.ProblemError, match="Unknown term 'rough'"):
        solver.explain(LINE, {"rough": 1})
    for problem in (LINE, lf.NonlinearProblem("a - 1", {"a": 0})):
        with pytest.raises(lf.ProblemError, match="Unknown method 'guess'"):
            solver.explain(problem, method="guess")


def test_nothing_is_prepared_or_evaluated(solver, monkeypatch):
    monkeypatch.delattr(catalogue, "build")
    assert solver.explain(inpainting())
    ((method, reason),) = solver.explain(lf.NonlinearProblem(lambda x: 1 / 0, [1.0]))
    assert method == "levenberg-marquardt" and "finite differences" in reason


def test_asyncio_explains_too(server_address, local):
    async def ask():
        async with aio.connect(server_address) as solver:
            return await solver.explain(inpainting())

    explanation = asyncio.run(ask())
    assert isinstance(explanation, lf.Explanation) and explanation == local.explain(inpainting())


def test_a_command_explains_and_writes_nothing(tmp_path):
    table, output = tmp_path / "series.csv", tmp_path / "out.csv"
    np.savetxt(table, np.sin(np.arange(3000) / 100))
    arguments = ["smooth", str(table), "--weight", "5", "-o", str(output)]
    text = CliRunner().invoke(app, [*arguments, "--explain"])
    record = json.loads(CliRunner().invoke(app, [*arguments, "--explain", "--json"]).stdout)
    assert text.exit_code == 0 and text.stdout.split()[:2] == ["1.", "banded"]
    assert record["methods"][0]["method"] == "banded" and not output.exists()
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["attempts"] == []
