"""Keeps tasks on their cpus where their drivers have put them outside corelet's tree.

Moving such a task's processes does not hold, since its engine starts the next command in the old
cgroup. So that cgroup is adopted where it is, and given the cpus that the task's own has.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._cpuset import MAX_ID, CpuSet
from corelet.cgroupslib._findings import Drift
from corelet.cgroupslib._partitions import (
    CgroupError,
    Limits,
    Partitions,
    Split,
    TaskCgroup,
    TaskLimits,
    Usage,
    allowed_cpus,
)
from corelet.cgroupslib._processes import masks_of, set_mask
from corelet.cgroupslib.backends._composite import CompositePartitions
from corelet.cgroupslib.backends._systemd import _configure, systemd_is_init
from corelet.cgroupslib.backends._v1 import _set_with_new_children

_ANY_CPU = CpuSet.parse(f"0-{MAX_ID // 8}")
_UNIT_PROPERTIES = {"cpus": "AllowedCPUs", "mems": "AllowedMemoryNodes"}


def with_foreign_tasks(partitions: Partitions) -> Partitions:
    """Also manage tasks by their `TaskCgroup.foreign`. It needs affinity-only tasks too."""
    return _WithForeignTasks(partitions)


def place_foreign(task: TaskCgroup, split: Split) -> None:
    """Give a cgroup that has just been adopted its task's cpus and memory nodes, or raise."""
    if _is_adopted(task):
        _set_cpus(task, allowed_cpus(task, split))
        if task.mems:
            _set(task, "mems", task.mems)


class _WithForeignTasks(CompositePartitions):
    def _backend_of(self, task: TaskCgroup) -> Partitions:
        return self._main

    def apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        """Adopted cgroups lose cpus before anyone gains them, and gain them only afterwards."""
        adopted = [(task, allowed_cpus(task, split)) for task in tasks if _is_adopted(task)]
        for task, cpus in adopted:
            _set_cpus(task, _effective(_cpuset(task), "cpus") & cpus or cpus)
        self._main.apply(split, _with_pinned(tasks))
        for task, cpus in adopted:
            _set_cpus(task, cpus)

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        found = self._main.audit(split, _with_pinned(tasks), limits)
        for task in filter(_is_adopted, tasks):
            cpus = allowed_cpus(task, split)
            changes = _differences(task, "cpus", cpus)
            changes += _differences(task, "mems", task.mems) if task.mems else []
            if changes:
                place_foreign(task, split)
            found += [Drift(task.name, change) for change in changes + _recall_threads(task, cpus)]
        return found

    def prepare_lending(self, task: TaskCgroup, split: Split) -> str:
        if task.foreign:
            return "its driver chooses its cgroup, where corelet cannot set priorities"
        return self._main.prepare_lending(task, split)

    def widen(self, task: TaskCgroup) -> None:
        self._main.widen(_where_it_runs(task))

    def set_limits(self, task: TaskCgroup, limits: Limits) -> None:
        self._main.set_limits(task, limits)
        if _is_adopted(task) and (cgroups := files.subtree(_cpuset(task))):
            self._main.set_limits(_where_it_runs(task), limits)
            for child in cgroups[1:]:  # crun repeats the limit on the one child that it makes.
                if child.name == "container" and child.parent == cgroups[0]:
                    files.write_if_present(child / "memory.max", "max")

    def remove(self, task: TaskCgroup) -> None:
        """An adopted cgroup is its driver's to remove, but the task's cpus are held till then."""
        if _is_adopted(task) and (pids := self._main.pids(_where_it_runs(task))):
            raise CgroupError(f"cannot let go of {_cpuset(task)}: processes {pids[:10]} are in it")
        self._main.remove(task)

    def pids(self, task: TaskCgroup) -> list[int]:
        return self._main.pids(_where_it_runs(task))

    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None:
        self._main.kill(_where_it_runs(task), timeout_s=timeout_s)

    def oom_kills(self, task: TaskCgroup) -> int:
        return self._main.oom_kills(_where_it_runs(task))

    def usage(self, task: TaskCgroup) -> Usage:
        return self._main.usage(_where_it_runs(task))


