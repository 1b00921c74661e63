"""Measure the cores and memory that this process may use, within any container's limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unembed.errors import UnembedError
from unembed.systems import system

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroup_values(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each control group above this process that sets them all."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers == "" or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for folder in (_CGROUPS / controllers / part for part in (group, *group.parents)):
                    with suppress(OSError, ValueError):  # "max" is no limit
                        yield [int(word) for name in names for word in (folder / name).read_text().split()]


def usable_cores() -> int:
    """Count the physical cores within the CPU affinity and any container's quota."""
    quotas = [*_cgroup_values("cpu", "cpu.max"), *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([system.cores()] + [max(1, q // period) for q, period in quotas if q > 0])


def free_memory() -> int:
    import psutil

    limits = [*_cgroup_values("memory", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available] + [max(0, limit - used) for (limit,) in limits]))


def require_memory(size: int, what: str, free: int | None = None) -> None:
    free = free_memory() if free is None else free
    if size > free:
        raise UnembedError(
            f"{what} needs {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            "Free some, or use a smaller model or input."
        )


_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def format_bytes(count: int) -> str:
    """Format a size to three significant figures, or two where rounding has reached the next unit."""
    rounded = float(f"{count:.3g}")
    unit, scale = next((pair for pair in _UNITS if rounded >= pair[1]), _UNITS[-1])
    return f"1.0 {unit}" if rounded == scale else f"{rounded / scale:g} {unit}"
