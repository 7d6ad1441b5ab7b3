"""Runs the benchmarks and prints their table."""

import argparse
import importlib
import pkgutil
import sys
import traceback

import benchmarks
import lsqfront as lf
from benchmarks import table
from lsqfront.launch import running_server

FIRST = ["images", "sparse", "dynamics"]


def cases_of(area):
    return getattr(importlib.import_module(f"benchmarks.{area}"), "CASES", {})


def chosen_cases(choices):
    """Each choice, with its cases."""
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    areas = FIRST + sorted(modules - {*FIRST, "__main__"})
    for choice in choices or filter(cases_of, areas):
        area, _, name = choice.partition(":")
        if area not in areas or not (cases := cases_of(area)):
            known = ", ".join(filter(cases_of, areas))
            sys.exit(f"No benchmarks for {area!r}. The areas are {known}.")
        if name and name not in cases:
            sys.exit(f"No case {name!r} in {area}. Its cases are {', '.join(cases)}.")
        yield choice, [cases[name]] if name else cases.values()


def measured(cases):
    for case in cases:
        # A server for each case, so that none finds a cache or memory left by another.
        with running_server("--workers", "1") as address, lf.connect(address) as solver:
            for row in case(solver):
                print(table.formatted(row), flush=True)
                yield row


def main():
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("choices", nargs="*", metavar="AREA[:CASE]", help="default: all areas")
    parser.add_argument("--record", action="store_true", help="update docs/benchmarks.md")
    arguments, failed = parser.parse_args(), False
    if arguments.record and any(":" in choice for choice in arguments.choices):
        parser.error("--record takes whole areas")
    chosen = list(chosen_cases(arguments.choices))
    print(table.HEADER, flush=True)
    for choice, cases in chosen:
        try:
            rows = list(measured(cases))
        except Exception:
            traceback.print_exc()
            failed = True
            continue
        if arguments.record:
            table.record(choice, rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
