"""Finds where a restored picture starts to gain noise and not detail, whatever the noise's colour.

Each step down in weight frees some degrees of freedom and adds some roughness to x. A scene gives
about the same roughness for each, or less as they get finer: the discrete Picard condition
(Hansen, BIT 30, 1990). Amplified noise gives ever more. Cross-validation cannot see that when the
noise fades with frequency, as after JPEG, because what is left of the residual then looks like
less noise.
"""

from __future__ import annotations

import numpy as np

from lsqfront_server.engine.session.choice.risk import Risk
from lsqfront_server.engine.session.choice.scan import Scan

DECADES_ABOVE = 2
"""From the centre. Heavier weights see only coarse shapes, which may be smoother than a texture."""
AMPLIFIED, BEST = 8.0, 1.7
"""Roughness per degree of freedom, over its least. With white noise, cross-validation stays below
the first; at the second, noise and scene are about equal."""
FADED = 2.0
"""The data's power must also have fallen by this much, as it does not beyond a periodic pattern."""


def amplification_onset(scan: Scan, risk: Risk, lightest: float) -> float | None:
    """The weight to use instead, if x at `lightest` is mostly amplified noise."""
    heavier = map(scan.weight, range(DECADES_ABOVE, -1, -1))
    lighter = [w for w in scan.finite_weights()[::-1] if lightest / 10 <= w < scan.weight(0)]
    weights = [w for w in (*heavier, *lighter) if np.isfinite(risk.at(w)).all()]
    weights = [w for w, after in zip(weights, [*weights[1:], 0], strict=False) if w > 3 * after]
    if len(weights) < 3:
        return None
    freed = -np.diff([risk.shares[weight].mean() for weight in weights])
    gained = np.diff([scan.points[weight].costs[scan.term] for weight in weights])
    if not (freed.min() > 0 and gained.min() > 0):
        return None
    logs, depths = np.log(gained / freed), -np.log(weights)
    depths, deepest = (depths[1:] + depths[:-1]) / 2, -np.log(lightest)
    least = int(np.argmin(np.where(depths <= deepest, logs, np.inf)))
    rise = np.interp(deepest, depths, logs) - logs[least]
    if rise < np.log(AMPLIFIED) or deepest - depths[least] - rise < np.log(FADED):
        return None
    rises = np.maximum.accumulate(logs[least:] - logs[least])
    return float(np.exp(-np.interp(np.log(BEST), rises, depths[least:])))
