"""A hovercraft follows a winding corridor and stops at its end. What does a weaker engine cost?"""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf
from lsqfront.models import Limit

steps, half_width = 600, 0.6
along = np.linspace(0, 1, steps + 1)[1:]
along = along**2 * (3 - 2 * along)  # The craft needs time to start and to stop.
bends = np.random.default_rng(3).uniform(1.5, 3, size=2)
middle = np.column_stack([14 * along, bends @ np.sin(np.outer([2, 3], np.pi * along))])

# At each step the craft is within a disc about the middle line, so it stays between the walls.
limits = {
    "corridor": Limit(at_most=half_width, centre=middle, on="position"),
    "stop": Limit(0, 0, on="velocity", times=[steps]),
}
problem = lf.models.hovercraft([steps], middle[-1:], max_thrust=np.inf, limits=limits)

figure, (chart, engine) = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
for centre in middle:
    chart.add_patch(plt.Circle(centre, half_width, color="0.88"))
with lf.local() as solver:
    peak = np.linalg.norm(solver.solve(problem)["thrust"], axis=1).max()
    for share in 1, 0.8, 0.64:
        flight = solver.solve(problem.with_data({"max_thrust": share * peak}))
        label = f"{share:.0%} of the thrust, fuel {flight.costs['fuel']:.3g}"
        chart.plot(*flight["position"].T, label=label)
        engine.plot(np.linalg.norm(flight["thrust"], axis=1))
    try:
        solver.solve(problem.with_data({"max_thrust": 0.3 * peak}))
    except lf.SolveError as error:
        print(error)

chart.set(title="Paths of least fuel", aspect="equal")
engine.set(title="Length of the thrust", xlabel="step", ylim=0)
figure.legend(loc="outside lower center", ncols=3)
figure.savefig("corridor.png")
