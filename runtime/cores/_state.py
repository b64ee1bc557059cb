"""The ledger and the runs' cgroups, and every change to them, with the kernel kept in step.

A grant is saved, then taken from every shared task and read back, and only then answered.
A release waits for the allocation's cgroups to be gone, and deletes the saved assignment last.
"""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import attrs
import trio

from corelet.cgroupslib import (
    NO_CPUS,
    CgroupError,
    CpuAssignment,
    CpuSet,
    ForeignPlace,
    Ledger,
    Limits,
    Partitions,
    Picker,
    Shortage,
    Split,
    TaskCgroup,
)
from corelet.concurrency import Changes
from corelet.runtime.cores._affinity_only import AffinityOnlyTasks
from corelet.runtime.cores._foreign_runs import locate
from corelet.runtime.cores._lending import Lenders
from corelet.runtime.cores._reassign import (
    explain_missing_cpus,
    find_evictions,
    find_moves,
    reassign,
)
from corelet.runtime.cores._reports import CpuReports
from corelet.runtime.cores._run_cgroups import (
    RUN_CGROUPS,
    RunCgroup,
    account_for,
    load_run_cgroups,
    reconcile,
)
from corelet.runtime.cores._waiters import Waiter, Waiters
from corelet.runtime.node._machine import ChangingMachine
from corelet.store import Kind, Store, StoreError

GRANTS = Kind("grant", CpuAssignment)

KILL_TIMEOUT_S = 10.0

# Where a partition could not be made of every cpu, the host counts as one more shared task.
_THE_HOST = CpuAssignment(alloc_id="", label="the rest of the machine", cpus={}, has_shared=True)

T = TypeVar("T")


class RunBlocking(Protocol):
    """Runs a blocking function off the event loop, as `trio.to_thread.run_sync` does."""

    def __call__(self, function: Callable[..., T], /, *arguments: Any) -> Awaitable[T]: ...


