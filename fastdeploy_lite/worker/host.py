"""The cores and memory that this process may use, within its container's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _groups_with(limit_file: str) -> Iterator[tuple[Path, list[str]]]:
    """This process's cgroup (v2) and its ancestors, where they set this limit."""
    own = Path(MEMBERSHIP.read_text().rpartition("0::/")[2].strip())
    for group in (own, *own.parents):
        path = CGROUPS / group / limit_file
        if path.exists() and (fields := path.read_text().split())[0] != "max":
            yield path.parent, fields


def usable_cores() -> int:
    """One for each physical core: two threads on a core share its multipliers."""
    counts = [len(os.sched_getaffinity(0))]
    counts.append(psutil.cpu_count(logical=False) or counts[0])
    counts += (int(quota) // int(period) for _, (quota, period) in _groups_with("cpu.max"))
    return max(1, min(counts))


def free_memory() -> int:
    sizes = [psutil.virtual_memory().available]
    for group, (limit,) in _groups_with("memory.max"):
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        # Cached files, the checkpoint among them, give way when memory is needed.
        sizes.append(int(limit) - int(usage["anon"]) - int(usage["shmem"]))
    return max(0, min(sizes))
