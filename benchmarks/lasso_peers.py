"""The peers of `lasso.py`, as a script that needs no lsqfront. It prints name;seconds;gap.

Each has its matrix in the layout it likes, untimed, and a tolerance tuned to just reach the gap.
"""

import importlib.util
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse as sp


def save(folder, A, b, weights):
    np.savez(folder / "data.npz", b=b, weights=weights, **({} if sp.issparse(A) else {"A": A}))
    if sp.issparse(A):
        sp.save_npz(folder / "A.npz", sp.csc_matrix(A))


def worst_gap(A, b, weights, path):
    """For ‖Ax − b‖² + λ‖x‖₁, relative to the cost, with an x in each row of `path`."""
    residuals = b - (A @ path.T).T
    squares = np.sum(residuals**2, axis=1)
    scales = np.minimum(1, weights / 2 / np.abs(A.T @ residuals.T).max(axis=0))
    costs = squares + weights * np.abs(path).sum(axis=1)
    return float(np.max(1 - (2 * scales * (residuals @ b) - scales**2 * squares) / costs))


def by_scikit_learn(A, b, alphas, tol):
    from sklearn.linear_model import lasso_path

    is_tall = A.shape[0] > A.shape[1] and not sp.issparse(A)
    options = {"precompute": is_tall, "copy_X": False, "max_iter": 100_000}
    return lasso_path(A, b, alphas=alphas, tol=tol, **options)[1].T


def by_celer(A, b, alphas, tol):
    from celer import celer_path

    return celer_path(A, b, "lasso", alphas=alphas, tol=tol, max_iter=100, prune=True)[1].T


def by_adelie(A, b, alphas, tol):
    import adelie

    options = {"intercept": False, "early_exit": False, "progress_bar": False}
    A = adelie.matrix.sparse(A) if sp.issparse(A) else A
    glm = adelie.glm.gaussian(b)
    state = adelie.grpnet(A, glm, lmda_path=alphas, tol=tol**2, max_iters=10**7, **options)
    return state.betas.toarray()


def main(folder, gap):
    data = np.load(folder / "data.npz")
    A = np.asfortranarray(data["A"]) if "A" in data else sp.load_npz(folder / "A.npz")
    b, weights, least = data["b"], data["weights"], np.inf
    alphas = weights / (2 * b.size)
    peers = [("adelie", by_adelie), ("sklearn", by_scikit_learn), ("celer", by_celer)]
    for module, peer in filter(lambda pair: importlib.util.find_spec(pair[0]), peers):
        peer(A, b, alphas[:2], 1e-2)
        tol = gap
        for _ in range(6):
            began = time.perf_counter()
            path = peer(A, b, alphas, tol)
            seconds, reached = time.perf_counter() - began, worst_gap(A, b, weights, path)
            if reached <= 2 * gap:
                least = min(least, seconds)
                print(module.replace("sklearn", "scikit-learn"), seconds, reached, sep=";")
            print(f"{module}: {seconds:.2f} s to a gap of {reached:.1e}", file=sys.stderr)
            if reached <= 2 * gap or seconds > least:
                break
            tol *= 1.2 * gap / reached


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), float(sys.argv[2]))
