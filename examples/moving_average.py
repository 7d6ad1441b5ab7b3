"""Identify a filter from its input and output, and see how long a window it needs."""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

rng = np.random.default_rng(0)
u = rng.normal(size=120)
y = lf.models.moving_average_output(u, [1.0, 0.7, 0.5, -0.4, 0.3]) + rng.normal(0, 0.1, u.size)

with lf.local() as solver:
    fits = {window: solver.solve(lf.models.moving_average(u, y, window)) for window in range(1, 13)}

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=(2, 1))
left.plot(y, "k.", label="output")
for window in (1, 5):
    left.plot(lf.models.moving_average_output(u, fits[window].x), label=f"window {window}")
left.set(xlabel="time", title="Predictions")
left.legend()
right.plot(list(fits), [fit.costs["fit"] ** 0.5 for fit in fits.values()], "o-")
right.set(xlabel="window", xticks=list(fits), ylabel="residual norm", title="Five taps are enough")
figure.savefig("moving_average.png", bbox_inches="tight")
