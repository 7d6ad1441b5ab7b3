"""A hovercraft visits seven waypoints. How much fuel does it save by cutting corners?"""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

times = [900, 2000, 2600, 4100, 5000, 6400, 7500]
waypoints = np.array([[4, 3], [7, 0], [9, 3], [6, 7], [3, 5], [0, 7], [-2, 2]])
exact = lf.models.hovercraft(times, waypoints)
loose = lf.models.hovercraft(times, waypoints, exact=False)

figure, (chart, curve) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
with lf.local() as solver:
    front = solver.sweep(loose, "miss", np.logspace(-13, -5, 60), solutions=False).front()
    curve.plot(front.costs["miss"], front.costs["fuel"], color="grey")

    flight = solver.solve(exact)
    chart.plot(*flight["position"].T, label="through every waypoint")
    curve.plot(0, flight.costs["fuel"], "o")
    for weight in 1e-8, 1e-9:
        flight = solver.solve(loose, {"miss": weight})
        chart.plot(*flight["position"].T, label=f"miss weighted {weight:g}")
        curve.plot(flight.costs["miss"], flight.costs["fuel"], "o")

chart.plot(*waypoints.T, "k*", markersize=11)
chart.set(title="Paths from rest at the origin", aspect="equal")
figure.legend(loc="outside lower center", ncols=3)
curve.set(title="Fuel against miss", xlabel="miss", ylabel="fuel")
figure.savefig("hovercraft.png")
