import numpy as np
import pytest

import lsqfront as lf
from tests.discs import projections

HALF, FULL = np.arange(180.0), np.arange(0, 360, 2.0)


@pytest.mark.parametrize("noise", [0, 0.04])
@pytest.mark.parametrize(
    ("radius", "degrees", "center"),
    [
        (70, HALF, 108.3),
        (70, np.arange(0, 120, 3.0), 91.6),
        (70, np.random.default_rng(1).uniform(-90, 90, 40), 104.5),
        (150, HALF, 108.3),
        (150, np.linspace(180, 0, 121), 93.0),
        (150, FULL, 88.8),
        (150, np.arange(91) * 360 / 91, 110.2),
        (150, FULL, 175.4),
    ],
)
def test_the_axis_is_found(radius, degrees, center, noise):
    rng = np.random.default_rng(0)
    sinogram = projections(radius, degrees, 200, center) + 0.02
    sinogram += rng.normal(0, noise, sinogram.shape)
    sinogram[:, 60] = sinogram[7] = sinogram[rng.random(sinogram.shape) < 0.02] = np.nan
    assert lf.models.rotation_axis(sinogram, degrees) == pytest.approx(center, abs=0.2 + 10 * noise)


@pytest.mark.parametrize(
    ("sinogram", "degrees"),
    [
        (projections(150, HALF[:120], 200, 100), HALF[:120]),
        (projections(150, HALF[::10], 200, 100), HALF[::10]),
        (np.random.default_rng(0).normal(size=(180, 200)), HALF),
        (np.random.default_rng(0).normal(size=(180, 200)), FULL),
        (np.ones((180, 200)), HALF),
        (np.full((180, 200), np.nan), HALF),
    ],
    ids=["wide, 120°", "wide, few views", "noise", "noise, 360°", "flat", "no readings"],
)
def test_it_says_when_it_cannot_tell(sinogram, degrees):
    with pytest.raises(lf.ProblemError, match="does not tell"):
        lf.models.rotation_axis(sinogram, degrees)
