"""Reads a written report back, without a browser."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
from PIL import Image


class Report:
    def __init__(self, path):
        text = Path(path).read_text(encoding="utf-8")
        found = re.search(r'<script id="data" type="application/json">(.*?)</script>', text)
        self.content = json.loads(found[1])
        self.points, self.data = self.content["points"], self.content["data"]
        self.opening = self.points[self.content["opening"]]
        self.panels = {panel["title"]: panel for panel in self.content["panels"]}
        self.notes = " ".join(self.content["notes"])

    def numbers(self, packed):
        if "step" in packed:
            return packed["first"] + packed["step"] * np.arange(packed["count"])
        values = np.frombuffer(self._stored(packed), f"<f{packed['size']}")
        return values.astype(float) + packed["offset"]

    def line(self, layer, column=0):
        return self.numbers(layer["x"][0]), self.numbers(layer["y"][column])

    def image(self, tile):
        return Image.open(io.BytesIO(self._stored(tile)))

    def shades(self, tile, panel):
        """The values that a tile of one channel stands for, with NaN at its gaps."""
        low, high = map(float, self.panels[panel]["options"]["legend"]["ends"])
        levels = np.asarray(self.image(tile))
        return np.where(levels == 255, np.nan, low + levels / 254 * (high - low))

    def _stored(self, entry):
        return base64.b64decode(self.content["store"][entry["stored"]])
