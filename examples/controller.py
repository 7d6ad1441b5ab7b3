"""A crane moves a swinging load in a gusty wind, and plans the next four seconds at every step."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import cont2discrete

import lsqfront as lf
from lsqfront.models import Limit

# The state is the trolley's position and speed, then the rope's angle and its rate.
rates = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, -3.3, -0.02]])
push = np.array([[0], [1.0], [0], [-0.33]])
step, steps = 0.1, 260
A, B, *_ = cont2discrete((rates, push, np.eye(4), np.zeros((4, 1))), step)

speed, drive, slew = 1.0, 0.6, 0.08
limits = {
    "speed": Limit(-speed, speed, output=[0, 1, 0, 0]),
    "drive": Limit(-drive, drive, on="input"),
    "slew": Limit(-slew, slew, on="input", rate=True),
}
plan = lf.models.trajectory(A, B, 40, state_cost=[4, 1, 200, 20], limits=limits, last_input=0)

gusts = np.random.default_rng(0).normal(scale=0.002, size=steps)
goals = np.where(np.arange(steps) < 140, 6.0, 2.0)
states, moves = [np.zeros(4)], [np.zeros(1)]
with lf.local() as solver:
    for goal, gust in zip(goals, gusts, strict=True):
        now = {"start": states[-1], "last_input": moves[-1], "reference": [goal, 0, 0, 0]}
        moves.append(solver.solve(plan.with_data(now))["input"][0])
        states.append(A @ states[-1] + B @ moves[-1] + [0, 0, 0, gust])

seconds, path, inputs = step * np.arange(steps + 1), np.array(states), np.ravel(moves)
figure, panels = plt.subplots(5, sharex=True, figsize=(8, 8), layout="constrained")
series = {
    "position (m)": (path[:, 0], None),
    "swing (°)": (np.degrees(path[:, 2]), None),
    "speed (m/s)": (path[:, 1], speed),
    "drive (m/s²)": (inputs, drive),
    "change in drive": (np.diff(inputs, prepend=0), slew),
}
for axes, (label, (values, limit)) in zip(panels, series.items(), strict=True):
    axes.plot(seconds, values)
    axes.set(ylabel=label)
    if limit:
        axes.hlines([-limit, limit], 0, seconds[-1], "C3", "dashed", linewidth=1)
panels[0].step(seconds[:-1], goals, "k:", where="post", label="goal")
panels[0].set(title="A crane under model predictive control; its limits are dashed")
panels[0].legend()
panels[-1].set(xlabel="time (s)")
figure.savefig("controller.png")
