"""Rows as a Markdown table, and its place on the benchmark page."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADER = """\
| Work | Peer | Ours, s | Peer, s | Ratio | Goal | Errors: ours, peer's | Note |
|---|---|--:|--:|--:|--:|---|---|"""


def formatted(row):
    ratio, goal = row.peer_seconds / row.ours_seconds, ""
    if row.must is not None:
        goal = f"{round(row.must, 2):,g}×{'' if ratio >= row.must else ' **missed**'}"
    errors = ", ".join("–" if e is None else f"{e:.0e}" for e in (row.ours_error, row.peer_error))
    times = [_figure(row.ours_seconds), _figure(row.peer_seconds), f"{_figure(ratio)}×"]
    return f"| {' | '.join([row.work, row.peer, *times, goal, errors, row.note])} |"


def record(area, rows):
    """Replaces the table that follows the area's command on the page."""
    page = PAGE.read_text(encoding="utf-8")
    old = re.search(rf"^`\./run bench {area}`.*?^((?:\|[^\n]*\n)+)", page, re.MULTILINE | re.DOTALL)
    if old is None:
        raise SystemExit(f"{PAGE} needs a section with `./run bench {area}` and a table.")
    table = "\n".join([HEADER, *map(formatted, rows), ""])
    PAGE.write_text(page[: old.start(1)] + table + page[old.end(1) :], encoding="utf-8")


def _figure(value):
    return f"{value:.3g}" if value < 999.5 else f"{value:,.0f}"
