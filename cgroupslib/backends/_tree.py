"""What the cgroup backends have in common: making the tree and its tasks, and auditing them."""

import abc
import contextlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import ClassVar

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._claim import runtime_lock
from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._findings import Drift, Shortfall
from corelet.cgroupslib._huge_pages import huge_page_settings, limit_huge_pages
from corelet.cgroupslib._partitions import (
    Backend,
    CgroupError,
    Level,
    Limits,
    Split,
    TaskCgroup,
    TaskLimits,
    Usage,
    allowed_cpus,
)
from corelet.cgroupslib._run_queue import counts_run_queue_wait
from corelet.cgroupslib.backends._settings import (
    Settings,
    repair_memory_nodes,
    repair_settings,
    write_settings,
)
from corelet.cgroupslib.backends._sides import Sides, Targets
from corelet.cgroupslib.backends._task_rules import check_fits, check_name
from corelet.cgroupslib.backends._unwritten import UnwrittenLimits


class CgroupTree(Sides):
    """A backend with cgroups."""

    backend: Backend
    level: Level = "cpuset"
    must_leave_a_cpu = False
    effective_mems_file: ClassVar[str]

    def __init__(self, top: Path, parent: Path, usable: CpuSet, *, is_inside: bool = False) -> None:
        """With `is_inside`, the cgroup that holds `parent` is set up too, and may hold others."""
        self.usable = usable
        self.shortfalls: tuple[Shortfall, ...] = ()
        super().__init__(top, parent)
        self._outer = parent.parent if is_inside else None
        self._above = (self._outer, self._parent) if self._outer else (self._parent,)  # Top down.
        self.parents: tuple[str, ...] = (f"/{parent.relative_to(top)}",)
        self._unwritten = UnwrittenLimits()

    @property
    def trees(self) -> tuple[Path, ...]:
        return (self._parent,)

    @abc.abstractmethod
    def _make_tree(self) -> None:
        """Make what is missing of the parent and its sides. A new side's cpus are set later."""

    @abc.abstractmethod
    def _make_borrow(self) -> Path:
        """Make `borrow`, ask for idle priority, and give the `cpu.idle` file that should say so."""

    @abc.abstractmethod
    def _make_task(self, task: TaskCgroup, limits: Limits, cpus: CpuSet) -> None: ...

    @abc.abstractmethod
    def _task_settings(self, task: TaskCgroup, limits: Limits) -> Settings:
        """Every number that a task's cgroup is given. `create` and `audit` both go by it."""

    @abc.abstractmethod
    def _tree_settings(self) -> Settings:
        """Every number that the cgroups above the tasks are given."""

    @abc.abstractmethod
    def _write_setting(self, path: str, value: int | None) -> None: ...

    @abc.abstractmethod
    def _describe(self, task: TaskCgroup, directory: Path) -> TaskCgroup:
        """Fill in where the task is."""

    @abc.abstractmethod
    def _remove(self, directory: Path) -> None:
        """Remove a cgroup without processes and all below it, from every hierarchy."""

    @abc.abstractmethod
    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None: ...

    @abc.abstractmethod
    def oom_kills(self, task: TaskCgroup) -> int: ...

    @abc.abstractmethod
    def usage(self, task: TaskCgroup) -> Usage: ...

    def _available(self) -> CpuSet:
        return self._effective(self._parent)

    def _set_mems(self, cgroup: Path, mems: CpuSet) -> None:
        self._write_ids(cgroup, "cpuset.mems", mems)

    def is_present(self) -> bool:
        return self._share.exists() or self._reserve.exists()

    def has_tasks(self) -> bool:
        return any(map(files.children, self._all_sides))

    def holds(self, task: TaskCgroup) -> bool:
        return bool(task.path) and self._directory(task).parent in self._all_sides

    @property
    def share(self) -> Path:
        """The cgroup that identifies this tree: every shape of tree has a `share` of its own."""
        return self._share

    def set_up(self) -> None:
        """Make the tree. Sides that exist keep their cpus, since tasks may be running there."""
        with self._outer_locked():
            self._set_up()

    def _outer_locked(self) -> contextlib.AbstractContextManager[None]:
        """Lock the outer cgroup, so that no corelet removes it while another is moving in."""
        return runtime_lock("parents.lock") if self._outer else contextlib.nullcontext()

    def _set_up(self) -> None:
        new = [cgroup for cgroup in self._above if not cgroup.exists()]
        new_share, new_reserve = not self._share.exists(), not self._reserve.exists()
        try:
            try:
                self._make_tree()
            finally:
                for cgroup in new:
                    files.write_label(cgroup, "made", "yes")
            if new_reserve:
                self._update(self._reserve, NO_CPUS)
            if new_share:
                self._update(self._share, self.usable - self._written(self._reserve))
            if lacking := self.usable - self._available():
                raise CgroupError(f"cannot use {self._parent}: it was not given cpus {lacking}")
        except CgroupError:
            if new:
                with contextlib.suppress(CgroupError):
                    self._tear_down()
            raise

    def resize(self, usable: CpuSet) -> None:
        self.usable = usable
        self._repair_tree()

    def _repair_tree(self) -> None:
        shortfalls = self.shortfalls  # They say more than making the tree finds out.
        try:
            self._make_tree()
        finally:
            self.shortfalls = shortfalls

    def prepare_lending(self, task: TaskCgroup, split: Split) -> str:
        if not self.holds(task):
            return "the task is not in one of corelet's cgroups"
        if not counts_run_queue_wait():
            return "the kernel lacks CONFIG_SCHED_INFO, so an owner's wait cannot be watched"
        try:
            self._open_borrow(split)
        except CgroupError as error:
            needs = "Linux 5.15 with its cpu controller, and under systemd version 252"
            return f"idle priority needs {needs}: {error}"
        return ""

    def _open_borrow(self, split: Split) -> None:
        is_new = not self._borrow.exists()
        try:
            if files.read(idle := self._make_borrow()) != "1":
                raise CgroupError(f"cannot set {idle}: it does not keep its value")
            if is_new:
                self._update(self._borrow, self._written(self._share) | split.lent)
        except CgroupError:
            if is_new:
                with contextlib.suppress(CgroupError):
                    self._remove(self._borrow)
            raise

    def as_borrower(self, task: TaskCgroup) -> TaskCgroup:
        place = self._locate(self._child(self._borrow, task.name), NO_CPUS, task.preferred)
        return attrs.evolve(place, mems=task.mems)

    def widen(self, task: TaskCgroup) -> None:
        """Nothing to do: threads follow their cgroup."""

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:
        """Nothing to do, except on v1: a child follows its parent from birth."""

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        gone = [side for side in (self._share, self._reserve) if not side.exists()]
        found = [Drift(None, f"{side} was gone") for side in gone]
        if not found and (lacking := self.usable - self._available()):
            found.append(Drift(None, f"{self._parent} had lost cpus {lacking}"))
        if found:
            self._repair_tree()
        shared, reserve = self._targets(split, tasks)
        targets = [target for side in (*shared, reserve) for target in side]
        found += self._differences(targets)
        if found:
            self.apply(split, tasks)
        found += self._recall_threads(targets)
        repaired = repair_memory_nodes(
            self._wanted_mems(targets, tasks),
            effective_file=self.effective_mems_file,
            write=self._set_mems,
        )
        found += [self._drift(cgroup, description) for cgroup, description in repaired.items()]
        self._unwritten.begin_audit()
        for task in tasks:
            wanted = limits.get(task.name)
            if task.path and wanted and not self._unwritten.is_settled(task, wanted):
                found += self._repair_limits(task, wanted)
        return found + repair_settings(self._tree_settings(), self._write_setting, None)

    def _repair_limits(self, task: TaskCgroup, limits: Limits) -> list[Drift]:
        settings, pages = self._task_settings(task, limits), {}
        if limits.huge_pages:
            cgroup, is_v1 = self._in("hugetlb", task), self.backend == "v1"
            pages = huge_page_settings(cgroup, limits.huge_pages, is_v1=is_v1)
        is_watched = self._unwritten.watch(task, (*settings, *pages))
        found = repair_settings(settings, self._write_setting, task.name)
        found += repair_settings(pages, files.write, task.name)
        if is_watched and not found:
            self._unwritten.settle(task, limits)
        return found

    def _in(self, controller: str, task: TaskCgroup) -> Path:
        """The task's cgroup for a controller."""
        return self._directory(task)

    def _wanted_mems(self, targets: Targets, tasks: Sequence[TaskCgroup]) -> dict[Path, CpuSet]:
        """Each cgroup's memory nodes. The parent keeps the operator's, plus those of its tasks."""
        present = files.read_cpus(self._top / self.effective_mems_file)
        if len(present) == 1:  # No cgroup can have other nodes.
            return {}
        bound = {
            self._directory(task): task.mems & present for task in tasks if task.path and task.mems
        }
        chosen = files.read_cpus(self._parent / self.effective_mems_file)
        wanted = {self._parent: chosen | CpuSet.union(bound.values())}
        for cgroup, _ in targets:
            wanted[cgroup] = bound.get(cgroup) or wanted[cgroup.parent]
        return wanted

    def plan(self, name: str, *, reserved: CpuSet, preferred: CpuSet) -> TaskCgroup:
        check_name(name)
        directory = self._child(self._reserve if reserved else self._share, name)
        return self._locate(directory, reserved, preferred)

    def _locate(self, directory: Path, reserved: CpuSet, preferred: CpuSet = NO_CPUS) -> TaskCgroup:
        name, path = self._name_of(directory), f"/{directory.relative_to(self._top)}"
        task = TaskCgroup(name=name, reserved=reserved, preferred=preferred, path=path)
        if directory.parent == self._borrow:
            task = attrs.evolve(task, partition="borrow")
        return self._describe(task, directory)

    def create(self, task: TaskCgroup, limits: Limits, split: Split) -> None:
        check_fits(task, split)
        directory, cpus = self._directory(task), allowed_cpus(task, split)
        if not self.holds(task):
            raise CgroupError(
                f"cannot start task {task.name} in {directory.parent}: that tree of cgroups is "
                "no longer this corelet's. Its next run gets a new cgroup."
            )
        if task.partition == "borrow" and not self._borrow.exists():
            self._open_borrow(split)
        granted = self._written(directory.parent)
        if task.partition == "reserve":
            granted -= self._written(self._share) | self._written(self._borrow) - split.lent
        if not cpus <= granted:
            raise CgroupError(
                f"cannot start task {task.name}: {directory.parent} does not have cpus "
                f"{cpus - granted} to itself"
            )
        self._make_task(task, limits, cpus)
        if limits.huge_pages:
            cgroup, is_v1 = self._in("hugetlb", task), self.backend == "v1"
            limit_huge_pages(self._top, cgroup, limits.huge_pages, is_v1=is_v1)
        self._verify([(directory, cpus)])
        mems = task.mems and files.read_cpus(directory / self.effective_mems_file)
        if mems != task.mems:
            raise CgroupError(
                f"cannot bind task {task.name} to memory nodes {task.mems}: it got {mems}. "
                f"Check cpuset.mems of {self._parent}."
            )

    def set_limits(self, task: TaskCgroup, limits: Limits) -> None:
        write_settings(self._task_settings(task, limits), self._write_setting)
        write_settings(self._tree_settings(), self._write_setting)

    def remove(self, task: TaskCgroup) -> None:
        self._remove_unused(self._directory(task))
        self._unwritten.forget(task)

    def _remove_unused(self, *directories: Path) -> None:
        for directory in directories:
            if pids := files.pids_below(directory):
                raise CgroupError(f"cannot remove {directory}: processes {pids[:10]} are in it")
        for directory in directories:
            self._remove(directory)

    def existing(self, but: Container[str] = ()) -> list[TaskCgroup]:
        def new_in(side: Path) -> list[Path]:
            return [child for child in files.children(side) if self._name_of(child) not in but]

        shared, owners = new_in(self._share) + new_in(self._borrow), new_in(self._reserve)
        found = [self._locate(directory, NO_CPUS) for directory in shared]
        return found + [self._locate(directory, self._owned_by(directory)) for directory in owners]

    def _owned_by(self, directory: Path) -> CpuSet:
        """The cpus of a cgroup in `reserve`. On v2, one with none written runs on its parent's."""
        if (cpus := self._written(directory)) or not files.pids_below(directory):
            return cpus
        return files.read_cpus_if_present(directory / self.effective_file)

    def pids(self, task: TaskCgroup) -> list[int]:
        return files.pids_below(*map(Path, task.directories))

    def tear_down(self) -> None:
        with self._outer_locked():
            self._tear_down()

    def _tear_down(self) -> None:
        self._remove_unused(self._borrow, self._share, self._reserve)
        for cgroup in reversed(self._above):
            # It may hold more than ours. An operator's outer one has limits for the next run.
            is_kept = cgroup == self._outer and not files.read_label(cgroup, "made")
            if not (is_kept or files.children(cgroup) or files.pids_below(cgroup)):
                self._remove(cgroup)
