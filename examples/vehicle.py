"""A cart carries an upright pole, which is unstable, to two stops at set times."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import cont2discrete

import lsqfront as lf

# The state is the cart's position and speed, then the pole's angle and its rate.
rates = np.array([[0, 1, 0, 0], [0, 0, -1.0, 0], [0, 0, 0, 1], [0, 0, 21.6, 0]])
push = np.array([[0], [1.0], [0], [-2.0]])
step, steps = 0.001, 10_000
A, B, *_ = cont2discrete((rates, push, np.eye(4), np.zeros((4, 1))), step)

stops = lf.models.Target(times=[4000, steps], values=[[2, 0, 0, 0], [-1, 0, 0, 0]])
problem = lf.models.trajectory(
    A, B, steps, start=[0, 0, 0.05, 0], targets=stops, state_cost=[0, 1, 0, 0]
)

seconds = step * np.arange(steps + 1)
figure, (position, angle, force) = plt.subplots(3, sharex=True, layout="constrained")
with lf.local() as solver:
    for weight in 0, 30:
        motion = solver.solve(problem, {"state": weight})
        position.plot(seconds, motion["state"][:, 0], label=f"speed weighted {weight}")
        angle.plot(seconds, np.degrees(motion["state"][:, 2]))
        force.plot(seconds[:-1], motion["input"])

position.plot([4, 10], [2, -1], "k*", markersize=11)
position.set(title="A cart and pole", ylabel="position (m)")
position.legend()
angle.set(ylabel="angle (°)")
force.set(xlabel="time (s)", ylabel="force (N)")
figure.savefig("vehicle.png")
