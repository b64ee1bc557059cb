"""What the cgroup backends have in common: the tree, and the order in which cpus move in it.

PARENT/share/TASK/...      A *side* is the cgroup `share`, `reserve` or `borrow`. Below a task's
PARENT/reserve/TASK/...    cgroup there may be more, such as a container's, which others manage.
PARENT/borrow/TASK/...     This side has idle priority. It is made when a task lends or borrows.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._claim import runtime_lock
from corelet.cgroupslib._cpuset import MAX_ID, NO_CPUS, CpuSet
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
from corelet.cgroupslib._processes import masks_of, set_mask
from corelet.cgroupslib._run_queue import counts_run_queue_wait
from corelet.cgroupslib.backends._settings import (
    Settings,
    repair_memory_nodes,
    repair_settings,
    write_settings,
)
from corelet.cgroupslib.backends._task_rules import borrow_beside, check_fits, check_name

# Each cgroup with the cpus that it should have, parents first.
Targets = list[tuple[Path, CpuSet]]

_ANY_CPU = CpuSet.parse(f"0-{MAX_ID // 8}")
_ATTEMPTS = 5  # A cgroup that an engine is still making can spoil a change.


def _with_retries(change: Callable[[], None]) -> None:
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(CgroupError):
            return change()
    return change()


class CgroupTree(abc.ABC):
    """A backend with cgroups. A cpu leaves one side, as read back, before it joins the other."""

    backend: Backend
    level: Level = "cpuset"
    must_leave_a_cpu = False
    effective_file: ClassVar[str]
    effective_mems_file: ClassVar[str]
    threads_file: ClassVar[str]

    def __init__(self, top: Path, parent: Path, usable: CpuSet, *, is_inside: bool = False) -> None:
        """With `is_inside`, the cgroup that holds `parent` is set up too, and may hold others."""
        self.usable = usable
        self.shortfalls: tuple[Shortfall, ...] = ()
        self._top = top  # Where the hierarchy with the cpuset controller is mounted.
        self._parent, self._share, self._reserve = self._sides(parent)
        self._borrow = borrow_beside(self._share)
        self._all_sides = (self._share, self._reserve, self._borrow)
        self._outer = parent.parent if is_inside else None
        self._above = (self._outer, self._parent) if self._outer else (self._parent,)  # Top down.
        self.parents: tuple[str, ...] = (f"/{parent.relative_to(top)}",)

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
    def _move(self, targets: Targets) -> None:
        """Give a side, which comes first, and all below it their cpus."""

    @abc.abstractmethod
    def _remove(self, directory: Path) -> None:
        """Remove a cgroup without processes and all below it, from every hierarchy."""

    @abc.abstractmethod
    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None: ...

    @abc.abstractmethod
    def oom_kills(self, task: TaskCgroup) -> int: ...

    @abc.abstractmethod
    def usage(self, task: TaskCgroup) -> Usage: ...

    def _sides(self, parent: Path) -> tuple[Path, Path, Path]:
        """The cgroup above the sides, then `share` and `reserve`."""
        return parent, self._child(parent, "share"), self._child(parent, "reserve")

    def _available(self) -> CpuSet:
        return self._effective(self._parent)

    def _child(self, directory: Path, name: str) -> Path:
        return directory / name

    def _name_of(self, directory: Path) -> str:
        return directory.name

    def _set_cpus(self, cgroup: Path, cpus: CpuSet) -> None:
        self._write_ids(cgroup, "cpuset.cpus", cpus)

    def _set_mems(self, cgroup: Path, mems: CpuSet) -> None:
        self._write_ids(cgroup, "cpuset.mems", mems)

    def _write_ids(self, cgroup: Path, name: str, ids: CpuSet) -> None:
        files.write(cgroup / name, ids)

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

    def widen(self, task: TaskCgroup) -> None:  # noqa: B027
        """Nothing to do: threads follow their cgroup."""

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:  # noqa: B027
        """Nothing to do, except on v1: a child follows its parent from birth."""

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
        for task in tasks:
            if task.path and task.name in limits:
                found += self._repair_limits(task, limits[task.name])
        return found + repair_settings(self._tree_settings(), self._write_setting, None)

    def _drift(self, cgroup: Path, description: str) -> Drift:
        """A drift in `cgroup`, attributed to the task whose cgroup it is or is below."""
        for directory in cgroup, *cgroup.parents:
            if directory.parent in self._all_sides:
                return Drift(self._name_of(directory), description)
        return Drift(None, description)

    def _repair_limits(self, task: TaskCgroup, limits: Limits) -> list[Drift]:
        found = repair_settings(self._task_settings(task, limits), self._write_setting, task.name)
        if limits.huge_pages:
            cgroup, is_v1 = self._in("hugetlb", task), self.backend == "v1"
            settings = huge_page_settings(cgroup, limits.huge_pages, is_v1=is_v1)
            found += repair_settings(settings, files.write, task.name)
        return found

    def _in(self, controller: str, task: TaskCgroup) -> Path:
        """The task's cgroup for a controller."""
        return self._directory(task)

    def _wanted_mems(self, targets: Targets, tasks: Sequence[TaskCgroup]) -> dict[Path, CpuSet]:
        """Each cgroup's memory nodes. The parent keeps the operator's, plus those of its tasks."""
        present = files.read_cpus(self._top / self.effective_mems_file)
        bound = {
            self._directory(task): task.mems & present for task in tasks if task.path and task.mems
        }
        chosen = files.read_cpus(self._parent / self.effective_mems_file)
        wanted = {self._parent: chosen | CpuSet.union(bound.values())}
        for cgroup, _ in targets:
            wanted[cgroup] = bound.get(cgroup) or wanted[cgroup.parent]
        return wanted

    def _targets(self, split: Split, tasks: Sequence[TaskCgroup]) -> tuple[list[Targets], Targets]:
        """The targets of `share` and of `borrow`, if that exists, and then those of `reserve`."""
        known = {self._directory(task): allowed_cpus(task, split) for task in tasks if task.path}
        shared, reserve = [[(self._share, split.share)]], [(self._reserve, split.reserve)]
        if self._borrow.exists():
            shared.append([(self._borrow, split.borrow)])
        for targets in shared:
            side, side_cpus = targets[0]
            for directory in files.children(side):
                cpus = known.get(directory, side_cpus)
                targets += [(cgroup, cpus) for cgroup in files.subtree(directory)]
        for directory in files.children(self._reserve):
            cpus = known[directory] if directory in known else self._written(directory)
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
        found = []
        for cgroup, cpus in targets:
            for thread, mask in masks_of(files.read_ids([f"{cgroup}/{self.threads_file}"])):
                if not mask <= cpus:
                    # The kernel trims this to the cpuset. It would remember a narrower request.
                    set_mask(thread, _ANY_CPU)
                    description = f"thread {thread} in {cgroup} had cpus {mask} instead of {cpus}"
                    found.append(self._drift(cgroup, description))
        return found

    def _written(self, cgroup: Path) -> CpuSet:
        return files.read_cpus_if_present(cgroup / "cpuset.cpus")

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

    def _remove_unused(self, *directories: Path) -> None:
        for directory in directories:
            if pids := files.pids_below(directory):
                raise CgroupError(f"cannot remove {directory}: processes {pids[:10]} are in it")
        for directory in directories:
            self._remove(directory)

    def existing(self) -> list[TaskCgroup]:
        shared = files.children(self._share) + files.children(self._borrow)
        owners = files.children(self._reserve)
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
