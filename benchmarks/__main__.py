"""Runs the benchmarks and prints their table: `./run bench [AREA[:CASE] ...]`."""

import importlib
import pkgutil
import sys
import traceback

import benchmarks
import lsqfront as lf
from lsqfront.launch import running_server

HEADER = """\
| Work | Peer | Ours, s | Peer, s | Ratio | Goal | Errors: ours, peer's | Note |
|---|---|--:|--:|--:|--:|---|---|"""
FIRST = ["images", "sparse", "dynamics"]


def formatted(row):
    ratio = row.peer_seconds / row.ours_seconds
    goal = (
        ""
        if row.must is None
        else f"{round(row.must, 2):,g}×{'' if ratio >= row.must else ' **missed**'}"
    )
    errors = ", ".join("–" if e is None else f"{e:.0e}" for e in (row.ours_error, row.peer_error))
    times = [f"{s:.3g}" if s < 1000 else f"{s:.0f}" for s in (row.ours_seconds, row.peer_seconds)]
    shown = f"{ratio:.3g}×" if ratio < 1000 else f"{ratio:,.0f}×"
    return f"| {' | '.join([row.work, row.peer, *times, shown, goal, errors, row.note])} |"


def chosen_cases(arguments):
    found = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    areas = FIRST + sorted(found - {*FIRST, "__main__"})
    for argument in arguments or areas:
        area, _, name = argument.partition(":")
        if area not in areas:
            sys.exit(f"No benchmarks for {area!r}. The areas are {', '.join(areas)}.")
        cases = getattr(importlib.import_module(f"benchmarks.{area}"), "CASES", {})
        if name and name not in cases:
            sys.exit(f"No case {name!r} in {area}. Its cases are {', '.join(cases)}.")
        yield from ([cases[name]] if name else cases.values())


def main(arguments):
    cases, failed = list(chosen_cases(arguments)), False
    print(HEADER, flush=True)
    for case in cases:
        # A server for each case, so that none finds a cache or memory left by another.
        with running_server("--workers", "1") as address, lf.connect(address) as solver:
            try:
                for row in case(solver):
                    print(formatted(row), flush=True)
            except Exception:
                traceback.print_exc()
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
