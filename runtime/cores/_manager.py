"""The actor that decides who has which cpu, and the calls that others make on it."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

import structlog
import trio

from corelet.cgroupslib import (
    CgroupError,
    CpuAssignment,
    CpuRequest,
    CpuSet,
    Ledger,
    Limits,
    Partitions,
    Picker,
    RunQueueCounter,
    RunQueueTimes,
    Split,
    TaskCgroup,
    allowed_cpus,
    find_escape,
)
from corelet.concurrency import CallQueue, keep_running
from corelet.runtime.cores._foreign_runs import ForeignStarts
from corelet.runtime.cores._lender_watch import LenderWatch
from corelet.runtime.cores._lending import Lenders
from corelet.runtime.cores._readings import Reading, take_readings
from corelet.runtime.cores._reports import (
    CpuChange,
    CpuEvent,
    CpuManagerCounts,
    CpuReports,
    log_cpu_change,
)
from corelet.runtime.cores._resize_steps import ResizeSteps
from corelet.runtime.cores._resizing import Resizes
from corelet.runtime.cores._run_cgroups import RunCgroup
from corelet.runtime.cores._state import CpuManagerState, RunBlocking
from corelet.runtime.cores._waiters import Waiter, Waiters
from corelet.runtime.node._machine import ChangingMachine
from corelet.store import Store

WAIT_FOR_CPUS_S = 300.0
WAIT_FOR_ADOPTION_S = 30.0  # A run that takes longer had not started.
AUDIT_EVERY_S = 15.0

log = structlog.get_logger()


class CpuManager:
    """Grants and releases cpus, makes each run's cgroup, and audits the kernel.

    The actor never awaits a driver or a runner. Whatever may wait on one runs in the caller's task.
    """

    def __init__(
        self,
        *,
        partitions: Partitions,
        store: Store,
        inventory: Store,
        pick: Picker,
        confine_agent: Callable[[Split], None],  # Blocks. Keeps our own processes off `reserve`.
        machine: ChangingMachine,
        blocking: RunBlocking = trio.to_thread.run_sync,
        on_change: Callable[[CpuChange], None] = log_cpu_change,
        physical_cores: Callable[[], tuple[CpuSet, ...]] = tuple,
        new_wait_counter: Callable[[], RunQueueCounter] = RunQueueCounter,
    ) -> None:
        self.partitions, self.blocking = partitions, blocking
        self._calls, self._reports = CallQueue(), CpuReports(partitions, on_change)
        self._unconfirmed: set[str] = set()  # Restored allocations: see `grant`.
        self._new_wait_counter = new_wait_counter
        self._lenders = Lenders(
            partitions=partitions,
            blocking=blocking,
            reports=self._reports,
            physical_cores=physical_cores,
            on_added=self._watch_lender,
        )
        self._state = CpuManagerState(
            partitions=partitions,
            store=store,
            inventory=inventory,
            pick=pick,
            confine_agent=confine_agent,
            machine=machine,
            blocking=blocking,
            reports=self._reports,
            waiters=Waiters(self._reports),
            lenders=self._lenders,
            on_reassigned=self._start_repinning,
        )
        steps = ResizeSteps(
            state=self._state,
            partitions=partitions,
            store=store,
            inventory=inventory,
            blocking=blocking,
            reports=self._reports,
        )
        self.resizes = Resizes(
            state=self._state,
            steps=steps,
            calls=self._calls,
            move_neighbours_away=self._move_neighbours_away,
            widen_neighbours=self._repin_shared,
        )
        self._foreign = ForeignStarts(self.statistics, lambda: self._state.run_cgroups)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            await self._state.restore()  # No call is served before this has ended.
            self._foreign.expect_restored(WAIT_FOR_ADOPTION_S)
            self._nursery.start_soon(self._calls.serve)
            task_status.started()
            while True:
                await trio.sleep(AUDIT_EVERY_S)
                await self.audit()

    def statistics(self) -> Ledger:
        return self._state.ledger

    def run_cgroups(self) -> list[RunCgroup]:
        return list(self._state.run_cgroups.values())

    def current(self, cgroup: TaskCgroup) -> TaskCgroup:
        return self._state.current(cgroup)

    @property
    def inventoried(self) -> frozenset[str]:
        """The ids of the runs that the inventory had when this agent started."""
        return self._state.inventoried

    def assume_limits(self, run_id: str, limits: Limits) -> None:
        """Have the audit hold an adopted run to these limits, unless its own are on record."""
        if (run := self._state.run_cgroups.get(run_id)) and run.limits is None:
            self._calls.post(self._state.assume_limits, run_id, limits)

    async def read_kernel(self) -> list[Reading]:
        """Read every thread's mask. The actor does it, so the ledger cannot change meanwhile."""
        read = functools.partial(self.blocking, take_readings, self.partitions)
        return await self._calls.call(lambda: read(self._state.ledger, self.run_cgroups()))

    def counts(self) -> CpuManagerCounts:
        return self._reports.counts

    async def next_event(self) -> CpuEvent:
        """Wait for the next event. They are queued, so those of the restore are not lost."""
        return await self._reports.events.receive()

    async def audit(self, *, after_write: bool = False) -> None:
        """Look at the machine and the cgroups now, and repair what has changed."""
        try:
            await self._calls.call(self._state.audit, after_write)
        except Exception:
            self._reports.count(failed_repairs=1)
            log.exception("a fault in the audit, which will run again")

    async def find_unrecorded_cgroups(self) -> None:
        await self._calls.call(self._state.find_unrecorded_cgroups)

    async def wait_audited(self) -> None:
        await self._state.audited.wait()

    async def grant(self, request: CpuRequest, on_wait: Callable[[str], None]) -> CpuAssignment:
        """Give an allocation its cpus. Call `release` later, even if refused or cancelled."""
        restored = self._state.ledger.assignments.get(request.alloc_id)
        waiter = Waiter(request, on_wait)
        self._calls.post(self._state.enqueue, waiter)
        with trio.move_on_after(WAIT_FOR_CPUS_S):
            await waiter.answered.wait()
        if waiter.answer is None:
            raise CgroupError(f"waited {WAIT_FOR_CPUS_S:.0f}s, and still {waiter.why}")
        if isinstance(waiter.answer, CgroupError):
            raise waiter.answer
        # An earlier agent may have died between saving the assignment and moving the neighbours.
        # A run shows that it got further, so a driver that is down now need not fail the owner.
        was_in_force = waiter.answer == restored and self._state.has_runs(request.alloc_id)
        if request.cores and not was_in_force:
            await self._move_neighbours_away(on_wait)
        elif request.cores:  # The state may be an older one, so the next start moves them.
            self._unconfirmed.add(request.alloc_id)
        return waiter.answer

    async def _move_neighbours_away(self, on_wait: Callable[[str], None] = lambda _: None) -> None:
        """Move the shared tasks that are in no cgroup of ours off the reserved cpus, or raise."""
        await self._foreign.wait_off_reserve(WAIT_FOR_CPUS_S, on_wait)
        with trio.move_on_after(WAIT_FOR_ADOPTION_S):
            await self._state.affinity_shared.wait_none_expected()
        stuck = await self._repin_shared()
        if stuck and self.partitions.level != "affinity":  # That level is only best effort.
            raise CgroupError(f"cannot reserve cpus: {stuck[0]}")

    def expect_release(self, alloc_id: str) -> None:
        """Mark an allocation as stopping, so that a request for its cpus waits for them."""
        self._calls.post(self._state.mark_stopping, alloc_id)

    async def release(self, alloc_id: str) -> None:
        share = self._state.ledger.split.share
        await self._calls.call(self._state.finish, alloc_id)
        if self._state.ledger.split.share != share:
            await self._repin_shared()

    def keep_only(self, alloc_ids: Collection[str]) -> None:
        """Release what was restored for any other allocation, as soon as its cgroups are empty."""
        self._calls.post(self._state.keep_only, frozenset(alloc_ids))

    async def assign_cgroup(
        self,
        alloc_id: str,
        task: str,
        run_id: str,
        preferred: CpuSet,
        *,
        is_affinity_only: bool,
        joins_lending: bool = False,  # An owner then lends, and a shared task borrows.
        is_foreign: bool = False,  # Its driver may put it elsewhere, so it is `locate`d.
    ) -> TaskCgroup:
        """Choose a run's cgroup and stage its record. It is made later, by `starting`."""
        where = alloc_id, task, run_id, preferred
        return await self._calls.call(
            self._state.assign_cgroup, *where, is_affinity_only, joins_lending, is_foreign
        )

    @contextlib.asynccontextmanager
    async def starting(
        self, cgroup: TaskCgroup, limits: Limits | None, pin: Callable[[CpuSet], Awaitable[None]]
    ) -> AsyncIterator[CpuSet]:
        """Wrap a start, or with no `limits` an adoption. Gives the cpus to start on."""

        async def repin() -> None:
            if cpus := self._cpus_of(cgroup):  # To an engine, no cpus would mean all of them.
                await pin(cpus)

        if limits is not None:
            run = self._state.run_cgroups.get(cgroup.name)
            if run and not run.is_shared and run.alloc_id in self._unconfirmed:
                await self._move_neighbours_away()
                self._unconfirmed.discard(run.alloc_id)
            await self._calls.call(self._state.create, cgroup, limits)
        async with contextlib.AsyncExitStack() as stack:
            if not cgroup.path:
                is_shared = cgroup.partition == "share"
                tasks = self._state.affinity_shared if is_shared else self._state.affinity_owners
                await stack.enter_async_context(tasks.joining(cgroup.name, repin))
            cpus = self._cpus_of(cgroup)
            born_on = self.partitions.usable if limits is None else cpus
            stack.enter_context(self._foreign.starting(self.current(cgroup), born_on))
            yield cpus
            if limits is None and not cgroup.path:
                with contextlib.suppress(CgroupError):  # The task has been told.
                    await repin()  # The machine may have changed while no agent ran.

    async def locate(self, cgroup: TaskCgroup, pid: int | None, born_on: CpuSet) -> TaskCgroup:
        """Find where a driver has put a task, and move it to its present cpus. In `starting`."""
        return await self._calls.call(self._state.locate, cgroup, pid, born_on)

    async def create_child(self, cgroup: TaskCgroup, name: str) -> None:
        create = self.partitions.create_child
        await self._calls.call(self._state.call_on_cgroup, create, cgroup, name)

    async def find_escape(self, cgroup: TaskCgroup, pid: int) -> str | None:
        if cgroup.foreign and cgroup.foreign.kind != "inside":
            return None  # `locate` has dealt with it.
        if not cgroup.path and cgroup.partition == "share":
            return None  # It may be on its way off a cpu that is being granted.
        run = self._state.run_cgroups.get(cgroup.name)
        if not cgroup.path and run and run.cgroup != self.current(cgroup):
            return None  # Or off one that it is giving up.
        if cgroup.path and not await self._state.call_on_cgroup(find_escape, cgroup, pid):
            return None  # From here on, each change of cpus is read back from its cgroup.
        # Only in the actor is the kernel sure to be in step with the ledger.
        return await self._calls.call(self._state.call_on_cgroup, find_escape, cgroup, pid)

    async def kill(self, cgroup: TaskCgroup) -> None:
        await self._state.kill(cgroup)

    async def remove_cgroup(self, run_id: str) -> None:
        """Kill what is left of a run, and remove its cgroup. Only after its driver's destroy."""
        if run := self._state.run_cgroups.get(run_id):
            await self.kill(run.cgroup)
        # Even with no record: a cancelled caller's `assign_cgroup` may still be in the queue.
        await self._calls.call(self._state.remove_cgroup, run_id)
        self._foreign.forget(run_id)

    def _watch_lender(self, run_id: str) -> None:
        counter, state = self._new_wait_counter(), self._state

        def is_borrowed() -> bool:
            run = state.run_cgroups.get(run_id)
            is_lent = run and run.under(state.ledger).reserved & state.ledger.split.lent
            return bool(is_lent) and any(other.borrows for other in state.run_cgroups.values())

        async def read() -> RunQueueTimes:
            if run := state.run_cgroups.get(run_id):
                await self.blocking(lambda: counter.read(self.partitions.pids(run.cgroup)))
            return counter.total

        watch = LenderWatch(
            changed=self._lenders.changed,
            is_over=lambda: run_id not in self._lenders,
            is_borrowed=is_borrowed,
            read=read,
            pause=lambda why: self._calls.call(state.pause_lending, run_id, why),
            resume=lambda: self._calls.call(state.resume_lending, run_id),
        )
        self._nursery.start_soon(keep_running, "the watch on a lender's wait", watch.serve)

    def _cpus_of(self, cgroup: TaskCgroup) -> CpuSet:
        return allowed_cpus(self.current(cgroup), self._state.ledger.split)

    async def _repin_shared(self) -> list[CgroupError]:
        if not self._state.affinity_shared:
            return []
        errors = await self._state.affinity_shared.repin_all()
        await self._calls.call(self._state.reapply)  # It catches the tasks that were starting.
        return errors

    def _start_repinning(self) -> None:
        for move in self._repin_shared, self._state.affinity_owners.repin_all:
            self._nursery.start_soon(keep_running, "the moving of tasks with no cgroup", move)
