"""Feeds seeded mutations of valid inputs to a parser, under caps on memory and time.

An input may be accepted or refused with a `ProblemError`. Anything else is a finding.
"""

from __future__ import annotations

import faulthandler
import resource
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, Protocol

import psutil

from lsqfront.errors import ProblemError

MEMORY_BYTES = 1 << 30
"""Address space beyond what the imports took."""
JOB_BYTES = 32 << 20
"""The memory for one job that the parsers are told to keep to."""
INPUT_SECONDS = 2.0
"""Processor time, so that a busy machine makes no findings."""
HANG_SECONDS = 120
"""For a thousand inputs. It ends a hang in compiled code, which no signal handler can."""


class Target(Protocol):
    def mutated(self, random: Random) -> Any: ...

    def feed(self, given: Any) -> bool:
        """False where the input was too broken to get past the outer syntax."""


class TooSlow(BaseException):
    """No `except Exception` in a parser can swallow it."""


def run(name: str, target: Target, count: int, seed: int) -> list[str]:
    """Prints the figures, and returns a finding for each place that failed. Caps this process."""
    _cap_this_process()
    random, began, slowest = Random(seed), time.process_time(), 0.0
    outcomes: Counter[str] = Counter()
    findings: dict[str, str] = {}
    seen: set[int] = set()
    while len(seen) < count:
        if hash(given := target.mutated(random)) in seen:
            continue
        if len(seen) % 1000 == 0:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        seen.add(hash(given))
        started = time.thread_time()
        outcomes[_outcome(target.feed, given, findings)] += 1
        slowest = max(slowest, time.thread_time() - started)
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{name}: {count} distinct inputs in {time.process_time() - began:.0f} s, "
        f"the slowest {slowest:.2f} s;",
        ", ".join(f"{number} {outcome}" for outcome, number in sorted(outcomes.items())),
    )
    return [f"{name}: {place}: {finding}" for place, finding in findings.items()]


def _outcome(feed: Callable[[Any], bool], given: Any, findings: dict[str, str]) -> str:
    signal.setitimer(signal.ITIMER_PROF, INPUT_SECONDS)
    try:
        return "accepted" if feed(given) else "unparsable"
    except ProblemError:
        return "refused"
    except (Exception, TooSlow) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        place = f"{type(error).__name__} at {ours.filename}:{ours.lineno}"
        finding = f"{error}\n    {given!r}"
        findings[place] = min(findings.get(place, finding), finding, key=len)
        return "failed"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _cap_this_process() -> None:
    def interrupt(*_: Any) -> None:
        raise TooSlow

    signal.signal(signal.SIGPROF, interrupt)
    cap = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