@attrs.define(eq=False, kw_only=True)
class CpuManagerState:
    """What the `CpuManager` actor owns. Anyone may read it, but only the actor calls its methods.

    The calls run one at a time, and none awaits a driver or a runner.
    """

    _partitions: Partitions
    _store: Store
    _inventory: Store
    _pick: Picker
    _confine_agent: Callable[[Split], None]
    _machine: ChangingMachine
    _blocking: RunBlocking
    _reports: CpuReports
    _waiters: Waiters
    _lenders: Lenders
    _on_reassigned: Callable[[], None]  # It must move the tasks that have no cgroup.

    ledger: Ledger = attrs.field(init=False)
    run_cgroups: dict[str, RunCgroup] = attrs.field(init=False, factory=dict)
    inventoried: frozenset[str] = attrs.field(init=False, default=frozenset())  # At the restore.
    affinity_shared: AffinityOnlyTasks = attrs.field(init=False, factory=AffinityOnlyTasks)
    affinity_owners: AffinityOnlyTasks = attrs.field(init=False, factory=AffinityOnlyTasks)
    audited: Changes = attrs.field(init=False, factory=Changes)
    # Allocations that are over or unknown. Each keeps its cpus until its last cgroup is gone.
    _finished: set[str] = attrs.field(init=False, factory=set)
    _unclaimed: set[str] = attrs.field(init=False, factory=set)
    _verified: CpuSet = attrs.field(init=False, default=NO_CPUS)  # Read back as out of `share`.
    _lent: CpuSet | None = attrs.field(init=False, default=NO_CPUS)  # As read back, if it was.

    def current(self, cgroup: TaskCgroup) -> TaskCgroup:
        """Bring a caller's copy up to date with the ledger, as the run's cpus may have changed."""
        run = self.run_cgroups.get(cgroup.name)
        return run.under(self.ledger) if run else cgroup

    def has_runs(self, alloc_id: str) -> bool:
        return any(run.alloc_id == alloc_id for run in self.run_cgroups.values())

    async def kill(self, cgroup: TaskCgroup) -> None:
        """Kill a run's processes. This changes no record, so it may be called outside the actor."""
        kill = functools.partial(self._partitions.kill, timeout_s=KILL_TIMEOUT_S)
        await self._blocking(kill, cgroup)

    async def restore(self) -> None:
        self.ledger = Ledger(self._partitions.usable, await self._store.load(GRANTS))
        existing = functools.partial(self._blocking, self._partitions.existing)
        self.run_cgroups, self.inventoried = await load_run_cgroups(
            self._store, self._inventory, existing
        )
        if not all(run.agrees_with(self.ledger) for run in self.run_cgroups.values()):
            await self._reconcile_with_kernel()
        for run in self.run_cgroups.values():
            if not (run.is_unrecorded or run.id in self.inventoried):
                self._inventory.stage(RUN_CGROUPS, run.id, run)
            if run.is_shared and not run.cgroup.path:
                self.affinity_shared.expect(run.id)
        self._unclaimed = {run.alloc_id for run in self.run_cgroups.values() if run.is_unrecorded}
        await self._lenders.restore(self.run_cgroups.values(), self.ledger)
        self.ledger = self._lenders.enter_into(self.ledger)
        await self._reassign(self._partitions.usable)
        await self._release_unclaimed()
        await self.reapply()

    async def _reconcile_with_kernel(self) -> None:
        """Correct a ledger that does not explain every run, since it is lost or out of date."""
        seen, unseen = [], []
        for run_id, run in self.run_cgroups.items():
            if await self._blocking(self._partitions.pids, run.cgroup):
                seen.append(run)
            elif run_id in self.inventoried:  # Its driver may still be starting it.
                unseen.append(run)
        before, leave_one = self.ledger, self._partitions.must_leave_a_cpu
        self.ledger = reconcile(before, seen, unseen, must_leave_a_cpu=leave_one)
        for alloc_id, assignment in before.assignments.items():
            if self.ledger.assignments.get(alloc_id) != assignment:
                self._store.stage(GRANTS, alloc_id, None)
        for run in list(self.run_cgroups.values()):
            if not run.agrees_with(self.ledger):
                await self._kill_misplaced(run)

    async def find_unrecorded_cgroups(self) -> None:
        """Take note of the cgroups that have appeared in our trees since the restore."""
        for cgroup in await self._blocking(self._partitions.existing, self.run_cgroups):
            if cgroup.name not in self.run_cgroups:  # Two trees may each have one of this name.
                run = self.run_cgroups[cgroup.name] = RunCgroup.unrecorded(cgroup)
                self._unclaimed.add(run.alloc_id)
                if run.is_shared and self.ledger.split.share:
                    self.ledger = account_for(self.ledger, [run])
                else:  # Its cpus have an owner.
                    await self._kill_misplaced(run)

    async def _kill_misplaced(self, run: RunCgroup) -> None:
        """Kill a run that is on another task's cpus. It has none on which to stop gracefully."""
        with self._reports.repairing():
            if pids := await self._blocking(self._partitions.pids, run.cgroup):
                self._reports.killing_unrecorded(run, pids)
                await self.kill(run.cgroup)
            await self._remove(run.id)

    async def enqueue(self, waiter: Waiter) -> None:
        self._waiters.add(waiter)
        await self._release_unclaimed()
        await self._waiters.serve(self._try_grant)

    async def serve_waiters(self) -> None:
        await self._waiters.serve(self._try_grant)

    def ledger_for_decisions(self) -> Ledger:
        leave_one = self._partitions.must_leave_a_cpu
        return self.ledger.with_assignment(_THE_HOST) if leave_one else self.ledger

    async def _try_grant(self, waiter: Waiter, head: Waiter | None) -> CpuAssignment | Shortage:
        request = waiter.request
        decision = self.ledger_for_decisions().decide(request, self._pick)
        if isinstance(decision, Shortage):
            if decision.will_pass:
                return decision
            fix = "" if decision.kind == "no-choice" else ". Lower resources.cores, or stop a job."
            raise CgroupError(decision.message + fix)
        if decision != self.ledger.assignments.get(request.alloc_id):
            if head is not None and request.cores:
                return Shortage("too-early", f"{head.request.label} is ahead, and {head.why}", True)
            waited_s = trio.current_time() - waiter.asked_at
            decision = self.ledger.with_decision(
                decision, request, time.time_ns(), waited_s, waiter.why
            )
            await self._grant(decision)
        return decision

    async def _grant(self, assignment: CpuAssignment) -> None:
        """Save an assignment, apply it and read it back. If any step fails, all are undone."""
        alloc_id, after = assignment.alloc_id, self.ledger.with_assignment(assignment)
        self._store.stage(GRANTS, alloc_id, assignment)
        if assignment.cpus or assignment.devices:
            try:
                await self._store.flush()
                await self._apply(after)
            except (StoreError, CgroupError):
                await self.reapply()
                self._store.stage(GRANTS, alloc_id, self.ledger.assignments.get(alloc_id))
                raise
        self.ledger = after
        if assignment.cpus:
            self._record_moved_runs({alloc_id})  # A rebuilt assignment may have had other cpus.
            self._reports.changed("reserved", assignment, after.split)

    async def mark_stopping(self, alloc_id: str) -> None:
        if assignment := self.ledger.assignments.get(alloc_id):
            self.ledger = self.ledger.with_assignment(attrs.evolve(assignment, stopping=True))

    async def finish(self, alloc_id: str) -> None:
        self._waiters.drop(alloc_id)
        self._finished.add(alloc_id)
        await self.mark_stopping(alloc_id)
        await self._release_if_empty(alloc_id)
        await self._waiters.serve(self._try_grant)

    async def _release_if_empty(self, alloc_id: str) -> None:
        if self.has_runs(alloc_id):
            return
        self._finished.discard(alloc_id)
        self._unclaimed.discard(alloc_id)
        if assignment := self.ledger.assignments.get(alloc_id):
            self.ledger = self.ledger.without(alloc_id)
            if assignment.cpus:
                await self.reapply()
            self._store.stage(GRANTS, alloc_id, None)
            self._reports.changed("released", assignment, self.ledger.split)

    async def keep_only(self, known: frozenset[str]) -> None:
        self._unclaimed |= self.ledger.assignments.keys() - known
        await self._release_unclaimed()

    async def _release_unclaimed(self) -> None:
        for alloc_id in list(self._unclaimed):
            await self.mark_stopping(alloc_id)
            for run_id, run in list(self.run_cgroups.items()):
                # A run that has a record keeps its cgroup until its driver has destroyed it.
                if run.alloc_id == alloc_id and run.is_unrecorded:
                    with contextlib.suppress(CgroupError):  # The next audit tries again.
                        if not await self._blocking(self._partitions.pids, run.cgroup):
                            await self._remove(run_id)
            await self._release_if_empty(alloc_id)

    async def assign_cgroup(
        self,
        alloc_id: str,
        task: str,
        run_id: str,
        preferred: CpuSet,
        is_affinity_only: bool,
        joins_lending: bool,
        is_foreign: bool = False,
    ) -> TaskCgroup:
        if run_id not in self.run_cgroups:
            self._check_has_its_cpus(alloc_id, task)
            assignment = self.ledger.assignments[alloc_id]
            reserved = assignment.cpus.get(task, NO_CPUS)
            cgroup = self._partitions.plan(run_id, reserved=reserved, preferred=preferred)
            cgroup = attrs.evolve(cgroup, mems=assignment.mems.get(task, NO_CPUS))
            cgroup = cgroup.without_cgroup() if is_affinity_only else cgroup
            cgroup = attrs.evolve(cgroup, foreign=ForeignPlace()) if is_foreign else cgroup
            run = RunCgroup(alloc_id, task, cgroup)
            self.save_run(await self._lenders.join(run, self.ledger) if joins_lending else run)
            await self._update_lenders()
        return self.run_cgroups[run_id].cgroup

    async def locate(self, cgroup: TaskCgroup, pid: int | None, born_on: CpuSet) -> TaskCgroup:
        found = await self._blocking(locate, self.current(cgroup), pid, born_on, self.ledger.split)
        if run := self.run_cgroups.get(cgroup.name):
            self.save_run(attrs.evolve(run, cgroup=attrs.evolve(run.cgroup, foreign=found.foreign)))
        if found.foreign and found.foreign.kind == "pinned":
            await self._apply(self.ledger)
        return found

    async def pause_lending(self, run_id: str, why: str) -> None:
        self._lenders.pause(run_id, why)
        await self._update_lenders()

    async def resume_lending(self, run_id: str) -> None:
        self._lenders.resume(run_id)
        await self._update_lenders()

    async def _update_lenders(self) -> None:
        before, self.ledger = self.ledger, self._lenders.enter_into(self.ledger)
        if self.ledger is not before:
            await self.reapply()
        self._lenders.changed.announce()

    def save_run(self, run: RunCgroup) -> None:
        self.run_cgroups[run.id] = run
        if not run.is_unrecorded:
            self._store.stage(RUN_CGROUPS, run.id, run)
            self._inventory.stage(RUN_CGROUPS, run.id, run)

    def _record_moved_runs(self, alloc_ids: set[str]) -> list[TaskCgroup]:
        """Keep the evidence of these allocations' runs in step with the ledger. Gives the moved."""
        moved = []
        for run in [run for run in self.run_cgroups.values() if run.alloc_id in alloc_ids]:
            if (cgroup := run.to_record(self.ledger)) != run.cgroup:
                self.save_run(attrs.evolve(run, cgroup=cgroup))
                moved.append(run.to_apply(self.ledger))
        return moved

    async def assume_limits(self, run_id: str, limits: Limits) -> None:
        if (run := self.run_cgroups.get(run_id)) and run.limits is None and not run.is_unrecorded:
            run = self.run_cgroups[run_id] = attrs.evolve(run, limits=limits)
            self._store.stage(RUN_CGROUPS, run_id, run)

    async def create(self, cgroup: TaskCgroup, limits: Limits) -> None:
        if run := self.run_cgroups.get(cgroup.name):
            self._check_has_its_cpus(run.alloc_id, run.task)
        split = self.ledger.split
        if not split.reserve <= self._verified or self._lent != split.lent:
            await self._apply(self.ledger)  # An earlier apply failed.
        await self.call_on_cgroup(self._partitions.create, cgroup, limits)
        await self.assume_limits(cgroup.name, limits)

    def _check_has_its_cpus(self, alloc_id: str, task: str) -> None:
        if why := explain_missing_cpus(self.ledger, alloc_id, task):
            raise CgroupError(why)

    async def remove_cgroup(self, run_id: str) -> None:
        if run := self.run_cgroups.get(run_id):
            await self._remove(run_id)
            await self._update_lenders()
            if run.alloc_id in self._finished | self._unclaimed:
                await self._release_if_empty(run.alloc_id)
                await self._waiters.serve(self._try_grant)

    async def _remove(self, run_id: str) -> None:
        await self._blocking(self._partitions.remove, self.run_cgroups[run_id].cgroup)
        del self.run_cgroups[run_id]
        self._lenders.remove(run_id)
        self.affinity_shared.leave(run_id)
        self.affinity_owners.leave(run_id)
        self._store.stage(RUN_CGROUPS, run_id, None)
        self._inventory.stage(RUN_CGROUPS, run_id, None)

    async def call_on_cgroup(self, function: Callable[..., T], cgroup: TaskCgroup, value: Any) -> T:
        """Call `function(cgroup, value, split)` in a thread, with the ledger's present cpus.

        With a function that only reads, it may be called outside the actor.
        """
        return await self._blocking(function, self.current(cgroup), value, self.ledger.split)

    async def _apply(self, ledger: Ledger) -> None:
        self._verified &= ledger.split.reserve
        if ledger.split.lent != self._lent:
            self._lent = None
        await self._blocking(self._partitions.apply, ledger.split, self._cgroups(ledger))
        self._verified = ledger.split.reserve
        if self._lent is None:
            self._lent = ledger.split.lent
            self._reports.lent_changed(ledger.split)
        self._lenders.report(ledger)
        self._reports.check_isolation(ledger)
        await self._blocking(self._confine_agent, ledger.split)

    async def apply_or_raise(self) -> None:
        await self._apply(self.ledger)

    async def reapply(self) -> None:
        """Apply the ledger after a change that grants nothing, and so may fail without harm."""
        with self._reports.repairing():
            await self._apply(self.ledger)

    async def audit(self, after_write: bool) -> None:
        # Each grant writes to a cpuset, and a large machine's topology is thousands of files.
        read = self._machine.recheck_usable_cpus if after_write else self._machine.read_usable_cpus
        with self._reports.repairing():
            await self._reassign(await self._blocking(read))
        await self._release_unclaimed()
        await self._update_lenders()
        await self._waiters.serve(self._try_grant)
        split, cgroups = self.ledger.split, self._cgroups(self.ledger)
        limits = {run.id: run.limits for run in self.run_cgroups.values() if run.limits}
        with self._reports.repairing():
            drifts = await self._blocking(self._partitions.audit, split, cgroups, limits)
            self._reports.drifted(drifts, self.run_cgroups)
            await self._blocking(self._confine_agent, split)
        self._reports.check_isolation(self.ledger)
        self.audited.announce()

    async def _reassign(self, usable: CpuSet) -> None:
        """Replace the cpus that owners have lost, and end the runs that are left short."""
        before = self.ledger
        if usable != before.usable:
            await self._blocking(self._partitions.resize, usable)
            self._reports.machine_changed(before.usable, usable)
        leave_one = self._partitions.must_leave_a_cpu
        after = self.ledger = reassign(
            before, usable, self._pick, self._machine.near, must_leave_a_cpu=leave_one
        )
        moves = find_moves(before, after)
        for move in moves:
            self._store.stage(GRANTS, move.alloc_id, after.assignments[move.alloc_id])
            self._reports.moved(move, after)
        moved = self._record_moved_runs({move.alloc_id for move in moves})
        await self._evict()
        if after == before:
            return
        for store in self._inventory, self._store:
            with contextlib.suppress(StoreError):  # A full disk must not hold up the move.
                await store.flush()
        await self.reapply()
        for cgroup in moved:
            with contextlib.suppress(CgroupError):  # It is on fewer cpus, but they are its own.
                await self._blocking(self._partitions.widen, cgroup)
        self._on_reassigned()

    async def _evict(self) -> None:
        evictions = find_evictions(self.ledger, self.run_cgroups.values())
        self._reports.evicted(evictions)
        for eviction in evictions:
            if not eviction.has_a_cpu:  # So the kernel has put it on its neighbours' cpus.
                with self._reports.repairing():
                    await self.kill(eviction.run.cgroup)

    def _cgroups(self, ledger: Ledger) -> list[TaskCgroup]:
        return [run.to_apply(ledger) for run in self.run_cgroups.values()]
