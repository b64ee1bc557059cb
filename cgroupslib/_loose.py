"""Tasks with no cgroup, beside those that have one.

A task is *loose* if its engine cannot enter our cgroups, or if it was started while corelet had
none. The tree knows nothing of it, so it is looked after as at the `affinity` level.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import attrs

from corelet.cgroupslib._affinity import AffinityPartitions
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._partitions import Level, Limits, Partitions, Split, TaskCgroup, Usage


def with_loose_tasks(partitions: Partitions) -> Partitions:
    return partitions if partitions.backend == "affinity" else _Mixed(partitions)


@attrs.frozen
class _Mixed:
    _tree: Partitions

    @property
    def _loose(self) -> Partitions:
        return AffinityPartitions(self.usable)

    def _holder(self, task: TaskCgroup) -> Partitions:
        return self._tree if task.path else self._loose

    @property
    def backend(self) -> Literal["v1", "v2", "systemd", "affinity"]:
        return self._tree.backend

    @property
    def level(self) -> Level:
        return self._tree.level

    @property
    def must_leave_a_cpu(self) -> bool:
        return self._tree.must_leave_a_cpu

    @property
    def trees(self) -> tuple[Path, ...]:
        return self._tree.trees

    @property
    def usable(self) -> CpuSet:
        return self._tree.usable

    @property
    def shortfalls(self) -> tuple[str, ...]:
        return self._tree.shortfalls

    def apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        self._tree.apply(split, tasks)
        if loose := [task for task in tasks if not task.path]:
            self._loose.apply(split, loose)

    def audit(self, split: Split, tasks: Sequence[TaskCgroup]) -> list[str]:
        found = self._tree.audit(split, tasks)
        loose = [task for task in tasks if not task.path]
        return found + self._loose.audit(split, loose) if loose else found

    def resize(self, usable: CpuSet) -> None:
        self._tree.resize(usable)

    def widen(self, task: TaskCgroup) -> None:
        self._holder(task).widen(task)

    def plan(self, name: str, *, reserved: CpuSet, preferred: CpuSet) -> TaskCgroup:
        return self._tree.plan(name, reserved=reserved, preferred=preferred)

    def create(self, task: TaskCgroup, limits: Limits, split: Split) -> None:
        self._holder(task).create(task, limits, split)

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:
        self._holder(task).create_child(task, name, split)

    def remove(self, task: TaskCgroup) -> None:
        self._holder(task).remove(task)

    def existing(self) -> list[TaskCgroup]:
        return self._tree.existing()

    def pids(self, task: TaskCgroup) -> list[int]:
        return self._holder(task).pids(task)

    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None:
        self._holder(task).kill(task, timeout_s=timeout_s)

    def oom_kills(self, task: TaskCgroup) -> int:
        return self._holder(task).oom_kills(task)

    def usage(self, task: TaskCgroup) -> Usage:
        return self._holder(task).usage(task)

    def tear_down(self) -> None:
        self._tree.tear_down()
