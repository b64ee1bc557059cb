"""The sides of a tree of cgroups, and the order in which cpus move between them.

PARENT/share/TASK/...      A *side* is the cgroup `share`, `reserve` or `borrow`. Below a task's
PARENT/reserve/TASK/...    cgroup there may be more, such as a container's, which others manage.
PARENT/borrow/TASK/...     This side has idle priority. It is made when a task lends or borrows.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._cpuset import MAX_ID, CpuSet
from corelet.cgroupslib._findings import Drift
from corelet.cgroupslib._partitions import (
    CgroupError,
    Split,
    TaskCgroup,
    allowed_cpus,
)
from corelet.cgroupslib._processes import masks_of, set_mask
from corelet.cgroupslib._topology import read_online_cpus
from corelet.cgroupslib.backends._task_rules import borrow_beside

# Each cgroup with the cpus that it should have, parents first.
Targets = list[tuple[Path, CpuSet]]

_ANY_CPU = CpuSet.parse(f"0-{MAX_ID // 8}")
_ATTEMPTS = 5  # A cgroup that an engine is still making can spoil a change.


def _with_retries(change: Callable[[], None]) -> None:
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(CgroupError):
            return change()
    return change()


class Sides(abc.ABC):
    """A cpu leaves one side, as read back, before it joins the other."""

    effective_file: ClassVar[str]
    threads_file: ClassVar[str]

    def __init__(self, top: Path, parent: Path) -> None:
        self._top = top  # Where the hierarchy with the cpuset controller is mounted.
        self._parent, self._share, self._reserve = self._sides(parent)
        self._borrow = borrow_beside(self._share)
        self._all_sides = (self._share, self._reserve, self._borrow)

    @abc.abstractmethod
    def _move(self, targets: Targets) -> None:
        """Give a side, which comes first, and all below it their cpus."""

    def _sides(self, parent: Path) -> tuple[Path, Path, Path]:
        """The cgroup above the sides, then `share` and `reserve`."""
        return parent, self._child(parent, "share"), self._child(parent, "reserve")

    def _child(self, directory: Path, name: str) -> Path:
        return directory / name

    def _name_of(self, directory: Path) -> str:
        return directory.name

    def _set_cpus(self, cgroup: Path, cpus: CpuSet) -> None:
        self._write_ids(cgroup, "cpuset.cpus", cpus)

    def _write_ids(self, cgroup: Path, name: str, ids: CpuSet) -> None:
        files.write(cgroup / name, ids)

    def apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        _with_retries(lambda: self._apply(split, tasks))

    def check_split(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        """Refuse, as `apply` would, a split that leaves a process on cpus that are not its own."""
        self._check_no_process_is_left(split, self._targets(split, tasks)[1])

    def shrink_share(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        """Take the reserved cpus from the shared tasks, and as yet give them to nobody."""
        if self._is_open(split.reserve, split):
            _with_retries(lambda: self._set_share(self._targets(split, tasks)[0]))

    def _is_open(self, cpus: CpuSet, split: Split) -> bool:
        """Whether shared tasks have any of these reserved cpus, other than as they are lent."""
        return bool(cpus & (self._written(self._share) | self._written(self._borrow) - split.lent))

    def _set_share(self, shared: list[Targets]) -> None:
        for side in shared:
            self._move(side)
            self._verify(side)
            self._recall_threads(side)

    def _apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        share, reserve = self._targets(split, tasks)
        self._check_no_process_is_left(split, reserve)
        in_use = CpuSet.union(cpus for _, cpus in reserve[1:])
        if self._is_open(in_use, split):  # A running owner is getting one of these.
            self._set_share(share)
        kept = self._written(self._reserve) & split.reserve | in_use
        # Owners move first: on v2, one with no cpu left in `reserve` would run on all of it.
        self._move([(self._reserve, self._written(self._reserve) | in_use), *reserve[1:]])
        self._update(self._reserve, kept)
        self._set_share(share)
        self._update(self._reserve, split.reserve)
        self._verify(reserve)

    def _drift(self, cgroup: Path, description: str) -> Drift:
        """A drift in `cgroup`, attributed to the task whose cgroup it is or is below."""
        for directory in cgroup, *cgroup.parents:
            if directory.parent in self._all_sides:
                return Drift(self._name_of(directory), description)
        return Drift(None, description)

    def _targets(self, split: Split, tasks: Sequence[TaskCgroup]) -> tuple[list[Targets], Targets]:
        """The targets of `share` and of `borrow`, if that exists, and then those of `reserve`."""
        known = {f"{self._top}{task.path}": allowed_cpus(task, split) for task in tasks}
        shared, reserve = [[(self._share, split.share)]], [(self._reserve, split.reserve)]
        if self._borrow.exists():
            shared.append([(self._borrow, split.borrow)])
        for targets in shared:
            side, side_cpus = targets[0]
            for directory in files.children(side):
                cpus = known.get(str(directory), side_cpus)
                targets += [(cgroup, cpus) for cgroup in files.subtree(directory)]
        for directory in files.children(self._reserve):
            cpus = known[str(directory)] if str(directory) in known else self._written(directory)
            if not files.pids_below(directory):
                cpus &= split.reserve
            reserve += [(cgroup, cpus) for cgroup in files.subtree(directory)]
        return shared, reserve

    def _check_no_process_is_left(self, split: Split, reserve: Targets) -> None:
        for side in () if split.share else (self._share, self._borrow):
            if pids := files.pids_below(side):
                raise CgroupError(
                    f"cannot reserve every cpu: processes {pids[:10]} still run in {side}"
                )
        for cgroup, cpus in reserve:
            if released := cpus - split.reserve:
                raise CgroupError(f"cannot release cpus {released}: {cgroup} still runs on them")

    def _differences(self, targets: Targets) -> Iterator[Drift]:
        for cgroup, cpus in targets:
            if not cpus and cgroup.parent != self._parent:
                continue  # It has no processes, and `create` lets none in.
            with contextlib.suppress(files.GoneError):
                # On v2 an empty side's effective cpus are its parent's.
                actual = self._effective(cgroup) if cpus else self._written(cgroup)
                if actual != cpus:
                    had = f"had cpus {actual or '(none)'} instead of {cpus or '(none)'}"
                    yield self._drift(cgroup, f"{cgroup} {had}")

    def _verify(self, targets: Targets) -> None:
        side, cpus = targets[0]
        if cpus:
            self._effective(side)  # Unlike the cgroups below it, a side may not be missing.
        if difference := next(self._differences(targets), None):
            raise CgroupError(f"cannot set cpus: after the write, {difference.description}")

    def _recall_threads(self, targets: Targets) -> list[Drift]:
        """Move each thread that was forked during a change, and kept the mask from before it."""
        found, online = [], read_online_cpus()
        for cgroup, cpus in targets:
            if online <= cpus:  # No mask can be wider.
                continue
            for thread, mask in masks_of(files.read_ids([f"{cgroup}/{self.threads_file}"])):
                if not mask <= cpus:
                    # The kernel trims this to the cpuset. It would remember a narrower request.
                    set_mask(thread, _ANY_CPU)
                    description = f"thread {thread} in {cgroup} had cpus {mask} instead of {cpus}"
                    found.append(self._drift(cgroup, description))
        return found

    def _written(self, cgroup: Path) -> CpuSet:
        return files.read_cpus_if_present(f"{cgroup}/cpuset.cpus")

    def _effective(self, cgroup: Path) -> CpuSet:
        return files.read_cpus(f"{cgroup}/{self.effective_file}")

    def _update(self, cgroup: Path, cpus: CpuSet) -> None:
        if self._written(cgroup) != cpus:
            self._set_cpus(cgroup, cpus)

    def _directory(self, task: TaskCgroup) -> Path:
        if not task.path.strip("/"):
            raise CgroupError(
                f"cannot find the cgroup of task {task.name}: it was started without one"
            )
        return self._top / task.path.lstrip("/")
