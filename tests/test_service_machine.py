"""The server's defaults under a container's quotas, as the kernel's files state them."""

import os

import psutil
import pytest

from lsqfront_server.service import machine

CORES, MEMORY = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
V1 = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", "memory/memory.limit_in_bytes"
V2 = "cpu.max", "memory.max"


@pytest.mark.parametrize(
    ("names", "contents", "expected"),
    [
        (V2, ["50000 100000", 1 << 28], (1, 1 << 28)),
        (V2, ["max 100000", "max"], (CORES, MEMORY)),
        (V1, [100_000, 100_000, 1 << 28], (1, 1 << 28)),
        (V1, [-1, 100_000, 9223372036854771712], (CORES, MEMORY)),
        ((), [], (CORES, MEMORY)),
    ],
)
def test_a_quota_lowers_the_defaults(tmp_path, names, contents, expected):
    for name, content in zip(names, contents, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (machine.cores(tmp_path), machine.memory_bytes(tmp_path)) == expected
