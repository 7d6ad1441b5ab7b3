"""PGM and PPM with any maximum. Pillow would cut 16-bit colour to 8 bits, and read one image."""

from __future__ import annotations

import math
import re

import numpy as np

from lsqfront.errors import ProblemError
from lsqfront.files.images.metadata import Metadata
from lsqfront.files.images.picture import Picture, from_samples, picked, require_alike, stretched

MAGIC = (b"P2", b"P3", b"P5", b"P6")
_HEADER = re.compile(rb"\s*P([2356])" + rb"(?:\s|#[^\r\n]*+)+(\d+)" * 3 + rb"\s")


def read(content: bytes, page: int | None, name: str) -> Picture:
    pages, start = [], 0
    while header := _HEADER.match(content, start):
        kind, width, height, white = map(int, header.groups())
        if not 0 < white < 2**16:
            raise ProblemError(f"its maximum is {white}, but must lie from 1 to 65535.")
        shape = height, width, 3 if kind in (3, 6) else 1
        if kind in (5, 6):
            dtype = np.min_scalar_type(white).newbyteorder(">")
            samples = np.frombuffer(content, dtype, math.prod(shape), header.end())
            start = header.end() + samples.nbytes
        else:
            samples = np.array(re.sub(rb"#.*", b"", content[header.end() :]).split(), np.uint16)
            start = len(content)
        if samples.max(initial=0) > white:
            raise ProblemError(f"it holds {samples.max()}, above its own maximum of {white}.")
        pages.append(stretched(samples.reshape(shape), white, name))
    if not pages or content[start:].strip():
        raise ProblemError("its header is damaged, or does not match its length.")
    pages = pages[picked(len(pages), page)]
    require_alike([f"{samples.shape} of {samples.dtype}" for samples in pages])
    if len(pages) == 1:
        return from_samples(pages[0], "", Metadata())
    return from_samples(np.stack(pages), "Z", Metadata())
