"""Finds a position from noisy ranges to ten beacons, and draws the cost and the steps taken.

The beacons stand near a line, so the position's mirror image is a second, higher minimum.
Twenty seeded starts find both.
"""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

rng = np.random.default_rng(4)
positions = np.column_stack([np.linspace(-4, 4, 10), 0.45 * rng.standard_normal(10)])
truth = np.array([1.0, 3.0])
ranges = np.linalg.norm(positions - truth, axis=1) + 0.15 * rng.standard_normal(10)
problem = lf.models.beacons(positions, ranges)

paths = []
with lf.local() as solver:
    for start in [-5.5, 1.5], [5.5, 5.0], [-4.0, -3.0]:
        reports = []
        solver.solve(problem, x0=start, progress=reports.append)
        paths.append(np.array([report.x for report in reports]))
    best = solver.solve(problem, starts=20, standard_errors=True)

print("position", best["position"].round(3), "±", best.standard_errors.round(3))
for minimum in best.minima:
    print(f"{minimum.starts:2d} starts reached {minimum.x.round(3)}, at cost {minimum.cost:.3f}")

east, north = np.meshgrid(np.linspace(-6, 6, 200), np.linspace(-6, 6, 200))
distances = np.hypot(east[..., None] - positions[:, 0], north[..., None] - positions[:, 1])
cost = np.sum((distances - ranges) ** 2, axis=-1)

figure, axes = plt.subplots(figsize=(7.5, 6.5), layout="constrained")
surface = axes.contourf(east, north, np.log10(cost), 24, cmap="Blues_r")
figure.colorbar(surface, label="log₁₀ of the cost", format="%.1f")
for number, path in enumerate(paths):
    axes.plot(*path.T, "o-", color="tab:orange", markersize=4, label=None if number else "steps")
axes.plot(*positions.T, "k^", label="beacons")
axes.plot(*truth, "*", color="white", markeredgecolor="black", markersize=14, label="truth")
axes.set(xlim=(-6, 6), ylim=(-6, 6))
axes.set(aspect="equal", xlabel="east", ylabel="north", title="Ten noisy beacons, two minima")
axes.legend(loc="lower right")
figure.savefig("beacons.png", dpi=120)
