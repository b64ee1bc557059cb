"""Keeps tasks apart with no cgroup at all, by their threads' affinity, which they could undo."""

import os
import time
from collections.abc import Container, Sequence

from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._findings import Drift, Shortfall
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
from corelet.cgroupslib._process_finder import ProcessFinder, stop_process
from corelet.cgroupslib._processes import (
    MAX_PASSES,
    confine_process,
    kill_all,
    masks_of,
    set_mask,
    threads_of,
)
from corelet.cgroupslib.backends._task_rules import check_fits, check_name


class AffinityPartitions:
    """The backend of last resort, which finds each task's threads in /proc and pins them."""

    backend: Backend = "affinity"
    level: Level = "affinity"
    must_leave_a_cpu = False
    trees = parents = ()

    def __init__(self, usable: CpuSet, shortfalls: tuple[Shortfall, ...] = ()) -> None:
        self.usable, self.shortfalls = usable, shortfalls

    def resize(self, usable: CpuSet) -> None:
        self.usable = usable

    def widen(self, task: TaskCgroup) -> None:
        for pid in self.pids(task):
            confine_process(pid, task.reserved)

    def apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        _pin(split, tasks, widen_shared=True)

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        return _pin(split, tasks, widen_shared=False)

    def plan(self, name: str, *, reserved: CpuSet, preferred: CpuSet) -> TaskCgroup:
        check_name(name)
        return TaskCgroup(name=name, reserved=reserved, preferred=preferred).without_cgroup()

    def prepare_lending(self, task: TaskCgroup, split: Split) -> str:
        return "the task's level is `affinity`, and idle priority needs a cgroup"

    def as_borrower(self, task: TaskCgroup) -> TaskCgroup:
        return task

    def create(self, task: TaskCgroup, limits: Limits, split: Split) -> None:
        check_fits(task, split)

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:
        """There is no cgroup to make."""

    def set_limits(self, task: TaskCgroup, limits: Limits) -> None:
        """There is no cgroup to hold them."""

    def remove(self, task: TaskCgroup) -> None:
        """There is no cgroup to remove."""

    def tear_down(self) -> None:
        """There is no tree to remove."""

    def existing(self, but: Container[str] = ()) -> list[TaskCgroup]:
        return []

    def pids(self, task: TaskCgroup) -> list[int]:
        return sorted(ProcessFinder([task]).pids(task))

    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        finder = ProcessFinder([task])
        # Stop them all first: a stopped process cannot fork, and still leads to its children.
        stopped: set[int] = set()
        while running := [new for new in finder.scan()[task.name] if new.pid not in stopped]:
            for process in running:
                stop_process(process, with_group=process.session in finder.sessions)
                stopped.add(process.pid)
            if time.monotonic() >= deadline:
                break
        if stopped:
            kill_all(task.name, lambda: finder.pids(task), deadline=deadline)

    def oom_kills(self, task: TaskCgroup) -> int:
        return 0

    def usage(self, task: TaskCgroup) -> Usage:
        processes = ProcessFinder([task]).scan()[task.name]
        tick_ns = 10**9 // os.sysconf("SC_CLK_TCK")
        rss_bytes = sum(process.rss_pages for process in processes) * os.sysconf("SC_PAGE_SIZE")
        return Usage(
            user_ns=sum(process.user_ticks for process in processes) * tick_ns,
            system_ns=sum(process.system_ticks for process in processes) * tick_ns,
            memory_bytes=rss_bytes,
            rss_bytes=rss_bytes,
        )


def _pin(split: Split, tasks: Sequence[TaskCgroup], *, widen_shared: bool) -> list[Drift]:
    """Move the threads that are off their task's cpus, and describe each.

    A task may pin its own threads within its cpus, so a narrower mask is left alone, except that
    shared tasks must be widened to get released cpus back.
    """
    finder = ProcessFinder(tasks)
    found: dict[int, Drift] = {}
    for _ in range(MAX_PASSES):
        processes, before = finder.scan(), len(found)
        for task in sorted(tasks, key=lambda task: task.partition == "reserve"):
            cpus = allowed_cpus(task, split)
            threads = [tid for process in processes[task.name] for tid in threads_of(process.pid)]
            if threads and not cpus:
                raise CgroupError(f"cannot reserve every cpu: shared task {task.name} still runs")
            exact = widen_shared and task.partition == "share"
            for thread, mask in masks_of(threads):
                if thread in found or (mask == cpus if exact else mask <= cpus):
                    continue
                description = f"thread {thread} of {task.name} had cpus {mask} instead of {cpus}"
                try:
                    set_mask(thread, cpus)
                except CgroupError as error:
                    # One task's setuid child must not fail another's grant. Each audit reports it.
                    if not isinstance(error.__cause__, PermissionError):
                        raise
                    description += ", and is another user's, so it stays there"
                found[thread] = Drift(task.name, description)
        if len(found) == before:
            break
    return list(found.values())
