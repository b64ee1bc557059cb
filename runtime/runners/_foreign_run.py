"""Finds a started task whose driver chooses its cgroup, and has the cpu manager take it on."""

import contextlib
from typing import Any

import trio

from corelet.cgroupslib import CpuSet, TaskCgroup
from corelet.drivers import DriverError, TaskRun
from corelet.runtime.cores._manager import CpuManager
from corelet.runtime.plugins._loaded import LoadedDriver

_EXIT_NEWS_S = 10.0  # How long an engine may take to notice that a task has ended.


async def locate_run(
    cores: CpuManager, driver: LoadedDriver, run: TaskRun[Any], pid: int | None, born_on: CpuSet
) -> TaskCgroup:
    """Give the run's cgroup with its `foreign` place, which stays unknown if the task has ended."""
    cgroup = cores.current(run.cgroup)
    is_unknown = cgroup.foreign and cgroup.foreign.kind == "unknown"
    if is_unknown and (pid or not await _has_ended(driver, run)):
        cgroup = await cores.locate(cgroup, pid or None, born_on)
    assert cgroup.foreign
    driver.levels.note(cgroup.foreign)
    return cgroup


async def _has_ended(driver: LoadedDriver, run: TaskRun[Any]) -> bool:
    with trio.move_on_after(_EXIT_NEWS_S), contextlib.suppress(DriverError):
        await driver.wait(run)
        return True
    return False
