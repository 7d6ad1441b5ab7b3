"""The options of `lsqfront scan` that say what its file holds, and the sinograms that result."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import click
import numpy as np

from lsqfront.arrays import Array, as_finite_real
from lsqfront.cli.arguments import bundle, missing_option
from lsqfront.cli.sources import Source, SourceType
from lsqfront.errors import ProblemError
from lsqfront.files import scans
from lsqfront.files.gaps import Missing, advice
from lsqfront.models import detector, sinograms

Span = tuple[float, ...]


@dataclass(frozen=True)
class Scan:
    readings: Array
    """Slices × angles × detectors, as stored."""
    fields: tuple[Array, Array] | None
    """The flat and the dark field of each slice, if the readings are counts."""
    degrees: Array
    rows: range
    facts: dict[str, Any]

    @cached_property
    def mean_sinogram(self) -> Array:
        """That of the mean slice, which has the same axis and less noise."""
        total, count = np.zeros((2, *self.readings.shape[1:]))
        for values in self.sinograms():
            total += np.nan_to_num(values)
            count += ~np.isnan(values)
        return np.asarray(total / np.where(count, count, np.nan))

    def sinograms(self) -> Iterator[Array]:
        for k, (row, values) in enumerate(zip(self.rows, self.readings, strict=True)):
            if self.fields is not None:
                values = detector.attenuation(values, self.fields[0][k], self.fields[1][k])
            values = detector.without_faults(values.astype(float))
            if (share := np.isnan(values).mean()) > 0.9:
                raise ProblemError(
                    f"{share:.0%} of the rays of slice {row} are missing, or not above the dark "
                    "field. Check --slice, --flat and --dark, or give --line-integrals."
                )
            yield values


@dataclass(frozen=True)
class ScanInput:
    source: Source
    flat: Source | None
    dark: Source | None
    line_integrals: bool
    angles: Source | Span | None
    radians: bool
    axes: str | None
    slices: str | None
    missing: Missing

    def read(self) -> Scan:
        data = self._stored(self.source, "data")
        views, height, width = data.sizes(self.axes)
        if min(views, width) < 2:
            raise ProblemError(f"{data.label} has shape {data.shape}, too small for a scan.")
        rows = self._rows(height)
        angles = self.angles or data.beside("theta")
        degrees, origin = self._degrees(angles, data)
        fields = self._fields(data, rows, width)
        facts = {
            "slices": f"{rows[0]}{f' to {rows[-1]}' * (len(rows) > 1)}, of {height}",
            "readings": "counts, over a flat field" if fields else "taken as line integrals",
            "angles": f"{views} from {degrees[0]:.6g}° to {degrees[-1]:.6g}°, {origin}",
        }
        scan = Scan(data.rows(self.axes, rows), fields, degrees, rows, facts)
        self._check(data, scan, has_angles=angles is not None)
        return scan

    def _stored(self, source: Source, usual: str) -> scans.Stored:
        if source.path is None:
            raise click.UsageError(f"{source.number:g} is a number; name a file.")
        return scans.stored(source.path, source.part, usual, self.missing)

    def _rows(self, height: int) -> range:
        if self.slices is None:
            return range((height + 1) // 2)[-1:]
        first, colon, stop = (":" if self.slices == "all" else self.slices).partition(":")
        if (first + stop).isdecimal() or first + colon + stop == ":":
            rows = range(int(first or 0), int(stop or height) if colon else int(first) + 1)
            if rows and rows.stop <= height:
                return rows
        raise click.UsageError(
            f"--slice is a row from 0 to {height - 1}, FIRST:STOP with STOP left out, or all."
        )

    def _degrees(
        self, given: Source | Span | scans.Stored | None, data: scans.Stored
    ) -> tuple[Array, str]:
        views, units = data.sizes(self.axes)[0], ""
        if given is None:
            return np.arange(views) * 180 / views, "assumed; --angles gives others"
        if isinstance(given, tuple):
            count, origin = given[2] if len(given) == 3 else views, "as given"
            angles = np.linspace(given[0], given[1], views, endpoint=len(given) == 3)
        else:
            stored = self._stored(given, "theta") if isinstance(given, Source) else given
            angles = as_finite_real(stored.read(()), stored.label).ravel()
            count, units, origin = len(angles), stored.units, f"from {stored.label}"
        if count != views:
            raise ProblemError(
                f"There are {count:.0f} angles {origin}, but {data.label} has {views} projections "
                f"if its shape {data.shape} is {':'.join(data.order(self.axes))}. "
                + (
                    "It seems transposed; give --axes."
                    if count in data.shape
                    else "Check --angles."
                )
            )
        if np.ptp(angles) == 0:
            raise ProblemError(
                f"The angles {origin} are all {angles[0]:g}. Give the true ones with --angles."
            )
        if self.radians or units.startswith("rad"):
            if np.ptp(angles) > 16 * math.pi:
                raise ProblemError(f"The angles {origin} span {np.ptp(angles):.4g}: not radians.")
            return np.degrees(angles), origin
        if units and not units.startswith(("deg", "°")):
            raise ProblemError(f"The angles {origin} are in {units!r}, not degrees or radians.")
        if np.ptp(angles) < 2.1 * math.pi:
            raise ProblemError(
                f"The angles {origin} span only {np.ptp(angles):.3g}°. If they are radians, "
                "give --radians."
            )
        return angles, origin

    def _fields(self, data: scans.Stored, rows: range, width: int) -> tuple[Array, Array] | None:
        def field(given: Source | None, usual: str) -> Array | None:
            if given is not None and given.path is None:
                return np.full((len(rows), width), given.number)
            frames = data.beside(usual) if given is None else self._stored(given, usual)
            is_flat = usual == "data_white"
            return None if frames is None else scans.field(frames, data, self.axes, rows, is_flat)

        if self.line_integrals:
            if self.flat or self.dark:
                raise click.UsageError("--line-integrals need no --flat or --dark.")
            return None
        flat, dark = field(self.flat, "data_white"), field(self.dark, "data_dark")
        if flat is None and (dark is not None or "count" in data.units):
            raise _no_flat_field(f"{data.label} holds counts")
        return None if flat is None else (flat, np.zeros_like(flat) if dark is None else dark)

    def _check(self, data: scans.Stored, scan: Scan, has_angles: bool) -> None:
        """Refuses what was assumed, where the readings themselves speak against it."""
        sinogram = scan.mean_sinogram
        known = sinogram[np.isfinite(sinogram)]
        if scan.fields is None and (code := self.missing.suspect(known)) is not None:
            raise ProblemError(f"{data.label}: {code:.10g} {advice(code)}")
        # A flat field with a pattern has the detector's shape, and so has confirmed the order.
        is_order_open = not (self.axes or data.axes or (scan.fields and np.ptp(scan.fields[0])))
        if is_order_open and len(data.shape) == 3:
            _require_projections(data, scan.readings[len(scan.rows) // 2])
        if not (self.axes or data.axes) and detector.looks_transposed(sinogram):
            order = ":".join(data.order(None))
            swapped = "x:theta" if len(data.shape) == 2 else "with the right order"
            raise ProblemError(
                f"{data.label} seems transposed: its columns, not its rows, have the equal sums "
                f"of projections. Give --axes {swapped}, or --axes {order} if it is not."
            )
        is_assumed = scan.fields is None and not self.line_integrals
        if is_assumed and not detector.looks_like_line_integrals(sinogram):
            raise _no_flat_field(f"{data.label} may hold counts")
        if not has_angles and sinograms.turns_fully(sinogram):
            raise ProblemError(
                f"{data.label} has no angles, and moves as in a full turn rather than the usual "
                "half. Give --angles 0:360, or whatever they are."
            )


def _require_projections(data: scans.Stored, sinogram: Array) -> None:
    """Refuses a stack whose middle page is far more like a sinogram than the supposed one is."""
    page = data.read((data.shape[0] // 2, slice(None), slice(None)))
    for order, other in (("y:theta:x", page), ("y:x:theta", page.T)):
        if detector.is_likelier_sinogram(other, sinogram):
            raise ProblemError(
                f"{data.label} seems to be a stack of sinograms, not of projections. "
                f"Give --axes {order}, or --axes theta:y:x if it is not."
            )


def _no_flat_field(reason: str) -> ProblemError:
    return ProblemError(
        f"{reason}, and there is no flat field. Give --flat FILE, --flat COUNTS for an even beam "
        "(1 for transmissions), or --line-integrals if they are those already."
    )


class _Angles(SourceType):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        parts = value.split(":")
        if len(parts) == 1 or os.path.exists(parts[0]) or os.path.exists(value):
            return super().convert(value, param, ctx)
        span = tuple(click.FLOAT.convert(part, param, ctx) for part in parts)
        if len(span) > 3 or not np.isfinite(span).all() or min(span[2:], default=1) < 1:
            self.fail("give FIRST:STOP, FIRST:LAST:COUNT or a file.", param, ctx)
        return span


scan_options = bundle(
    "given",
    ScanInput,
    [
        click.argument("source", metavar="SCAN", type=SourceType()),
        click.option("--flat", type=SourceType(), help="The open beam: frames, or a number."),
        click.option("--dark", type=SourceType(), help="With no beam: frames, or a number."),
        click.option("--line-integrals", is_flag=True, help="The readings are not counts."),
        click.option(
            "--angles",
            type=_Angles(),
            metavar="RANGE|FILE",
            help="Degrees: FIRST:STOP with STOP left out, FIRST:LAST:COUNT, or a file. "
            "By default the scan's own, or 0:180.",
        ),
        click.option("--radians", is_flag=True, help="The angles are in radians."),
        click.option(
            "--axes",
            type=click.Choice(scans.AXES),
            metavar="ORDER",
            help="The order of angle, row and column, if not theta:x or theta:y:x.",
        ),
        click.option(
            "--slice",
            "slices",
            metavar="ROW",
            help="The detector's row from 0, FIRST:STOP, or all. By default the middle one.",
        ),
        missing_option,
    ],
)