def _is_adopted(task: TaskCgroup) -> bool:
    return task.foreign is not None and task.foreign.kind == "adopted"


def _is_pinned(task: TaskCgroup) -> bool:
    return task.foreign is not None and task.foreign.kind == "pinned" and bool(task.path)


def _with_pinned(tasks: Sequence[TaskCgroup]) -> list[TaskCgroup]:
    """A pinned task counts twice: for its empty cgroup, and for its processes."""
    return [*tasks, *(task.without_cgroup() for task in tasks if _is_pinned(task))]


def _where_it_runs(task: TaskCgroup) -> TaskCgroup:
    if task.foreign and _is_adopted(task):
        return attrs.evolve(task, path=task.foreign.path, directories=task.foreign.directories)
    return task.without_cgroup() if _is_pinned(task) else task


def _cpuset(task: TaskCgroup) -> Path:
    assert task.foreign
    return Path(task.foreign.directories[0])


def _is_v2(cgroup: Path) -> bool:
    return (cgroup / "cgroup.controllers").exists()


def _effective(cgroup: Path, what: str) -> CpuSet:
    """Empty if the cgroup is gone, or on v2 has no cpuset of its own."""
    name = f"cpuset.{what}.effective" if _is_v2(cgroup) else f"cpuset.effective_{what}"
    return files.read_cpus_if_present(cgroup / name)


def _differences(task: TaskCgroup, what: str, ids: CpuSet) -> list[str]:
    noun = "cpus" if what == "cpus" else "memory nodes"
    return [
        f"{cgroup} had {noun} {actual} instead of {ids or '(none)'}"
        for cgroup in files.subtree(_cpuset(task))
        if (actual := _effective(cgroup, what)) and actual != ids
    ]


def _set_cpus(task: TaskCgroup, cpus: CpuSet) -> None:
    if not cpus:
        if pids := files.pids_below(_cpuset(task)):
            raise CgroupError(
                f"cannot reserve every cpu: processes {pids[:10]} still run in {_cpuset(task)}"
            )
    elif _differences(task, "cpus", cpus):
        _set(task, "cpus", cpus)
        _recall_threads(task, cpus)


def _set(task: TaskCgroup, what: str, ids: CpuSet) -> None:
    """Write the cpus or memory nodes of the whole subtree, and read them back."""
    top, name = _cpuset(task), f"cpuset.{what}"
    try:
        if _is_v2(top):
            if top.suffix == ".scope" and systemd_is_init():  # Or a reload would undo the write.
                _configure(top, {_UNIT_PROPERTIES[what]: ids})
            for cgroup in files.subtree(top):
                if cgroup == top or files.read_if_present(cgroup / name):
                    files.write_if_present(cgroup / name, ids)
        else:  # A child must stay within its parent.
            for cgroup in files.subtree(top):
                with contextlib.suppress(files.GoneError):
                    files.write(cgroup / name, files.read_cpus(cgroup / name) | ids)
            for cgroup in reversed(files.subtree(top)):
                with contextlib.suppress(files.GoneError):
                    _set_with_new_children(cgroup, name, ids)
        if left := _differences(task, what, ids):
            raise CgroupError(f"cannot move task {task.name}: after the write, {left[0]}")
    except CgroupError:
        if files.pids_below(top):  # Otherwise it has just ended, and its engine is removing it.
            raise


def _recall_threads(task: TaskCgroup, cpus: CpuSet) -> list[str]:
    """Move each thread that was forked during a change, and kept the mask from before it."""
    name, found = "cgroup.threads" if _is_v2(_cpuset(task)) else "tasks", []
    for cgroup in files.subtree(_cpuset(task)):
        for thread, mask in masks_of(files.read_ids([cgroup / name])):
            if not mask <= cpus:
                set_mask(thread, _ANY_CPU)  # The kernel trims this to the cpuset.
                found.append(f"thread {thread} in {cgroup} had cpus {mask} instead of {cpus}")
    return found
