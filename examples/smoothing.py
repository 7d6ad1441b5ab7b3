"""Smooth a noisy, unevenly sampled series across a gap, at the weight that Auto picks."""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

rng = np.random.default_rng(0)
t = np.sort(rng.uniform(0, 10, 1500))
truth = np.sin(t**2 / 6) + t / 5
y = truth + rng.normal(scale=0.25, size=t.size)
y[(t > 4.2) & (t < 5)] = np.nan

problem = lf.models.smooth(y, order=2, positions=t)
with lf.local() as solver:
    chosen = solver.choose(problem, "smooth", lf.Auto())
    stiff = solver.solve(problem, {"smooth": 1000 * chosen.weights["smooth"]})

figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
axes.plot(t, y, ".", color="0.75", markersize=3, label="samples")
axes.plot(t, truth, "k:", label="truth")
axes.plot(t, chosen.x, label=f"Auto's weight, {chosen.weights['smooth']:.2g}")
axes.plot(t, stiff.x, label="1000 times that")
axes.set(xlabel="time", title="Whittaker smoothing with a gap")
axes.legend()
figure.savefig("smoothing.png")
