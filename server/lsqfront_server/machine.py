"""The cores and memory that this process may use: the machine's, or less under a control group."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")


def cores(root: Path = ROOT) -> int:
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _groups(root, "cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():
                counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def memory_bytes(root: Path = ROOT) -> int:
    # Above memory.high a process is not killed, but it is slowed almost to a halt.
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    words = (word for group in _groups(root, "memory") for word in _words(group, *names))
    return min([int(psutil.virtual_memory().total), *map(int, filter(str.isdecimal, words))])


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its parents, in versions 1 and 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = PurePosixPath(path)
        for top, folder in _mounts(root, controller if controllers else None):
            for group in (own, *own.parents):
                if group.is_relative_to(top):
                    yield root / folder.lstrip("/") / group.relative_to(top)


def _mounts(root: Path, controller: str | None) -> list[tuple[str, str]]:
    """The group at the top of each mount, and its folder. A container may see only its own."""
    mounts = []
    for line in _text(root / "proc/self/mountinfo").splitlines():
        place, _, source = (part.split() for part in line.partition(" - "))
        is_v1 = source[0] == "cgroup" and controller in source[-1].split(",")
        if is_v1 or (source[0] == "cgroup2" and controller is None):
            mounts.append((_unescaped(place[3]), _unescaped(place[4])))
    return mounts or [("/", f"/sys/fs/cgroup/{controller or ''}")]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(group / name).split()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
