"""Inpainting and denoising of images and volumes, against pyamg."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pyamg
import scipy.fft
import scipy.sparse as sp
import skimage.data
import skimage.transform

import lsqfront as lf
from benchmarks.grids import FEW, described
from benchmarks.harness import Row, relative_error, timed, timed_sweep, unseen
from lsqfront.launch import running_server
from lsqfront.models import restore_image

TOL = 1e-6
WEIGHTS = np.logspace(-3, 3, 50)


def scene(shape, seed):
    """A photograph with fresh noise, so that no cache knows it. A volume drifts through it."""
    image = skimage.transform.resize(skimage.data.camera(), shape[-2:], anti_aliasing=False)
    if len(shape) == 3:
        image = np.array([np.roll(image, depth // 2, axis=0) for depth in range(shape[0])])
    return image + np.random.default_rng(seed).normal(0, 0.05, shape)


def known_pixels(kind, shape):
    chance = np.random.default_rng(1).random(shape)
    hole = np.zeros(shape, bool)
    hole[tuple(slice(int(0.4 * side), int(0.6 * side)) for side in shape)] = True
    if kind == "scratches":
        rows, columns = np.indices(shape)
        return ((rows + 3 * columns) % 157 > 15) & ((5 * rows - columns) % 401 > 30)
    return {"30% known and a hole": (chance < 0.3) & ~hole, "a big hole": ~hole}.get(
        kind, chance < 0.05
    )


class Peer:
    """pyamg inside CG, stopped as soon as x is within TOL.

    It takes the quicker hierarchy: Ruge-Stüben for images, smoothed aggregation for volumes.
    """

    def __init__(self, image, known):
        is_flat = image.ndim == 2
        self.coarsen = pyamg.ruge_stuben_solver if is_flat else pyamg.smoothed_aggregation_solver
        differences = lf.ops.GridDifferences(image.shape).to_sparse()
        self.laplacian = (differences.T @ differences).tocsr()
        self.mask, self.pull = sp.diags_array(known.ravel() * 1.0), (known * image).ravel()

    def run(self, weight, previous=None):
        """Seconds until TOL, the error there, and x solved on to 1e-12 as a reference.

        With `previous` it starts from the answer at that weight, which is found untimed.
        """
        begun = time.perf_counter()
        matrix = (self.mask + weight * self.laplacian).tocsr()
        hierarchy = self.coarsen(matrix)
        setup = time.perf_counter() - begun
        steps = []

        def record(x):
            paused = time.perf_counter()
            steps.append([paused - clock[0], x.copy()])
            clock[0] += time.perf_counter() - paused

        clock = [time.perf_counter() - setup]
        reference = hierarchy.solve(self.pull, previous, tol=1e-12, accel="cg", callback=record)
        errors = ((seconds, relative_error(x, reference)) for seconds, x in steps)
        return *next(step for step in errors if step[1] <= TOL), reference


def warmed(solver):
    small = scene((40, 40), 0)
    timed_sweep(solver, restore_image(small, small > 0.4), "smooth", [1, 2, 3])


def sweep_row(solver, shape, kind, weights, samples, must):
    """The peer is timed at `samples` evenly spread weights, each started from the one before."""
    image, known = scene(shape, None), known_pixels(kind, shape)
    picked = ((np.arange(samples) + 0.5) * len(weights) / samples).astype(int)
    keep = {*weights[picked], *weights[picked - 1]}
    warmed(solver)
    problem = restore_image(image, known, colour=False)
    seconds, first, kept = timed_sweep(solver, problem, "smooth", weights, keep, tol=TOL)
    peer = Peer(image, known)
    runs = [peer.run(weights[k], kept[weights[k - 1]].ravel().copy()) for k in picked]
    pairs = zip(weights[picked], runs, strict=True)
    return Row(
        f"Inpainting {' × '.join(map(str, shape))}, {kind}, {len(weights)} weights",
        f"pyamg, warm-started; timed at {samples} of the weights and scaled up",
        seconds,
        len(weights) * float(np.mean([run[0] for run in runs])),
        max(relative_error(kept[weight], run[2]) for weight, run in pairs),
        max(run[1] for run in runs),
        must,
        f"first point after {first:.2f} s",
    )


def inpainting(solver, size=1024):
    yield sweep_row(solver, (size, size), "30% known and a hole", WEIGHTS, 5, must=15)


def one_weight(solver, size=1024):
    known = known_pixels("30% known and a hole", (size, size))
    warmed(solver)
    runs = []
    for weight in (0.01, 1.0, 100.0):
        image = scene(known.shape, None)
        problem = unseen(restore_image(image, known))
        seconds, ours = timed(lambda p=problem, w=weight: solver.solve(p, {"smooth": w}, tol=TOL))
        peer_seconds, peer_error, reference = Peer(image, known).run(weight)
        runs.append((seconds, peer_seconds, relative_error(ours.x, reference), peer_error))
    times, errors = np.mean(runs, axis=0)[:2], np.max(runs, axis=0)[2:]
    work = f"Inpainting {size} × {size}, one weight"
    yield Row(work, "pyamg, cold", *times, *errors, 8, "mean of weights 0.01, 1 and 100")


def other_masks(solver, size=1024):
    for kind in ("scratches", "a big hole", "5% known"):
        yield sweep_row(solver, (size, size), kind, WEIGHTS, 2, must=15)


def volume(solver, size=128):
    yield sweep_row(solver, (size,) * 3, "30% known and a hole", FEW, 2, must=10)


def denoising(remote):
    square, prime = (1024, 1024), (1021, 1031)
    cases = (square, WEIGHTS), (prime, FEW), (square, FEW[10:11])
    for (shape, weights), solver in itertools.product(cases, (remote, lf.local())):
        timed_sweep(solver, restore_image(scene((260, 260), 0)), "smooth", [1, 2])
        image, middle = scene(shape, None), weights[len(weights) // 2]
        problem = unseen(restore_image(image))
        seconds, _, kept = timed_sweep(solver, problem, "smooth", weights, {middle})
        peer_seconds, peer = timed(partial(cosine_filter, image, weights, middle))
        # No eigenvalue of the normal equations is below 1, so the residual bounds the error.
        differences = lf.ops.GridDifferences(shape).to_sparse()
        errors = [
            np.linalg.norm(x + middle * (differences.T @ (differences @ x)) - image.ravel())
            / np.linalg.norm(x)
            for x in (kept[middle].ravel(), peer.ravel())
        ]
        work = described("Denoising", shape, weights) + ("" if solver is remote else ", in process")
        yield Row(
            work, "a SciPy DCT filter, with no costs or checks", seconds, peer_seconds, *errors
        )


def cosine_filter(image, weights, kept):
    waves = scipy.fft.dctn(image, workers=-1)
    bends = np.add.outer(*(2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in image.shape))
    for weight in weights:
        x = scipy.fft.idctn(waves / (1 + weight * bends), workers=-1, overwrite_x=True)
        if weight == kept:
            result = x
    return result


def scaling(_solver, size=2048):
    """Each size gets a server of its own, so that its worker's peak memory is its own."""
    results = {}
    for side in (size // 4, size // 2, size):
        known = known_pixels("30% known and a hole", (side, side))
        problem = restore_image(scene(known.shape, None), known)
        others = set(psutil.Process().children(recursive=True))
        with running_server("--workers", "1") as address, lf.connect(address) as solver:
            warmed(solver)
            seconds = timed_sweep(solver, problem, "smooth", WEIGHTS, tol=TOL)[0]
            started = set(psutil.Process().children(recursive=True)) - others
            results[side] = seconds, max(map(peak_megabytes, started))
    peaks = ", ".join(f"{peak:.0f} MB at {side}²" for side, (_, peak) in results.items())
    yield Row(
        f"Inpainting {size} × {size}, 50 weights",
        "16 times our own sweep of a sixteenth of the pixels",
        results[size][0],
        16 * results[size // 4][0],
        must=16 / 20,
        note=f"the worker peaks at {peaks}",
    )


def bandwidth(solver, size=1024):
    """The ratio in this row is the share of the machine's memory bandwidth that a sweep reaches."""
    known = known_pixels("30% known and a hole", (size, size))
    problem = restore_image(scene(known.shape, None), known)
    warmed(solver)
    request = {"term": "smooth", "weights": WEIGHTS, "tol": TOL, "solutions": False}
    seconds, iterations = timed(lambda: [p.iterations for p in solver.sweep(problem, **request)])
    traffic, rate = size**2 * bytes_per_pixel(iterations), copying_rate()
    yield Row(
        f"Memory traffic of inpainting {size} × {size}, 50 weights, costs only",
        "copying as many bytes through main memory on all cores",
        seconds,
        traffic / rate,
        note=f"{traffic / seconds / 1e9:.0f} of {rate / 1e9:.0f} GB/s, counted from the arrays "
        "that each pass reads and writes; the cache serves some of it",
    )


def bytes_per_pixel(iterations):
    residual, coarsening, cycle, cg_updates, new_x, gram_products = 25, 12, 29, 48, 20, 33
    stored = 4  # At TOL, the basis keeps all but its first vector in single precision.
    total = vectors = 0
    for count in iterations:
        total += stored * (vectors + 1) + 8 + residual + coarsening + cycle
        if count:
            vectors += 1
            total += count * (cycle + cg_updates) + new_x + residual + cycle
            total += 24 + gram_products + stored * (vectors + 1)
    return total


def copying_rate():
    """Bytes read and written a second, on arrays far larger than the cache."""
    pairs = np.ones((os.cpu_count(), 2, 40_000_000 // os.cpu_count()))
    with ThreadPoolExecutor(len(pairs)) as pool:
        copies = (timed(lambda: list(pool.map(np.copyto, *pairs.swapaxes(0, 1)))) for _ in range(5))
        return pairs.nbytes / min(seconds for seconds, _ in copies)


def peak_megabytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


CASES = {
    "inpainting": inpainting,
    "inpainting-one-weight": one_weight,
    "inpainting-masks": other_masks,
    "inpainting-volume": volume,
    "inpainting-scaling": scaling,
    "inpainting-bandwidth": bandwidth,
    "denoising": denoising,
}
