"""Undo a camera shake, with some pixels missing.

Too little smoothing amplifies the noise and too much blurs again. Auto estimates the noise, and
picks the weight of least estimated error.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import convolve
from skimage.data import camera
from skimage.transform import downscale_local_mean

import lsqfront as lf

random = np.random.default_rng(0)
sharp, noise = downscale_local_mean(camera(), 2)[20:180, 60:220], 2.0
shake = np.diag(np.linspace(1, 2, 9)) + np.diag(np.ones(8), 1)
shake /= shake.sum()
photograph = convolve(sharp, shake) + random.normal(0, noise, sharp.shape)
photograph[random.random(sharp.shape) < 0.05] = np.nan

problem = lf.models.restore_image(photograph, psf=shake)
with lf.local() as solver:
    restored = solver.choose(problem, "smooth", lf.Auto(), tol=1e-4)

pictures = {
    "Original": sharp,
    "Shaken, noisy, 5% missing": photograph,
    f"Restored at weight {restored.weights['smooth']:.2g}": restored.x,
}
figure, axes = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
for axis, (title, picture) in zip(axes, pictures.items(), strict=True):
    axis.imshow(picture, cmap="gray", vmin=0, vmax=255)
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig("deblurring.png")
