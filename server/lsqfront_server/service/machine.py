"""The cores and memory that a server may use: the machine's, or less under a container's quota."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

import psutil

CONTROL_GROUP = Path("/sys/fs/cgroup")
"""In a container, this holds its own limits. The files have two layouts, versions 2 and 1."""


def cores(group: Path = CONTROL_GROUP) -> int:
    present = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    match _words(group, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period] if quota.isdecimal():
            return min(present, math.ceil(int(quota) / int(period)))
    return present


def memory_bytes(group: Path = CONTROL_GROUP) -> int:
    limits = filter(str.isdecimal, _words(group, "memory.max", "memory/memory.limit_in_bytes"))
    return min([int(psutil.virtual_memory().total), *map(int, limits)])


def _words(group: Path, *names: str) -> list[str]:
    files = (group / name for name in names)
    return [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
