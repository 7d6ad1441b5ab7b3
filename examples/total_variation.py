"""Squares blur edges, and total variation keeps them. An l1 fit shrugs off dead and hot pixels.

Each weight is near the best for its costs.
The photograph is by Lav Varshney (CC0), from scikit-image.
"""

import matplotlib.pyplot as plt
import numpy as np
import skimage.data

import lsqfront as lf

random = np.random.default_rng(0)
photo = skimage.data.camera()[70:230, 170:330] / 255
noisy = random.normal(photo, 0.08)
speckled = np.where(random.random(photo.shape) < 0.2, random.integers(0, 2, photo.shape), photo)
cases = (noisy, "squared", (0.4, 0.1)), (speckled, "l1", (2, 0.6))

figure, rows = plt.subplots(2, 3, figsize=(10, 7), layout="constrained")
with lf.local() as solver:
    for axes, (given, loss, weights) in zip(rows, cases, strict=True):
        panels = {"given": given}
        for options, weight in zip(
            ({"penalty": "squared"}, {"penalty": "tv", "loss": loss}), weights, strict=True
        ):
            problem = lf.models.restore_image(given, **options)
            name = ", ".join(f"{key}={value}" for key, value in options.items())
            panels[name] = solver.solve(problem, {"smooth": weight}).x
        for axis, (name, x) in zip(axes, panels.items(), strict=True):
            axis.imshow(x, "gray", vmin=0, vmax=1)
            axis.set_title(f"{name}\nPSNR {-10 * np.log10(np.mean((x - photo) ** 2)):.1f} dB")
            axis.set_axis_off()
figure.savefig("total_variation.png")
