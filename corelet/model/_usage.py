"""How much of a node an allocation holds."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import attrs

from corelet.model._job import TaskGroup
from corelet.model._task import Task

if TYPE_CHECKING:
    from corelet.model._alloc import TaskResources


@attrs.frozen(kw_only=True)
class Usage:
    cores: int  # Of all tasks, whatever their lifecycle.
    cpu_mhz: int  # What the cores stand for, and the peak of the shared tasks.
    memory_mb: int  # At the lifecycle's peak.
    disk_mb: int
    has_shared_task: bool


def usage_of(group: TaskGroup, resources: Mapping[str, "TaskResources"]) -> Usage:
    def shared_mhz(task: Task) -> int:
        return 0 if resources[task.name].cores else resources[task.name].cpu_mhz

    def memory_mb(task: Task) -> int:
        return resources[task.name].memory_mb + task.resources.secrets_mb

    pinned = [one for one in resources.values() if one.cores]
    return Usage(
        cores=sum(one.cores for one in pinned),
        # A reserved core is of no use to others even while its task is not running.
        cpu_mhz=sum(one.cpu_mhz for one in pinned) + _peak(group, shared_mhz),
        memory_mb=_peak(group, memory_mb),
        disk_mb=group.ephemeral_disk.size_mb,
        has_shared_task=len(pinned) < len(resources),
    )


def _peak(group: TaskGroup, amount: Callable[[Task], int]) -> int:
    throughout = 0
    phases = Counter[str]()
    for task in group.tasks:
        if task.lifecycle is None or task.lifecycle.hook == "poststart":
            phases["main"] += amount(task)
        elif task.lifecycle.hook == "prestart" and task.lifecycle.sidecar:
            throughout += amount(task)
        else:
            phases[task.lifecycle.hook] += amount(task)
    return throughout + max(phases.values(), default=0)
