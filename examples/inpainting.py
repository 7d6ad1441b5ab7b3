"""Restores a colour photograph from a fifth of its pixels, which are noisy as well.

The sweep shows what the weight does: a small one keeps the noise, and a large one blurs.
Auto picks the one between.
The photograph is NASA's portrait of Eileen Collins (public domain), from scikit-image.
"""

import matplotlib.pyplot as plt
import numpy as np
import skimage.data

import lsqfront as lf

random = np.random.default_rng(0)
photo = skimage.data.astronaut()[:300, 80:380] / 255
known = random.random(photo.shape[:2]) < 0.2
damaged = np.where(known[..., None], photo + random.normal(0, 0.1, photo.shape), np.nan)

problem = lf.models.restore_image(damaged)
with lf.local() as solver:
    chosen = solver.choose(problem, "smooth", lf.Auto(), tol=1e-6)
    points = [chosen, *solver.sweep(problem, "smooth", [0, 5], tol=1e-6)]
    restored = {point.weights["smooth"]: point.x for point in points}

panels = {"20% of the pixels": np.nan_to_num(damaged)}
for weight, x in sorted(restored.items()):
    panels[f"weight {weight:.2g}: RMS error {np.sqrt(np.mean((x - photo) ** 2)):.3f}"] = x

figure, axes = plt.subplots(1, len(panels), figsize=(13, 3.6), layout="constrained")
for axis, (title, image) in zip(axes, panels.items(), strict=True):
    axis.imshow(image.clip(0, 1))
    axis.set_title(title)
    axis.set_axis_off()
figure.savefig("inpainting.png")
