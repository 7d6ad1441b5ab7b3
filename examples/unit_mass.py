"""Ten one-second forces push a unit mass from rest towards position 1: force against miss."""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

# The state is position and velocity. A force held for a second adds half itself to the position.
goal = lf.models.Target(times=[10], values=[1], output=[1, 0], exact=False)
problem = lf.models.trajectory([[1, 1], [0, 1]], [[0.5], [1]], 10, targets={"miss": goal})

figure, (curve, forces) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
with lf.local() as solver:
    front = solver.sweep(problem, "input").front()
    curve.plot(front.costs["input"], front.costs["miss"], ".-", color="grey")
    for weight in 0, 100, 1000, np.inf:
        (point,) = solver.sweep(problem, "input", [weight])
        curve.plot(point.costs["input"], point.costs["miss"], "o")
        forces.stairs(point["input"][:, 0], baseline=None, label=f"force weighted {weight:g}")

curve.set(title="The trade-off", xlabel="sum of squared forces", ylabel="squared miss")
forces.set(title="The forces", xlabel="time (s)", ylabel="force (N)")
forces.legend()
figure.savefig("unit_mass.png")
