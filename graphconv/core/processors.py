"""How many threads this process can keep busy, and whether they have matrix units."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_threads() -> int:
    """The processors of its affinity mask, or fewer under a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min((allowed, *_quotas(Path("/"))))


@functools.cache
def has_amx() -> bool:
    """For bfloat16. Only Linux is asked."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "amx_bf16" in next((line for line in lines if line.startswith("flags")), "").split()
    return False


@functools.cache
def _quotas(root: Path) -> tuple[int, ...]:
    """In processors, of the process's cgroups and of those above them."""
    quotas = []
    for folder in _cgroups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroups 2 and 1
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return tuple(quotas)


def _cgroups(root: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))
