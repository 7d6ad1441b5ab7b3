"""Arrays and images as text for the page."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image

from lsqfront.arrays import Array

GAP, RESIDUAL_GAP = (140, 110, 215), (205, 205, 205)
"""The colours of a missing pixel, which the colour map of each picture does not hold."""
LEVELS = 255


class Store:
    """The page's bulk data. Equal entries, such as the positions of a series, are held once."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self.nbytes = 0

    def add(self, content: bytes) -> int:
        text = base64.b64encode(content).decode()
        if text not in self.texts:
            self.nbytes += len(text)
        return self.texts.setdefault(text, len(self.texts))

    def numbers(self, values: Array, exact: bool = False) -> dict[str, Any]:
        """Single precision about a typical value, so that a large offset costs no digits."""
        finite = values[np.isfinite(values)]
        if len(values) > 2 and len(finite) == len(values) and exact:
            step = (values[-1] - values[0]) / (len(values) - 1)
            if (np.diff(values) == step).all():
                return {"first": float(values[0]), "step": float(step), "count": len(values)}
        offset = 0.0 if exact or not len(finite) else float(finite[len(finite) // 2])
        spread = float(np.abs(finite - offset).max(initial=0))
        size = 8 if exact or not 1e-30 < spread < 1e30 else 4
        packed = (values - offset).astype(f"<f{size}")
        return {"stored": self.add(packed.tobytes()), "size": size, "offset": offset}


@dataclass(frozen=True)
class Shades:
    """The values at the two ends of a colour map."""

    low: float
    high: float
    colours: str = "gray"

    @classmethod
    def spanning(cls, *images: Array) -> Shades:
        """A few wild pixels must not flatten the rest."""
        known = [values for image in images if len(values := image[np.isfinite(image)])]
        if not known:
            return cls(0.0, 1.0)
        for share in (0.2, 0):
            ends = np.array([np.percentile(values, [share, 100 - share]) for values in known])
            if ends.min() < ends.max():
                return cls(float(ends.min()), float(ends.max()))
        return cls(float(ends.min()) - 0.5, float(ends.min()) + 0.5)

    def legend(self) -> dict[str, Any]:
        middle = abs(self.low + self.high) / 2
        digits = 3 + int(np.log10(max(middle / (self.high - self.low), 1)))
        stops = [to_hex(colour) for colour in colormaps[self.colours](np.linspace(0, 1, 9))]
        return {"ends": [f"{end:.{digits}g}" for end in (self.low, self.high)], "colours": stops}

    def png(self, image: Array) -> bytes:
        """`image` has one channel or three. NaN is a gap."""
        gaps = np.isnan(image).all(axis=2)
        shares = np.nan_to_num((image - self.low) / (self.high - self.low)).clip(0, 1)
        if image.shape[2] == 3:
            pixels = np.rint(shares * 255).astype(np.uint8)
            pixels[gaps] = GAP
            picture = Image.fromarray(pixels)
        else:
            levels = np.where(gaps, LEVELS, np.rint(shares[..., 0] * (LEVELS - 1)))
            picture = Image.fromarray(levels.astype(np.uint8))
            palette = colormaps[self.colours](np.linspace(0, 1, LEVELS), bytes=True)[:, :3]
            gap = GAP if self.colours == "gray" else RESIDUAL_GAP
            picture.putpalette([*palette.ravel().tolist(), *gap])
        file = io.BytesIO()
        picture.save(file, "png", compress_level=4)
        return file.getvalue()
