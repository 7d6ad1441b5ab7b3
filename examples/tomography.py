"""Reconstruct a slice from 30 noisy projections, beside filtered back-projection.

So few angles leave the image undetermined, and back-projection fills the gaps with streaks.
The smoothness term fills them smoothly, at the weight of least estimated error.
"""

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import shepp_logan_phantom
from skimage.transform import iradon, radon, resize

import lsqfront as lf

phantom, degrees, noise = resize(shepp_logan_phantom(), (96, 96)), np.arange(0, 180, 6), 0.4
sinogram = radon(phantom, degrees).T  # Angles × detectors.
sinogram += np.random.default_rng(0).normal(0, noise, sinogram.shape)

problem = lf.models.tomography(sinogram, degrees, phantom.shape)
with lf.local() as solver:
    chosen = solver.choose(problem, "smooth", lf.Auto(), tol=1e-5)

pictures = {
    "Phantom": phantom,
    "Filtered back-projection": iradon(sinogram.T, degrees),
    f"Least squares at weight {chosen.weights['smooth']:.2g}": chosen.x,
}
figure, axes = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
for axis, (title, picture) in zip(axes, pictures.items(), strict=True):
    axis.imshow(picture, cmap="gray", vmin=0, vmax=0.6)
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig("tomography.png")
