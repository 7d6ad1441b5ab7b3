"""An l1 penalty finds steps at order 1, and kinks at order 2. A Huber fit ignores the spikes."""

import matplotlib.pyplot as plt
import numpy as np

import lsqfront as lf

random = np.random.default_rng(0)
t = np.sort(random.uniform(0, 10, 400))
truths = {
    1: np.select([t < 2.5, t < 6, t < 8], [0, 2, 0.8], 1.6),
    2: np.interp(t, [0, 3, 5, 8, 10], [0, 2, 0.5, 0.5, 2]),
}

figure, panels = plt.subplots(2, figsize=(9, 6), sharex=True, layout="constrained")
with lf.local() as solver:
    for axes, (order, truth) in zip(panels, truths.items(), strict=True):
        y = random.normal(truth, 0.15) + 3 * (random.random(t.size) < 0.03)
        axes.plot(t, y, ".", color="0.75", markersize=4, label="samples")
        choices = {"squares": {}, "l1 penalty, Huber fit": {"penalty": "l1", "loss": "huber"}}
        for name, options in choices.items():
            problem = lf.models.smooth(y, order, positions=t, **options)
            x = solver.choose(problem, "smooth", lf.Auto()).x
            axes.plot(t, x, label=f"{name}: RMS error {np.sqrt(np.mean((x - truth) ** 2)):.3f}")
        axes.set_title(f"Order {order}")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
figure.savefig("steps_and_kinks.png")
