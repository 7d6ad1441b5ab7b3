"""One course, flown three ways. Least fuel burns and coasts; least peak thrusts evenly."""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

times, waypoints = [90, 200, 260, 410, 500], np.array([[4, 3], [7, 0], [9, 3], [6, 7], [3, 5]])

figure, (chart, thrust) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
with lf.local() as solver:
    for loss in "squared", "l1", "max":
        flight = solver.solve(lf.models.hovercraft(times, waypoints, loss=loss))
        lengths = np.linalg.norm(flight["thrust"], axis=1)
        label = f"{loss}: fuel {lengths.sum():.3f}, peak {lengths.max():.4f}"
        chart.plot(*flight["position"].T, label=label)
        thrust.plot(np.r_[0, lengths.cumsum()])

chart.plot(*waypoints.T, "k*", markersize=11)
chart.set(title="Paths from rest at the origin", aspect="equal")
thrust.set(title="Fuel burnt so far", xlabel="step")
figure.legend(loc="outside lower center", ncols=3)
figure.savefig("least_fuel.png")
