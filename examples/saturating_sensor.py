"""Tomography of a 30 × 30 image through a sensor that saturates, with a smoothness sweep.

A ray with integral s reads 10 tanh(s / 10), so the densest parts are the hardest to see. Each
weight starts from the answer at the one before it.
"""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

rng = np.random.default_rng(0)
row, column = np.mgrid[:30, :30]
truth = 0.5 * (np.hypot(row - 14.5, column - 14.5) < 13)
truth += 0.7 * np.exp(-((row - 10) ** 2 + (column - 18) ** 2) / 14)
truth -= 0.4 * np.exp(-((row - 19) ** 2 + (column - 11) ** 2) / 20)

linear = lf.models.tomography(np.zeros((30, 43)), np.arange(30) * 6, truth.shape)
rays = linear.terms["fit"].A
readings = 10 * np.tanh(rays @ truth.ravel() / 10) + 0.05 * rng.standard_normal(rays.shape[0])

problem = lf.NonlinearProblem(
    "10 * tanh(rays @ reshape(image, -1) / 10) - readings",
    {"image": np.zeros(truth.shape)},
    data={"rays": rays, "readings": readings},
    terms={"smooth": linear.terms["smooth"]},
)
with lf.local() as solver:
    sweep = solver.sweep(problem, "smooth", np.logspace(-3, 2, 11), tol=1e-6)
    points = sorted(sweep, key=lambda point: point.weights["smooth"])

figure, axes = plt.subplot_mosaic("abcd;eeee", figsize=(10, 6), layout="constrained")
shown = {"b": points[0], "c": points[4], "d": points[-1]}
axes["a"].imshow(truth, vmin=0, vmax=1.2, cmap="gray")
axes["a"].set(title="truth", xticks=[], yticks=[])
costs = np.array([[point.costs["fit"], point.costs["smooth"]] for point in points])
axes["e"].loglog(*costs.T, "o-")
axes["e"].set(xlabel="fit cost", ylabel="smoothness cost")
for panel, point in shown.items():
    label = f"weight {point.weights['smooth']:g}"
    axes[panel].imshow(point["image"], vmin=0, vmax=1.2, cmap="gray")
    axes[panel].set(title=label, xticks=[], yticks=[])
    place = point.costs["fit"], point.costs["smooth"]
    axes["e"].annotate(label, place, xytext=(6, 4), textcoords="offset points")
    error = np.linalg.norm(point["image"] - truth) / np.linalg.norm(truth)
    print(f"{label}: {point.iterations} steps, {error:.0%} from the truth")
axes["e"].margins(0.15)
figure.savefig("saturating_sensor.png", dpi=120)
