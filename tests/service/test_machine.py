"""The defaults under a control group's limits, as the kernel's files state them."""

import os

import psutil
import pytest

from lsqfront_server import machine

CORES, MEMORY = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
LIMITED, FREE = (1, 1 << 28), (CORES, MEMORY)
V2 = "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 1 0:27 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 1 0:28 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)
IN_V1 = "5:cpuset:/other\n4:memory:/slurm/job\n2:cpu,cpuacct:/slurm/job\n0::/\n"


def v2(group, quota=50_000, memory=1 << 28):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": memory}


def v1(group, quota=100_000, memory=1 << 28):
    return {
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100_000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


CASES = {
    "container": ("0::/\n", V2, v2("."), LIMITED),
    "own group": ("0::/a/b\n", V2, v2("a/b") | v2("a", 10**7, 1 << 29), LIMITED),
    "parent": ("0::/a/b:c/d\n", V2, v2("a") | v2("a/b:c/d", "max", "max"), LIMITED),
    "sibling": ("0::/a/b\n", V2, v2("a/c") | v2("a/b", "max", "max"), FREE),
    "throttled": ("0::/a\n", V2, {"a/memory.high": 1 << 28}, (CORES, 1 << 28)),
    "no list of mounts": ("0::/a/b\n", "", v2("a"), LIMITED),
    "v1 parent": (IN_V1, V1.format("/"), v1("slurm") | v1("slurm/job", -1, 2**63 - 4096), LIMITED),
    "v1 container": (IN_V1, V1.format("/slurm/job"), v1("."), LIMITED),
    "escaped": ("0::/a\\x2db\n", V2.replace(" / ", " /a\\134x2db "), v2("."), LIMITED),
    "v1 other group": (IN_V1, V1.format("/"), v1("other"), FREE),
    "no groups": ("", "", {}, FREE),
}


@pytest.mark.parametrize("case", CASES)
def test_a_limit_on_the_group_or_a_parent_lowers_the_defaults(tmp_path, case):
    groups, mounts, limits, expected = CASES[case]
    files = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.cores(tmp_path), machine.memory_bytes(tmp_path)) == expected
