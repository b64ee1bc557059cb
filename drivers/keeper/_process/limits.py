"""A task's ulimits and priority, which a forked child sets on itself."""

import contextlib
import os
import resource
from collections.abc import Mapping, Sequence

from .sandbox import attempting

Ulimits = Mapping[str, Sequence[int]]  # Soft and hard, by name.

_RLIMIT_LOCKS = 10  # Python has no name for it.


def _number(name: str) -> int:
    return _RLIMIT_LOCKS if name == "locks" else int(getattr(resource, f"RLIMIT_{name.upper()}"))


def raise_hard_limits(ulimits: Ulimits) -> None:
    """Do the part that needs privileges. A lower limit could still get in this process's way."""
    for name, (_, wanted) in ulimits.items():
        soft, hard = resource.getrlimit(_number(name))
        if hard != resource.RLIM_INFINITY and not 0 <= wanted <= hard:
            fix = "The agent needs the capability sys_resource, and nofile is within fs.nr_open"
            with attempting(f"raise the ulimit {name} above {hard}", fix):
                resource.setrlimit(_number(name), (soft, wanted))


def set_limits(ulimits: Ulimits) -> None:
    for name, (soft, hard) in ulimits.items():
        with attempting(f"set the ulimit {name}"):
            resource.setrlimit(_number(name), (soft, hard))


def become_realtime(policy: str, priority: int) -> None:
    """Take a priority that threads and children inherit. Each may go lower, and come back."""
    fix = (
        "The agent needs the capability sys_nice, and a kernel with no real-time budgets by cgroup"
    )
    with attempting("give the task real-time priority", fix):
        number = os.SCHED_FIFO if policy == "fifo" else os.SCHED_RR
        os.sched_setscheduler(0, number, os.sched_param(priority))
    with contextlib.suppress(ValueError):  # Without sys_resource, a thread can only go lower.
        resource.setrlimit(resource.RLIMIT_RTPRIO, (priority, priority))
