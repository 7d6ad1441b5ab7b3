"""Small requests that between them run the compiled kernels, the most used first."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module

import numpy as np

from lsqfront import models
from lsqfront.problem import Problem
from lsqfront.requests import Axis, Options, Request, SweepRequest
from lsqfront_server.engine.nonlinear import warm_up as nonlinear


def samples() -> Iterator[Request]:
    image = np.arange(289.0).reshape(17, 17)
    inpainting = models.restore_image(image, image % 3 == 0)
    yield _sweep(inpainting, "multigrid")
    yield _sweep(inpainting, "cholesky")
    yield _sweep(models.restore_image(image), "dct")
    yield _sweep(models.restore_image(np.eye(320)), "cholesky")
    yield _sweep(models.smooth(np.sqrt(image.ravel())), "banded")
    import_module("lsqfront_server.engine.linalg.product_kernels")  # Only big problems run them.
    yield _sweep(models.tomography(image[:9], np.arange(9) * 20, image.shape), "cg")
    yield from nonlinear.samples()


def _sweep(problem: Problem, method: str) -> Request:
    return SweepRequest(problem, (Axis("smooth", [1, 2, 3]),), options=Options(method=method))
