"""Keeps an owner from starting while a task outside corelet's tree may still be on its cpus.

Such a task's cpus are fixed when its driver is called, and it can be moved only once that call has
returned and the task has been found.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import attrs
import trio

from corelet.cgroupslib import (
    NO_CPUS,
    CgroupError,
    CpuSet,
    ForeignPlace,
    Ledger,
    Split,
    TaskCgroup,
    allowed_cpus,
    find_foreign_place,
    place_foreign,
)
from corelet.concurrency import Changes
from corelet.runtime.cores._run_cgroups import RunCgroup


def locate(cgroup: TaskCgroup, pid: int | None, born_on: CpuSet, split: Split) -> TaskCgroup:
    """Find the task of a process, and take over its cgroup if it has one. This blocks."""
    if pid is not None:
        found = attrs.evolve(cgroup, foreign=find_foreign_place(cgroup, pid, born_on))
        with contextlib.suppress(CgroupError):  # A cgroup that we may not write.
            place_foreign(found, split)
            return found
    return attrs.evolve(cgroup, foreign=ForeignPlace("unseen", cpus=born_on))


@attrs.define(eq=False)
class ForeignStarts:
    """The starts in flight of runs whose drivers choose their cgroups."""

    _ledger: Callable[[], Ledger]
    _runs: Callable[[], Mapping[str, RunCgroup]]
    _born_on: dict[str, CpuSet] = attrs.Factory(dict)
    # Runs that an earlier agent may have been starting, and how long to await their adoption.
    _expected: set[str] = attrs.Factory(set)
    _expected_until: float = 0
    _changes: Changes = attrs.Factory(Changes)

    def expect_restored(self, wait_s: float) -> None:
        self._expected = {run.id for run in self._runs().values() if _is_unknown(run.cgroup)}
        self._expected_until = trio.current_time() + wait_s

    @contextlib.contextmanager
    def starting(self, cgroup: TaskCgroup, born_on: CpuSet) -> Iterator[None]:
        if _is_unknown(cgroup):
            self._born_on[cgroup.name] = born_on
        try:
            yield
        finally:
            self.forget(cgroup.name)

    def forget(self, run_id: str) -> None:
        self._born_on.pop(run_id, None)
        self._expected.discard(run_id)
        self._changes.announce()

    async def wait_off_reserve(
        self, timeout_s: float, on_wait: Callable[[str], None] = lambda _: None
    ) -> None:
        """Return once no such run can be on a reserved cpu that is not its own, or raise."""
        if self._expected:
            with trio.move_on_at(self._expected_until):
                await self._changes.wait_until(lambda: not self._expected)
        if why := self._why_wait():
            on_wait(why)
            with trio.move_on_after(timeout_s):
                await self._changes.wait_until(lambda: not self._why_wait())
            if why := self._why_wait():
                raise CgroupError(f"waited {timeout_s:.0f}s, and still {why}")
        for run in self._runs().values():
            if run.cgroup.foreign and (cpus := self._taken(run, run.cgroup.foreign.cpus)):
                raise CgroupError(
                    f"cannot reserve cpus {cpus}: {self._name(run)} was started on them, and "
                    "corelet cannot find or move it. Stop that task, or start it after this one."
                )

    def _why_wait(self) -> str:
        for run_id, born_on in self._born_on.items():
            if (run := self._runs().get(run_id)) and (cpus := self._taken(run, born_on)):
                return f"{self._name(run)} is being started on cpus {cpus}, and cannot be moved yet"
        return ""

    def _taken(self, run: RunCgroup, cpus: CpuSet) -> CpuSet:
        if not cpus:
            return NO_CPUS
        ledger = self._ledger()
        return cpus & ledger.split.reserve - allowed_cpus(run.under(ledger), ledger.split)

    def _name(self, run: RunCgroup) -> str:
        assignment = self._ledger().assignments.get(run.alloc_id)
        return f"task {run.task} of {assignment.label if assignment else run.alloc_id}"


def _is_unknown(cgroup: TaskCgroup) -> bool:
    return cgroup.foreign is not None and cgroup.foreign.kind == "unknown"
