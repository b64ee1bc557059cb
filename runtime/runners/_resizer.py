"""Brings an allocation's running tasks to the size that an update in place has given them."""

from collections.abc import Callable, Mapping

import attrs
import trio

from corelet.cgroupslib import CgroupError, CpuSet, Limits, ResizeRequest
from corelet.concurrency import Backoff, Wakeup
from corelet.drivers import DriverError
from corelet.model import Allocation, EventType, resizes_live
from corelet.placement import resize_request_of
from corelet.runtime.runners._alloc_state import AllocState, Resized
from corelet.runtime.runners._context import Context
from corelet.runtime.runners._run import Run
from corelet.runtime.runners._task_runner import TaskRunner
from corelet.runtime.runners._task_state import ALIVE, NewEvent
from corelet.store import StoreError

RETRIES = Backoff(most_s=15)

_Size = tuple[CpuSet | None, Limits | None]


def resizable_tasks(alloc: Allocation) -> list[str]:
    return [task.name for task in alloc.group.tasks if resizes_live(alloc.job, alloc.group, task)]


@attrs.define(eq=False, kw_only=True)
class Resizer:
    """Compares what is in force with what is wanted, so it needs no record of its own."""

    _context: Context
    _tasks: Mapping[str, TaskRunner]  # Those that resize live.
    _state: Callable[[], AllocState]
    _report: Callable[[Resized], None]
    wakeup: Wakeup = attrs.field(init=False, factory=Wakeup)
    # These two last from a resize's first try until it is done.
    _before: dict[str, _Size] | None = attrs.field(init=False, default=None)
    _waits_for: int | None = attrs.field(init=False, default=None)  # The resize that said so.

    async def serve(self) -> None:
        failures = 0
        while True:
            state = self._state()
            alloc = state.setup.alloc
            try:
                if state.is_prepared and not state.is_ending and not self._is_any_starting():
                    await self._bring_to(alloc, state.progress.resizes_done)
            except (CgroupError, DriverError, StoreError) as error:
                self._say_waiting(alloc, str(error))
                with trio.move_on_after(RETRIES.delay_s(failures := failures + 1)):
                    while self._state().setup.alloc is alloc:
                        await self.wakeup.wait()
            else:
                failures = 0
                await self.wakeup.wait()

    def _is_any_starting(self) -> bool:
        """Whether a run is being started or adopted. Its driver cannot be told until then."""
        return any(task.is_launching for task in self._tasks.values())

    def _runs(self) -> list[Run]:
        running = (task.run for task in self._tasks.values() if task.record.phase in ALIVE)
        return [run for run in running if run and run.is_launched]

    async def _bring_to(self, alloc: Allocation, done: int) -> None:
        request = resize_request_of(alloc, self._context.node())
        if done == alloc.resizes and self._before is None and self._is_in_force(request):
            return
        self._before = self._before or self._sizes(alloc)
        resizes, runs = self._context.cores.resizes, [(run, run.limits) for run in self._runs()]
        for run, limits in runs:  # First, so that a resize that has to wait changes nothing.
            await resizes.check_memory(run.id, limits)
        if request.cores:
            await resizes.set_cpus(request)
        for run, limits in runs:
            if run in self._runs():
                await run.resize(limits)
        for name, size in self._sizes(alloc).items():
            if _differs(self._before[name], size):
                self._tasks[name].send(NewEvent.of(EventType.SETUP, _describe(size)))
        self._before = self._waits_for = None
        self._report(Resized(alloc.resizes, self._context.assignment_of(alloc.id)))

    def _is_in_force(self, request: ResizeRequest) -> bool:
        assignment = self._context.assignment_of(request.alloc_id)
        has_cpus = assignment is None or request.is_met_by(assignment)
        return has_cpus and all(run.sized_to == run.limits for run in self._runs())

    def _sizes(self, alloc: Allocation) -> dict[str, _Size]:
        assignment = self._context.assignment_of(alloc.id)
        runs = self._context.cores.run_cgroups()
        limits = {run.task: run.limits for run in runs if run.alloc_id == alloc.id}
        return {
            name: (assignment.cpus.get(name) if assignment else None, limits.get(name))
            for name in self._tasks
        }

    def _say_waiting(self, alloc: Allocation, why: str) -> None:
        if self._waits_for != alloc.resizes:  # A task keeps only ten events.
            self._waits_for = alloc.resizes
            for task in self._tasks.values():
                if task.record.phase != "dead":
                    task.send(NewEvent.of(EventType.SETUP, f"Waiting to resize: {why}"))


def _differs(before: _Size, after: _Size) -> bool:
    return before[0] != after[0] or (None not in (before[1], after[1]) and before[1] != after[1])


def _describe(size: _Size) -> str:
    cpus, limits = size
    parts = [f"cpus {cpus}"] if cpus else [f"{limits.cpu_mhz} MHz"] if limits else []
    if limits:
        most = {0: "", -1: ", with no hard limit"}.get(limits.memory_max_mb)
        most = f", up to {limits.memory_max_mb} MB" if most is None else most
        parts.append(f"{limits.memory_mb} MB of memory{most}")
    return f"Resized to {' and '.join(parts)}"
