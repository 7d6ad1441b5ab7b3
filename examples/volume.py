"""Fills in a 64³ volume from noisy readings at 20% of its voxels, and shows the middle slice.

The noise level is known, so Auto is told it.
"""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

NOISE = 0.1

z, y, x = np.ogrid[-1:1:64j, -1:1:64j, -1:1:64j]
ring = np.exp(-((np.hypot(x, y) - 0.55) ** 2 + z**2) / 0.06)
random = np.random.default_rng(0)
known = random.random(ring.shape) < 0.2
readings = np.where(known, ring + random.normal(0, NOISE, ring.shape), np.nan)

with lf.local() as solver:
    solution = solver.choose(lf.models.restore_image(readings), "smooth", lf.Auto(NOISE))

panels = {
    "truth": ring,
    "readings": readings,
    f"restored at weight {solution.weights['smooth']:.2g}": solution.x,
}
figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), layout="constrained")
for axis, (title, volume) in zip(axes, panels.items(), strict=True):
    axis.imshow(volume[32], vmin=0, vmax=1)
    axis.set_title(title)
    axis.set_axis_off()
figure.savefig("volume.png")
