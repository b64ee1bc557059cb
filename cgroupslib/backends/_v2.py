"""The backend for cgroup v2, written directly."""

import contextlib
import os
import select
import time
from collections.abc import Sequence
from pathlib import Path

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._base import move_processes_out
from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._findings import Drift
from corelet.cgroupslib._partitions import (
    Backend,
    CgroupError,
    Limits,
    Split,
    TaskCgroup,
    TaskLimits,
    Usage,
    allowed_cpus,
)
from corelet.cgroupslib._processes import kill_all, survivors_error, wait_for
from corelet.cgroupslib.backends._settings import Settings, read_setting, write_settings
from corelet.cgroupslib.backends._sides import Targets
from corelet.cgroupslib.backends._task_rules import memory_limits, missing_controller
from corelet.cgroupslib.backends._tree import CgroupTree

_OTHER_CONTROLLERS = ("cpu", "memory", "pids")
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")  # Not tmpfs, which is `file`.


def cpu_weight(cpu_mhz: int) -> int:
    """The weight equal to `cpu_mhz` v1 shares, by the kernel's own scale of 100 to 1,024."""
    return min(max(round(cpu_mhz * 100 / 1024), 1), 10_000)


def limit_files(limits: Limits) -> dict[str, int | None]:
    """What each file of a task's cgroup is to hold. None is no limit."""
    soft, hard = memory_limits(limits)
    return {
        "cpu.weight": cpu_weight(limits.cpu_mhz),
        "memory.low": soft or 0,
        "memory.max": hard,
        "memory.swap.max": 0,
        "pids.max": limits.pids or None,
    }


