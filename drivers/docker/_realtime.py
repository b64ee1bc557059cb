"""Gives a started container its real-time priority, since the engine has no such setting."""

import contextlib
import os
from pathlib import Path

import trio

from corelet.drivers import DriverError
from corelet.drivers.docker._config import DockerRun

# A thread born during a pass may have the old priority, so passes repeat until one finds none.
_MAX_PASSES = 16


async def make_realtime(run: DockerRun) -> None:
    if run.limits.realtime_policy:
        await trio.to_thread.run_sync(_set_every_thread, run)


def _set_every_thread(run: DockerRun) -> None:
    policy = os.SCHED_FIFO if run.limits.realtime_policy == "fifo" else os.SCHED_RR
    seen: set[int] = set()
    for _ in range(_MAX_PASSES):
        if not (new := _threads_in(Path(run.cgroup.directories[0])) - seen):
            return
        seen |= new
        for thread in new:
            try:
                if os.sched_getscheduler(thread) == os.SCHED_OTHER:  # Or it has chosen its own.
                    os.sched_setscheduler(
                        thread, policy, os.sched_param(run.limits.realtime_priority)
                    )
            except ProcessLookupError:
                continue
            except OSError as error:
                raise DriverError(
                    f"cannot give the task real-time priority: {error.strerror}. The agent needs "
                    "the capability sys_nice, and a kernel with no real-time budgets by cgroup."
                ) from None


def _threads_in(cgroup: Path) -> set[int]:
    threads: set[int] = set()
    for folder, _, names in os.walk(cgroup):
        with contextlib.suppress(OSError):  # The container has ended.
            listing = Path(folder, "tasks" if "tasks" in names else "cgroup.threads")
            threads.update(map(int, listing.read_text().split()))
    return threads
