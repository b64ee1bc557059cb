"""The backend for cgroup v1 and hybrid hosts."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._findings import Drift
from corelet.cgroupslib._huge_pages import read_huge_pages
from corelet.cgroupslib._layout import Layout
from corelet.cgroupslib._partitions import (
    CgroupError,
    Limits,
    Split,
    TaskCgroup,
    Usage,
    allowed_cpus,
)
from corelet.cgroupslib._processes import kill_all, stop_all
from corelet.cgroupslib.backends._settings import Settings, write_settings
from corelet.cgroupslib.backends._sides import Targets
from corelet.cgroupslib.backends._task_rules import check_name, memory_limits, missing_controller
from corelet.cgroupslib.backends._tree import CgroupTree

_OTHER_CONTROLLERS = ("cpu", "cpuacct", "memory", "pids")
_MIN_SHARES, _MAX_SHARES = 2, 262_144
_RACES = 200  # Against loops that only make and remove children, a write wins about one in three.


class V1Partitions(CgroupTree):
    """A tree with the same paths in each controller's own hierarchy.

    A cgroup's cpus must lie within its parent's at every moment, and follow no change above.
    """

    backend = "v1"
    effective_file = "cpuset.effective_cpus"
    effective_mems_file = "cpuset.effective_mems"
    threads_file = "tasks"

    def __init__(
        self, layout: Layout, top: Path, parent: Path, usable: CpuSet, *, is_inside: bool = False
    ) -> None:
        super().__init__(top, parent, usable, is_inside=is_inside)
        self._layout = layout
        self._tops = {"cpuset": top}  # Of the controllers that we can use. Some share a mount.
        self._has_soft_limits = False
        self._kills: list[str] = []  # The tasks whose `pids.max` is 0 by our own doing.
        self._kills_lock = threading.Lock()

    def _make_tree(self) -> None:
        for cgroup in self._above:
            files.make(cgroup)
            # An operator may have bound the parent to some memory nodes.
            if not files.read(cgroup / "cpuset.mems"):
                _make_cpuset(cgroup)
            self._update(cgroup, self._written(cgroup) | self.usable)
        for side in self._share, self._reserve:
            _make_cpuset(side)
        write_settings(self._tree_settings(), self._write_setting)
        shortfalls = []
        for controller in _OTHER_CONTROLLERS:
            try:
                self._tops[controller] = self._make_tree_for(controller)
            except CgroupError as error:
                shortfalls.append(missing_controller(controller, str(error)))
        self.shortfalls = tuple(shortfalls)
        if read_huge_pages():  # Otherwise each start would pay for one more cgroup.
            with contextlib.suppress(CgroupError):  # A task that asks for some is told.
                self._tops["hugetlb"] = self._make_tree_for("hugetlb")
        if top := self._tops.get("memory"):
            self._has_soft_limits = _keeps_soft_limits(top / self._reserve.relative_to(self._top))

    def _make_tree_for(self, controller: str) -> Path:
        top = self._layout.v1_top(controller)
        if top is None:
            raise CgroupError("it is not mounted beside cpuset, as cgroup v1")
        for directory in *self._above, self._share, self._reserve:
            files.make(top / directory.relative_to(self._top))
        return top

    def _make_borrow(self) -> Path:
        place = self._borrow.relative_to(self._top)
        for top in self._tops.values():
            files.make(top / place)
        _make_cpuset(self._borrow)
        write_settings(self._tree_settings(), self._write_setting)
        return self._tops.get("cpu", self._top) / place / "cpu.idle"

    def _describe(self, task: TaskCgroup, directory: Path) -> TaskCgroup:
        directories = tuple(f"{top}{task.path}" for top in dict.fromkeys(self._tops.values()))
        join_files = tuple(f"{directory}/tasks" for directory in directories)
        return attrs.evolve(task, directories=directories, join_files=join_files)

    def _in(self, controller: str, task: TaskCgroup) -> Path:
        """The task's cgroup for a controller. Lacking that, one without the controller's files."""
        top = self._tops.get(controller, self._top)
        return top / self._directory(task).relative_to(self._top)

    def _make_task(self, task: TaskCgroup, limits: Limits, cpus: CpuSet) -> None:
        cpuset = self._directory(task)
        _make_cpuset(cpuset)  # First, so that `existing` shows a failure.
        for directory in task.directories:
            if directory != str(cpuset):
                files.make(directory)
        self._update(cpuset, cpus)
        if task.mems:
            files.write(cpuset / "cpuset.mems", task.mems)
        write_settings(self._task_settings(task, limits), self._write_setting)

    def _task_settings(self, task: TaskCgroup, limits: Limits) -> Settings:
        soft, hard = memory_limits(limits)
        values = {
            "cpu.shares": min(max(limits.cpu_mhz, _MIN_SHARES), _MAX_SHARES),
            # Older kernels count a container's memory against our limit only with this.
            "memory.use_hierarchy": 1,
            "memory.swappiness": 0,
            "memory.soft_limit_in_bytes": soft,
            "memory.limit_in_bytes": hard,
            "memory.memsw.limit_in_bytes": hard,
            "pids.max": limits.pids or None,
        }
        if not self._has_soft_limits:
            del values["memory.soft_limit_in_bytes"]
        return {
            f"{top}{task.path}/{name}": value
            for name, value in values.items()
            if (top := self._tops.get(name.partition(".")[0]))
        }

    def _tree_settings(self) -> Settings:
        # A shared task's cgroup then needs no write, each of which would set off an audit.
        settings = {f"{side}/cgroup.clone_children": 1 for side in (self._share, self._borrow)}
        if top := self._tops.get("cpu"):
            settings[f"{top / self._borrow.relative_to(self._top)}/cpu.idle"] = 1
        return settings

    def _write_setting(self, path: str, value: int | None) -> None:
        no_limit = "max" if path.endswith("pids.max") else -1
        files.write(path, no_limit if value is None else value)

    def _repair_limits(self, task: TaskCgroup, limits: Limits) -> list[Drift]:
        with self._kills_lock:
            return [] if task.name in self._kills else super()._repair_limits(task, limits)

    def set_limits(self, task: TaskCgroup, limits: Limits) -> None:
        with self._kills_lock:
            if task.name not in self._kills:
                super().set_limits(task, limits)

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:
        check_name(name)
        child = self._directory(task) / name
        _make_cpuset(child)
        self._update(child, allowed_cpus(task, split))

    def _write_ids(self, cgroup: Path, name: str, ids: CpuSet) -> None:
        if cgroup in (*self._above, *self._all_sides):
            files.write(cgroup / name, ids)  # Their children each have a set of their own.
        else:
            _set_with_new_children(cgroup, name, ids)

    def _move(self, targets: Targets) -> None:
        """Grow from the top down, then shrink from the leaves up."""
        too_wide = []
        for cgroup, cpus in targets:
            with contextlib.suppress(files.GoneError):
                current = files.read_cpus(f"{cgroup}/cpuset.cpus")
                if not cpus <= current:
                    self._set_cpus(cgroup, current | cpus)
                if not current <= cpus:
                    too_wide.append((cgroup, cpus))
        for cgroup, cpus in reversed(too_wide):
            with contextlib.suppress(files.GoneError):
                self._set_cpus(cgroup, cpus)

    def _recall_threads(self, targets: Targets) -> list[Drift]:
        return self._recall_displaced() + super()._recall_threads(targets)

    def _recall_displaced(self) -> list[Drift]:
        """Bring back the threads that the kernel moved up when a cpuset's last cpu went offline.

        The other hierarchies still say where each belongs.
        """
        above = (self._parent, *self._all_sides)
        found = []
        for thread in files.read_ids(cgroup / "tasks" for cgroup in above):
            with contextlib.suppress(CgroupError):  # It has ended, or its cpuset is still empty.
                lines = files.read(Path(f"/proc/{thread}/cgroup")).splitlines()
                # What comes before our parent may be more than the mount shows.
                inner = (line.rpartition(f"/{self._parent.name}/")[2] for line in lines)
                places = {self._parent / path for path in inner}
                homes = [place for place in places if {*self._all_sides} & {*place.parents}]
                if home := max(homes, default=None):
                    files.write(home / "tasks", thread)
                    found.append(self._drift(home, f"thread {thread} had been moved out of {home}"))
        return found

    def _remove(self, directory: Path) -> None:
        # runc makes the path in every hierarchy. Ours goes last, so `existing` shows a failure.
        place = directory.relative_to(self._top)
        for top in sorted(self._layout.tops, key=lambda top: top == self._top):
            copy = top / place
            foreign = directory in self._above and files.children(copy)
            if not foreign and os.access(copy.parent, os.W_OK):
                files.remove_subtree(copy)

    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None:
        if not self.pids(task):
            return
        deadline = time.monotonic() + timeout_s
        # Else the task could see a fork fail or a child die, and exit with a status of its own.
        stop_all(lambda: self.pids(task))
        with self._forks_stopped(task):
            self._thaw(task)
            kill_all(task.name, lambda: self.pids(task), deadline=deadline)

    @contextlib.contextmanager
    def _forks_stopped(self, task: TaskCgroup) -> Iterator[None]:
        fork_limit = self._in("pids", task) / "pids.max"
        with contextlib.ExitStack() as stack:
            with self._kills_lock:
                self._kills.append(task.name)
            stack.callback(self._kills.remove, task.name)
            stack.callback(files.write_if_present, fork_limit, files.read_if_present(fork_limit))
            files.write_if_present(fork_limit, 0)
            yield

    def _thaw(self, task: TaskCgroup) -> None:
        """Resume a paused container, which could not die otherwise."""
        if top := self._layout.v1_top("freezer"):
            for cgroup in files.subtree(top / task.path.lstrip("/")):
                files.write_if_present(cgroup / "freezer.state", "THAWED")

    def oom_kills(self, task: TaskCgroup) -> int:
        return sum(
            files.read_counters(cgroup / "memory.oom_control").get("oom_kill", 0)
            for cgroup in files.subtree(self._in("memory", task))
        )

    def usage(self, task: TaskCgroup) -> Usage:
        memory = self._in("memory", task)
        stat = files.read_counters(memory / "memory.stat")
        ticks = files.read_counters(self._in("cpuacct", task) / "cpuacct.stat")
        tick_ns = 10**9 // os.sysconf("SC_CLK_TCK")
        # Throttling is counted where the quota is, which is in the container's cgroup.
        cgroups = files.subtree(self._in("cpu", task))
        cpu = [files.read_counters(cgroup / "cpu.stat") for cgroup in cgroups]
        return Usage(
            user_ns=ticks.get("user", 0) * tick_ns,
            system_ns=ticks.get("system", 0) * tick_ns,
            throttled_ns=sum(counters.get("throttled_time", 0) for counters in cpu),
            throttled_periods=sum(counters.get("nr_throttled", 0) for counters in cpu),
            memory_bytes=files.read_number(memory / "memory.usage_in_bytes"),
            rss_bytes=stat.get("total_rss", 0),
            cache_bytes=stat.get("total_cache", 0),
            swap_bytes=stat.get("total_swap", 0),
            peak_bytes=files.read_number(memory / "memory.max_usage_in_bytes"),
            reclaimable_bytes=stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0),
        )


def _keeps_soft_limits(cgroup: Path) -> bool:
    """Whether a soft limit holds. The newest kernels ignore it, and real-time ones refuse it."""
    path, harmless = cgroup / "memory.soft_limit_in_bytes", 1 << 42
    try:
        files.write(path, harmless)
        is_kept = files.read_number(path) == harmless
        files.write(path, -1)
    except CgroupError:
        return False
    return is_kept


def _make_cpuset(cgroup: Path) -> None:
    """Make a cpuset with its parent's memory nodes. Nothing can join one that has none."""
    files.make(cgroup)
    nodes = files.read(f"{cgroup.parent}/cpuset.mems")
    if files.read(f"{cgroup}/cpuset.mems") != nodes:
        files.write(cgroup / "cpuset.mems", nodes)


def _set_with_new_children(cgroup: Path, name: str, ids: CpuSet) -> None:
    """Write a set, first narrowing any child that was born since the tree was listed.

    Listing the whole tree again would take long enough for the next child to be born.
    """
    for _ in range(_RACES):
        with contextlib.suppress(files.BusyError):
            return files.write(cgroup / name, ids)
        for child in files.children(cgroup):
            with contextlib.suppress(files.GoneError):
                if not (current := files.read_cpus(child / name)) <= ids:
                    files.write(child / name, current | ids)
                    _set_with_new_children(child, name, ids)
    return files.write(cgroup / name, ids)