class V2Partitions(CgroupTree):
    """A tree in the unified hierarchy.

    A cgroup gets those of its written cpus that its parent has, or all the parent's if there are
    none. That is the rule of `allowed_cpus`, so a task's value is written once and one write to
    `share` moves every shared task. It also means that a write which succeeds proves nothing.
    """

    backend: Backend = "v2"
    effective_file = "cpuset.cpus.effective"
    effective_mems_file = "cpuset.mems.effective"
    threads_file = "cgroup.threads"
    _controllers: Sequence[str] = ()  # Those that the base offered when the tree was last made.

    def _find_controllers(self, base: Path) -> Sequence[str]:
        offered = files.read(base / "cgroup.controllers").split()
        if "cpuset" not in offered:
            raise CgroupError(f"cannot use {base}: it does not have the cpuset controller")
        self.shortfalls = tuple(
            missing_controller(name, f"{base}/cgroup.controllers does not list it")
            for name in _OTHER_CONTROLLERS
            if name not in offered
        )
        self._controllers = [name for name in ("cpuset", *_OTHER_CONTROLLERS) if name in offered]
        return self._controllers

    def _make_tree(self) -> None:
        base = self._above[0].parent
        enable = " ".join(f"+{name}" for name in self._find_controllers(base))
        files.make(self._above[0])
        move_processes_out(base)
        files.write(base / "cgroup.subtree_control", enable)
        self._widen_outer()
        for cgroup in *self._above, self._share, self._reserve:
            files.make(cgroup)
            if cgroup == self._parent:
                self._update(cgroup, self._written(cgroup) | self.usable)
            files.write(cgroup / "cgroup.subtree_control", enable)
        if self._borrow.exists():
            self._make_borrow()

    def _make_borrow(self) -> Path:
        files.make(self._borrow)
        enable = " ".join(f"+{name}" for name in self._controllers)
        files.write(self._borrow / "cgroup.subtree_control", enable)
        write_settings({f"{self._borrow}/cpu.idle": 1}, self._write_setting)
        return self._borrow / "cpu.idle"

    def _widen_outer(self) -> None:
        if self._outer and (cpus := self._written(self._outer)):  # With none it has them all.
            self._update(self._outer, cpus | self.usable)

    def _describe(self, task: TaskCgroup, directory: Path) -> TaskCgroup:
        return attrs.evolve(
            task, directories=(str(directory),), join_files=(f"{directory}/cgroup.procs",)
        )

    def _standing_cpus(self, task: TaskCgroup) -> CpuSet:
        """The value that gives the task its cpus under every split."""
        return allowed_cpus(task, Split(share=self.usable, reserve=NO_CPUS))

    def _make_task(self, task: TaskCgroup, limits: Limits, cpus: CpuSet) -> None:
        directory = self._directory(task)
        files.make(directory)
        self._update(directory, self._standing_cpus(task))
        if task.mems:
            files.write(directory / "cpuset.mems", task.mems)
        write_settings(self._task_settings(task, limits), self._write_setting)

    def _task_settings(self, task: TaskCgroup, limits: Limits) -> Settings:
        return {
            f"{self._top}{task.path}/{name}": value for name, value in limit_files(limits).items()
        }

    def _tree_settings(self) -> Settings:
        """Sum `memory.low` upwards, since it counts only as far as each cgroup above covers it."""
        settings: dict[str, int | None] = {f"{self._borrow}/cpu.idle": 1}
        for cgroup in *self._all_sides, *reversed(self._above):
            # Not the root, which has no such file, nor a parent that was only delegated to us.
            if cgroup != self._top and os.access(path := f"{cgroup}/memory.low", os.W_OK):
                settings[path] = needed = _sum_of_protections(cgroup, settings)
                if cgroup in self._above and not files.read_label(cgroup, "made"):
                    chosen = read_setting(path)  # The operator's own value is only ever raised.
                    if needed is not None and (chosen is None or chosen > needed):
                        settings[path] = chosen
        return settings

    def _write_setting(self, path: str, value: int | None) -> None:
        files.write(path, "max" if value is None else value)

    def _protect_memory(self) -> None:
        write_settings(self._tree_settings(), self._write_setting)

    def set_up(self) -> None:
        super().set_up()
        with contextlib.suppress(CgroupError):  # The audit tries again, and reports it.
            self._protect_memory()

    def create(self, task: TaskCgroup, limits: Limits, split: Split) -> None:
        super().create(task, limits, split)
        if limit_files(limits)["memory.low"]:
            self._protect_memory()

    def remove(self, task: TaskCgroup) -> None:
        super().remove(task)
        if files.read_if_present(self._directory(task).parent / "memory.low") not in ("", "0"):
            with contextlib.suppress(CgroupError):  # The audit tries again, and reports it.
                self._protect_memory()

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        if found := self._find_lost_controllers():
            self._repair_tree()
        return found + super().audit(split, tasks, limits)

    def _find_lost_controllers(self) -> list[Drift]:
        """Find the controllers that a side no longer passes on. None above can lose one first."""
        found = []
        for side in self._all_sides:
            with contextlib.suppress(files.GoneError):
                enabled = files.read(side / "cgroup.subtree_control").split()
                if lost := [name for name in self._controllers if name not in enabled]:
                    description = f"{side}/cgroup.subtree_control had lost {', '.join(lost)}"
                    found.append(Drift(None, description))
        return found

    def _move(self, targets: Targets) -> None:
        (side, side_cpus), *below = targets
        self._update(side, side_cpus)
        for cgroup, cpus in below:
            with contextlib.suppress(files.GoneError):
                if cpus and self._effective(cgroup) != cpus:  # Somebody else has written to it.
                    owner = cgroup.parent == self._reserve
                    follows = not owner and self._effective(cgroup.parent) == cpus
                    self._set_cpus(cgroup, self.usable if follows else cpus)

    def _remove(self, directory: Path) -> None:
        files.remove_subtree(directory)

    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        directory = self._directory(task)
        with contextlib.suppress(files.GoneError):
            if (directory / "cgroup.kill").exists():
                files.write(directory / "cgroup.kill", 1)
            else:
                self._kill_frozen(task, deadline)
            if not _wait_until_empty(directory, deadline):
                raise survivors_error(task.name, self.pids(task))

    def _kill_frozen(self, task: TaskCgroup, deadline: float) -> None:
        """Before Linux 5.14. A frozen process cannot fork, but can be killed."""
        freeze = self._directory(task) / "cgroup.freeze"
        files.write(freeze, 1)
        try:
            kill_all(task.name, lambda: self.pids(task), deadline=deadline)
        finally:
            files.write(freeze, 0)

    def oom_kills(self, task: TaskCgroup) -> int:
        return files.read_counters(self._directory(task) / "memory.events").get("oom_kill", 0)

    def usage(self, task: TaskCgroup) -> Usage:
        directory = self._directory(task)
        memory = files.read_counters(directory / "memory.stat")
        # Throttling is counted where the quota is, which is in the container's cgroup.
        cpu = [files.read_counters(path / "cpu.stat") for path in files.subtree(directory)] or [{}]
        return Usage(
            user_ns=cpu[0].get("user_usec", 0) * 1000,
            system_ns=cpu[0].get("system_usec", 0) * 1000,
            throttled_ns=sum(counters.get("throttled_usec", 0) for counters in cpu) * 1000,
            throttled_periods=sum(counters.get("nr_throttled", 0) for counters in cpu),
            memory_bytes=files.read_number(directory / "memory.current"),
            rss_bytes=memory.get("anon", 0),
            cache_bytes=memory.get("file", 0),
            swap_bytes=files.read_number(directory / "memory.swap.current"),
            peak_bytes=files.read_number(directory / "memory.peak"),
            reclaimable_bytes=sum(memory.get(name, 0) for name in _RECLAIMABLE),
        )


def _sum_of_protections(cgroup: Path, about_to_be: Settings) -> int | None:
    total = 0
    for child in files.children(cgroup):
        with contextlib.suppress(files.GoneError):
            path = f"{child}/memory.low"
            low = about_to_be[path] if path in about_to_be else read_setting(path)
            if low is None:
                return None
            total += low
    return total


def _wait_until_empty(cgroup: Path, deadline: float) -> bool:
    path = cgroup / "cgroup.events"
    with files.explained(f"watch {path}"), open(path, "rb", buffering=0) as events:
        while b"populated 1" in os.pread(events.fileno(), 4096, 0):
            if not wait_for(events.fileno(), select.POLLPRI, deadline=deadline):
                return False
    return True
