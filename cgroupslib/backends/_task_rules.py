"""The checks and conversions that every backend applies to a task."""

import re
from pathlib import Path

from corelet.cgroupslib._findings import Shortfall
from corelet.cgroupslib._partitions import CgroupError, Limits, Split, TaskCgroup, allowed_cpus

_MIB = 1024 * 1024


def borrow_beside(share: Path) -> Path:
    """Where `borrow` is, or would be, in the tree that has this `share`."""
    return share.with_name("borrow".join(share.name.rsplit("share", 1)))


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.]{0,159}", name):
        raise CgroupError(
            f"cannot name a cgroup {name[:200]!r}: use up to 160 letters, digits, `_` and `.`, "
            "with no `.` first"
        )


def check_fits(task: TaskCgroup, split: Split) -> None:
    if not allowed_cpus(task, split):
        raise CgroupError(
            f"cannot start shared task {task.name}: every cpu is reserved. "
            "Stop a job that holds cores."
        )
    if not task.reserved <= split.reserve:
        raise CgroupError(
            f"cannot start task {task.name}: cpus {task.reserved - split.reserve} are not reserved"
        )


def memory_limits(limits: Limits) -> tuple[int | None, int | None]:
    """The soft and the hard limit in bytes, where there is one."""
    memory = limits.memory_mb * _MIB or None
    if limits.memory_max_mb == 0:
        return None, memory
    return memory, limits.memory_max_mb * _MIB if limits.memory_max_mb > 0 else None


def missing_controller(name: str, cause: str) -> Shortfall:
    loss = {
        "cpu": "Cpu weights are not enforced",
        "cpuacct": "Cpu time is not measured",
        "memory": "Memory limits are not enforced",
        "pids": "A task may start any number of processes",
    }
    cause = f"the {name} controller is not available: {cause}"
    return Shortfall("no-controller", cause, cost=loss[name], controller=name)
