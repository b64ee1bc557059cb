"""Admits a task that asks for real-time priority or huge pages. Its cgroup and driver do the rest.

On a lone host placement has checked the same. Nomad's servers know of neither.
"""

from collections import Counter

import attrs

from corelet.hooks._interface import HookError, RunningTask, TaskHook, TaskSetup
from corelet.model import (
    NO_CGROUP_ATTRIBUTE,
    Allocation,
    Task,
    huge_pages_of,
    realtime_of,
    task_level,
    why_no_huge_pages,
    why_no_realtime,
)


@attrs.frozen
class Tuning(TaskHook):
    """Checks the operator's consent, and counts the huge pages of the runs on this node."""

    _held: dict[tuple[str, str], Counter[str]] = attrs.Factory(dict)  # By allocation and task.

    async def prestart(self, setup: TaskSetup) -> TaskSetup:
        task, node = setup.task, setup.node
        if why := why_no_realtime(task, node.max_realtime_priority):
            raise HookError(why)
        pages, key = huge_pages_of([task]), (setup.parent.alloc.id, task.name)
        driver = node.drivers.get(task.driver)
        no_cgroup = driver.attributes.get(NO_CGROUP_ATTRIBUTE, "") if driver else ""
        level = task_level(node.attributes.get("corelet.isolation", ""), no_cgroup)
        if (pages or realtime_of(task).policy) and level == "affinity":
            raise HookError(
                "cannot give the task real-time priority or huge pages: it has no cgroup to keep "
                "it to its own. `corelet doctor` gives the fix."
            )
        for size, wanted in pages.items():
            held = sum(others[size] for other, others in self._held.items() if other != key)
            if why := why_no_huge_pages(size, wanted, node.huge_pages.get(size), held):
                raise HookError(why, recoverable=wanted <= node.huge_pages.get(size, 0))
        if pages:
            self._held[key] = pages
        return setup

    async def poststart(self, running: RunningTask) -> None:
        if pages := huge_pages_of([running.task]):  # An adopted run has had no `prestart` here.
            self._held[running.parent.alloc.id, running.task.name] = pages

    async def exited(self, alloc: Allocation, task: Task) -> None:
        self._held.pop((alloc.id, task.name), None)
