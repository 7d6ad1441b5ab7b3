"""What a command prints: a few lines for a person, or one JSON object."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
import numpy as np

from lsqfront.solution import Explanation, MethodReason, Solution
from lsqfront.tradeoff.front import Front
from lsqfront.tradeoff.summary import messages, paragraphs

SHOWN_ROWS = 60


def show(
    solution: Solution | None,
    front: Front | None,
    details: Mapping[str, Any],
    as_json: bool,
    suggests_rule: bool = False,
) -> None:
    """`details` are the command's own facts: values, arrays, sentences, or records by name."""
    if as_json:
        record = {} if solution is None else json_record(solution)
        if front is not None:
            record["points"] = [json_record(point) for point in front.points]
            record["knee"] = None if front.knee is None else json_record(front.knee)
            record["knee_reason"] = front.knee_reason
            record["messages"] = messages(front)
        click.echo(json.dumps(_plain(record | dict(details)), allow_nan=False))
        return
    auto = "--choose auto" if suggests_rule else None
    blocks = [] if front is None else [_front_lines(front), iter(paragraphs(front, auto))]
    blocks += [] if solution is None else [_solution_lines(solution)]
    blocks += [_detail_lines(details)] if details else []
    click.echo("\n\n".join("\n".join(map(_printable, lines)) for lines in blocks))


def show_explanation(explanation: Explanation, as_json: bool) -> None:
    click.echo(json.dumps({"methods": _reasons(explanation)}) if as_json else str(explanation))


def json_record(solution: Solution) -> dict[str, Any]:
    fields = ("method", "error", "message", "weights", "costs")
    record = {"status": solution.status.name} | {name: getattr(solution, name) for name in fields}
    record["attempts"] = _reasons(solution.attempts)
    return record | ({"conflicts": solution.conflicts} if solution.conflicts else {})


def multiplier_details(solution: Solution | None, as_json: bool) -> dict[str, Any]:
    """Every multiplier for a program, and a line for each constraint for a person."""
    if solution is None or not solution.multipliers:
        return {}
    if as_json:
        return {"multipliers": solution.multipliers}
    lines = {
        name: {
            "multipliers": z.size,
            "not_zero": np.count_nonzero(z),
            "largest": z.flat[abs(z).argmax()] if z.size else 0.0,
        }
        for name, z in solution.multipliers.items()
    }
    return {"constraint": lines}


def _reasons(methods: Sequence[MethodReason]) -> list[dict[str, str]]:
    return [entry._asdict() for entry in methods]


def _plain(value: Any) -> Any:
    """JSON has no complex numbers, infinity or NaN."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        if np.iscomplexobj(value):
            return _plain({"real": value.real, "imaginary": value.imag})
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _solution_lines(solution: Solution) -> Iterator[str]:
    yield f"{solution.status.name} by {solution.method}, estimated error {solution.error:.1e}"
    if solution.message and solution.status.ok:
        yield solution.message
    rows = [[name, solution.weights.get(name), cost] for name, cost in solution.costs.items()]
    if not all(map(math.isnan, solution.costs.values())):
        yield from _aligned(["term", "weight", "cost"], rows)


def _front_lines(front: Front) -> Iterator[str]:
    points = list(front.points)
    swept = [name for name, values in front.weights.items() if len(set(values)) > 1]
    header = [*(f"weight of {name}" for name in swept), *front.costs, "status"]
    step = max(math.ceil(len(points) / SHOWN_ROWS), 1)
    rows = [
        [*(p.weights[name] for name in swept), *map(p.costs.get, front.costs), p.status.name]
        for p in points[::step]
    ]
    yield from _aligned(header, rows)
    if step > 1:
        yield f"({len(rows)} of {len(points)} points; --curve FILE.csv writes them all)"
    if front.knee is None:
        yield "No knee."
    else:
        yield "Knee at " + ", ".join(f"{name} = {front.knee.weights[name]:.6g}" for name in swept)


def _detail_lines(details: Mapping[str, Any]) -> Iterator[str]:
    for key, value in details.items():
        label = key.replace("_", " ")
        if isinstance(value, Mapping):
            fields = [field.replace("_", " ") for field in next(iter(value.values()))]
            rows = [[name, *record.values()] for name, record in value.items()]
            yield from _aligned([label, *fields], rows, digits=10)
        elif isinstance(value, list):
            yield from value
        elif isinstance(value, np.ndarray):
            text = np.array2string(value, precision=10, threshold=SHOWN_ROWS, max_line_width=100)
            yield from f"{label}:\n{text}".splitlines()
        else:
            yield f"{label}: {_cell(value, 10)}"


def _aligned(header: list[str], rows: Sequence[list[Any]], digits: int = 6) -> Iterator[str]:
    table = [header, *([_cell(value, digits) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _cell(value: Any, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _printable(line: str) -> str:
    """A name from a file must not send the terminal control codes."""
    return "".join(character if character.isprintable() else " " for character in line)
