"""Combines several backends into one `Partitions`, each with some of the tasks."""

import abc
from collections.abc import Container, Sequence
from operator import attrgetter

from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._findings import Drift
from corelet.cgroupslib._partitions import Limits, Partitions, Split, TaskCgroup, TaskLimits, Usage
from corelet.cgroupslib.backends._affinity import AffinityPartitions


class CompositePartitions(abc.ABC):
    """Sends a call about one task to the backend that has it, and any other to the main one."""

    backend = property(attrgetter("_main.backend"))
    level = property(attrgetter("_main.level"))
    must_leave_a_cpu = property(attrgetter("_main.must_leave_a_cpu"))
    trees = property(attrgetter("_main.trees"))
    parents = property(attrgetter("_main.parents"))
    usable = property(attrgetter("_main.usable"))
    shortfalls = property(attrgetter("_main.shortfalls"))

    def __init__(self, main: Partitions) -> None:
        self._main = main

    @abc.abstractmethod
    def _backend_of(self, task: TaskCgroup) -> Partitions: ...

    def resize(self, usable: CpuSet) -> None:
        self._main.resize(usable)

    def widen(self, task: TaskCgroup) -> None:
        self._backend_of(task).widen(task)

    def plan(self, name: str, *, reserved: CpuSet, preferred: CpuSet) -> TaskCgroup:
        return self._main.plan(name, reserved=reserved, preferred=preferred)

    def prepare_lending(self, task: TaskCgroup, split: Split) -> str:
        return self._backend_of(task).prepare_lending(task, split)

    def as_borrower(self, task: TaskCgroup) -> TaskCgroup:
        return self._backend_of(task).as_borrower(task)

    def create(self, task: TaskCgroup, limits: Limits, split: Split) -> None:
        self._backend_of(task).create(task, limits, split)

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:
        self._backend_of(task).create_child(task, name, split)

    def set_limits(self, task: TaskCgroup, limits: Limits) -> None:
        self._backend_of(task).set_limits(task, limits)

    def remove(self, task: TaskCgroup) -> None:
        self._backend_of(task).remove(task)

    def existing(self, but: Container[str] = ()) -> list[TaskCgroup]:
        return self._main.existing(but)

    def pids(self, task: TaskCgroup) -> list[int]:
        return self._backend_of(task).pids(task)

    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None:
        self._backend_of(task).kill(task, timeout_s=timeout_s)

    def oom_kills(self, task: TaskCgroup) -> int:
        return self._backend_of(task).oom_kills(task)

    def usage(self, task: TaskCgroup) -> Usage:
        return self._backend_of(task).usage(task)

    def tear_down(self) -> None:
        self._main.tear_down()


def with_affinity_only_tasks(partitions: Partitions) -> Partitions:
    """Also manage tasks with no cgroup, such as those whose engine cannot enter ours."""
    return partitions if partitions.backend == "affinity" else _WithAffinityOnlyTasks(partitions)


class _WithAffinityOnlyTasks(CompositePartitions):
    def _backend_of(self, task: TaskCgroup) -> Partitions:
        return self._main if task.path else AffinityPartitions(self.usable)

    def apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        self._main.apply(split, tasks)
        AffinityPartitions(self.usable).apply(split, [task for task in tasks if not task.path])

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        found = self._main.audit(split, tasks, limits)
        without_cgroup = [task for task in tasks if not task.path]
        return found + AffinityPartitions(self.usable).audit(split, without_cgroup, limits)
