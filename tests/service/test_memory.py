"""A worker stays within --memory-mb, and a job that cannot fit says what it needs."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront.launch import running_server
from lsqfront.requests import Axis, Options, SolveRequest, SweepRequest
from lsqfront_server.engine import Engine
from stress.memory import LATER_LIBRARIES_MB, Workers, limited_server, needed_mb, outcome
from stress.memory_cases import CASES
from tests.dask_cluster import DaskCluster

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")

MEMORY_MB = 60


@pytest.fixture(scope="module")
def server():
    with limited_server(MEMORY_MB) as running:
        yield running


@pytest.fixture
def limited(server):
    """The solver. Afterwards its workers must be alive, and must have kept to the limit."""
    solver, workers = server
    yield solver
    assert workers.take_peak_mb() <= MEMORY_MB + LATER_LIBRARIES_MB


@pytest.mark.parametrize(
    ("name", "fitting", "too_large"),
    [
        ("denoise, bounded", 150, 700),
        ("smooth", 100_000, 10_000_000),  # Its upload alone is too large.
        ("colour", 200, 1000),
        ("hovercraft", 10_000, 10_000_000),
        ("channels", 20_000, 700_000),
        ("formula", 20_000, 600_000),
        ("callable, bounded", 20_000, 600_000),
    ],
)
def test_a_job_that_cannot_fit_ends_as_limit_and_the_next_is_served(
    limited, name, fitting, too_large
):
    refused = outcome(limited, CASES[name].build(too_large))
    assert needed_mb(refused) > MEMORY_MB
    assert re.search(rf"{MEMORY_MB} MiB \(--memory-mb\).*\(job \w+\)$", refused.message)
    assert outcome(limited, CASES[name].build(fitting)).status.ok


def test_a_small_request_cannot_fill_the_small_jobs_worker(limited):
    data = {"t": np.zeros(900)}
    cube = lf.NonlinearProblem("a * t[:, None, None] * t[:, None] * t", {"a": 1.0}, data=data)
    assert needed_mb(outcome(limited, cube)) > MEMORY_MB


def test_caches_give_way_and_a_cautious_plan_refuses_nothing_that_fits(limited, local):
    for side in (500, 510, 520, 750):
        problem = CASES["inpaint"].build(side)
        found = limited.solve(problem, tol=1e-6)
    assert found.costs == pytest.approx(local.solve(problem).costs, rel=1e-5)


def test_a_sweep_near_the_limit_gives_each_point_once(limited, local):
    problem, weights = CASES["inpaint"].build(600), np.logspace(-2, 3, 12)
    found, right = (
        sorted((p.exchange_rate, p.costs["fit"]) for p in s.sweep(problem, "smooth", weights))
        for s in (limited, local)
    )
    np.testing.assert_allclose(found, right, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")
@pytest.mark.parametrize("setting", ["--memory-mb", "memory_bytes"])
def test_sweeps_and_choices_name_the_setting_too(limited, setting):
    solver = limited if setting == "--memory-mb" else lf.local(memory_bytes=1 << 20)
    problem = CASES["denoise, bounded"].build(1100)
    given = list(solver.sweep(problem, "smooth", [1, 2, 3]))
    assert sorted(point.exchange_rate for point in given) == [1, 2, 3]
    with pytest.raises(lf.SolveError) as failure:
        solver.choose(problem, "smooth", lf.GCV())
    automatic = list(solver.sweep(problem, "smooth"))
    assert automatic
    for point in [*given, *automatic, failure.value.solution]:
        assert point.status is lf.Status.LIMIT
        assert setting in point.message


@pytest.mark.parametrize("method", [None, "cholesky"])
def test_a_local_refusal_is_repeated_and_its_estimate_suffices(method):
    problem = CASES["sparse"].build(150)
    request, engine = SolveRequest(problem, options=Options(method=method)), Engine(2 << 20)
    (first,), (second,) = engine.run(request), engine.run(request)
    assert first.status is second.status is lf.Status.LIMIT
    needed = int(re.search(r"(\d+) MiB.*2 MiB \(memory_bytes\)", second.message)[1])
    assert lf.local(memory_bytes=needed << 20).solve(problem).status.ok


def test_the_limit_holds_on_a_dask_worker(tmp_path):
    pytest.importorskip("distributed")
    with DaskCluster(tmp_path) as cluster:
        cluster.start_scheduler()
        cluster.add_worker()
        flags = "--scheduler", cluster.address, "--memory-mb", str(MEMORY_MB), "--warm-up", "600"
        with running_server(*flags) as address, lf.connect(address) as solver:
            hosted = Workers(cluster.workers[0].pid)
            assert needed_mb(outcome(solver, CASES["denoise, bounded"].build(700))) > MEMORY_MB
            assert hosted.take_peak_mb() <= MEMORY_MB + LATER_LIBRARIES_MB


def test_a_worker_keeps_its_room_after_allocations_fail_inside_kernels():
    image = lf.models.restore_image(np.random.default_rng(0).random((1200, 1200)))
    with limited_server(100, warm_up=0) as (solver, _):
        assert outcome(solver, image).status.ok
        for side in range(366, 384):
            edges = lf.ops.GridDifferences((side, side)).to_sparse()
            data = lf.Term(sp.eye_array(side**2), np.arange(side**2) % 7)
            grid = lf.Problem({"fit": data, "smooth": lf.Term(edges)})
            if not outcome(solver, grid, method="cholesky").status.ok:
                assert outcome(solver, image).status.ok


@pytest.mark.filterwarnings("ignore::lsqfront.errors.SweepWarning")
def test_a_resumed_automatic_sweep_with_no_time_left_says_so(local):
    problem = lf.models.smooth(np.sin(np.arange(50.0)))
    first = SweepRequest(problem, (Axis("smooth"),), options=lf.Options(time_limit=1e-9))
    sent = [[point.exchange_rate] for point in local.run(first)]
    *_, last = local.run(replace(first, delivered=sent))
    assert last.status is lf.Status.LIMIT
    assert [last.exchange_rate] not in sent
