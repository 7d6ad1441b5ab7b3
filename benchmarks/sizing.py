"""The measurements behind the sizing model in docs/cluster.md: `python -m benchmarks.sizing`."""

import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import scipy.sparse as sp

import lsqfront as lf
from benchmarks.harness import timed, timed_sweep
from lsqfront.launch import server_process
from tests.dask_cluster import DaskCluster, until


def shrinkage(size):
    """A problem that costs little more to solve than to send."""
    identity = sp.eye_array(size)
    return lf.Problem({"fit": lf.Term(identity, np.ones(size)), "size": lf.Term(identity)})


def inpainting(side, seed):
    random = np.random.default_rng(seed)
    return lf.models.restore_image(random.random((side, side)), random.random((side, side)) < 0.5)


def report(label, front, count, work):
    """Prints the elapsed time, and the front end's processor time, for each of `count` units."""
    before = sum(front.cpu_times()[:2])
    seconds, _ = timed(work)
    busy = sum(front.cpu_times()[:2]) - before
    print(f"{label}: {1e3 * seconds / count:.2f} ms, front end {1e3 * busy / count:.2f} ms")


def front_end_costs(solver, front):
    medium, large = shrinkage(1001), shrinkage(250_000)
    for problem in (medium, large):
        solver.solve(problem)
    report("a job", front, 300, lambda: [solver.solve(medium) for _ in range(300)])
    weights = np.linspace(1, 2, 1000)
    report("an 8 kB point", front, 1000, lambda: timed_sweep(solver, medium, "size", weights))
    report("a 2 MB point", front, 100, lambda: timed_sweep(solver, large, "size", weights[:100]))


def image_sweep(solver, workers):
    weights = np.geomspace(1e-3, 1e3, 100)
    timed_sweep(solver, inpainting(256, 0), "smooth", weights[::3])  # Loads the kernels.
    total, first, _ = timed_sweep(solver, inpainting(512, workers), "smooth", weights)
    print(f"512² inpainting, 100 weights, {workers} worker(s): {total:.2f} s, first {first:.2f} s")
    if workers == 1:
        part, _, _ = timed_sweep(solver, inpainting(512, 3), "smooth", weights[40:56])
        print(f"a range of 16 of those weights: {part:.2f} s")


def main():
    with tempfile.TemporaryDirectory() as folder, DaskCluster(Path(folder)) as cluster:
        cluster.start_scheduler()
        cluster.add_worker()
        flags = "--scheduler", cluster.address, "--warm-up", "0"
        with server_process(*flags) as (address, process), lf.connect(address) as solver:
            front_end_costs(solver, psutil.Process(process.pid))
            image_sweep(solver, 1)
            cluster.add_worker()
            until(lambda: len(cluster.solvers()) == 2)
            time.sleep(2)  # Lets the new worker finish its imports.
            image_sweep(solver, 2)
            for name, member in ("Dask worker", cluster.workers), ("solver", cluster.solvers()):
                print(f"{name}: {member[-1].memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
