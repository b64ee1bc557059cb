"""The actor that owns the ledger, and keeps the kernel in step with it.

A grant is saved, then taken from every shared task and read back, and only then answered.
A release waits for the allocation's cgroups to be gone, and deletes the saved grant last.
The actor never awaits a driver or a runner: whatever may wait on them runs in the caller's task.
"""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any, Protocol, TypeVar

import attrs
import trio

from corelet.cgroupslib import (
    NO_CPUS,
    Ask,
    CgroupError,
    CpuSet,
    Holding,
    Ledger,
    Limits,
    Partitions,
    Picker,
    Shortage,
    Split,
    TaskCgroup,
    find_escape,
)
from corelet.runtime._core_readings import Reading, take_readings
from corelet.runtime._core_reports import CoreCounts, CoreReports, Notice
from corelet.runtime._core_waiters import Waiter, Waiters
from corelet.runtime._followers import Followers
from corelet.runtime._machine import ChangingMachine
from corelet.runtime._mailbox import CallQueue
from corelet.runtime._refit import describe_debt, find_evictions, find_moves, refit, reseat
from corelet.runtime._seats import Seat, account_for
from corelet.runtime._store import Store, StoreError

WAIT_FOR_CPUS_S = 300.0
WAIT_FOR_ADOPTION_S = 30.0  # A run that takes longer had not started.
AUDIT_EVERY_S = 15.0
KILL_TIMEOUT_S = 10.0

# Where a partition could not be made of every cpu, the host counts as one more shared task.
_THE_HOST = Holding(alloc_id="", label="the rest of the machine", cpus={}, has_shared=True)

T = TypeVar("T")


class RunBlocking(Protocol):
    def __call__(self, function: Callable[..., T], /, *arguments: Any) -> Awaitable[T]: ...


@attrs.define(eq=False, kw_only=True)
class Cores:
    partitions: Partitions
    _store: Store
    _pick: Picker
    _confine_agent: Callable[[Split], None]  # Blocks. Keeps our own processes off `reserve`.
    _machine: ChangingMachine
    blocking: RunBlocking = trio.to_thread.run_sync

    _ledger: Ledger = attrs.field(init=False)
    _seats: dict[str, Seat] = attrs.field(init=False, factory=dict)
    _reports: CoreReports = attrs.field(init=False, factory=CoreReports)
    _waiters: Waiters = attrs.field(
        init=False, default=attrs.Factory(lambda self: Waiters(self._reports), takes_self=True)
    )
    # Allocations that are over or unknown. Each keeps its cpus until its last cgroup is gone.
    _finished: set[str] = attrs.field(init=False, factory=set)
    _unclaimed: set[str] = attrs.field(init=False, factory=set)
    _followers: Followers = attrs.field(init=False, factory=Followers)
    _loose_owners: Followers = attrs.field(init=False, factory=Followers)  # With no cgroup.
    _calls: CallQueue = attrs.field(init=False, factory=CallQueue)
    _audited: trio.Event = attrs.field(init=False, factory=trio.Event)
    _nursery: trio.Nursery = attrs.field(init=False)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            await self._restore()  # No call is served before this has ended.
            self._nursery.start_soon(self._calls.serve)
            task_status.started()
            while True:
                await trio.sleep(AUDIT_EVERY_S)
                await self.audit()

    def statistics(self) -> Ledger:
        return self._ledger

    def seats(self) -> list[Seat]:
        return list(self._seats.values())

    async def read_kernel(self) -> list[Reading]:
        """Every thread's mask. The actor does the reading, so the ledger stands still for it."""
        return await self._calls.call(
            lambda: self.blocking(take_readings, self.partitions, self._ledger, self.seats())
        )

    def counts(self) -> CoreCounts:
        return self._reports.counts

    async def next_notice(self) -> Notice:
        """Notices are kept until they are taken, so those of the restore reach their tasks."""
        return await self._reports.notices.receive()

    async def audit(self) -> None:
        """Look at the machine and the cgroups now, and repair what has changed."""
        await self._calls.call(self._audit)

    async def wait_audited(self) -> None:
        await self._audited.wait()

    async def grant(self, ask: Ask, on_wait: Callable[[str], None]) -> Holding:
        """The caller releases afterwards, even if it was refused or cancelled."""
        if ask.cores:  # Also for a restored grant, whose neighbours may not have been moved yet.
            with trio.move_on_after(WAIT_FOR_ADOPTION_S):
                await self._followers.wait_none_expected()
        waiter = Waiter(ask, on_wait)
        self._calls.post(self._enqueue, waiter)
        with trio.move_on_after(WAIT_FOR_CPUS_S):
            await waiter.answered.wait()
        if waiter.answer is None:
            raise CgroupError(f"waited {WAIT_FOR_CPUS_S:.0f}s, and still {waiter.why}")
        if isinstance(waiter.answer, CgroupError):
            raise waiter.answer
        stuck = await self._move_followers() if ask.cores else []
        if stuck and self.partitions.level != "affinity":  # Which is only best effort.
            raise CgroupError(f"cannot reserve cpus: {stuck[0]}")
        return waiter.answer

    def expect_release(self, alloc_id: str) -> None:
        """From now on, whoever needs this allocation's cpus waits and is not refused."""
        self._calls.post(self._mark_stopping, alloc_id)

    async def release(self, alloc_id: str) -> None:
        share = self._ledger.split.share
        await self._calls.call(self._finish, alloc_id)
        if self._ledger.split.share != share:
            await self._move_followers()

    def keep_only(self, alloc_ids: Collection[str]) -> None:
        """Release what was restored for any other allocation, as soon as its cgroups are empty."""
        self._calls.post(self._disown, frozenset(alloc_ids))

    async def seat(
        self, alloc_id: str, task: str, run_id: str, preferred: CpuSet, *, is_loose: bool = False
    ) -> TaskCgroup:
        """Choose a run's cgroup and stage its record. It is made later, by `starting`."""
        return await self._calls.call(self._seat, alloc_id, task, run_id, preferred, is_loose)

    @contextlib.asynccontextmanager
    async def starting(
        self, cgroup: TaskCgroup, limits: Limits | None, pin: Callable[[CpuSet], Awaitable[None]]
    ) -> AsyncIterator[CpuSet]:
        """Wraps a start, or with no `limits` an adoption. Gives the cpus to be born on."""

        async def repin() -> None:
            if cpus := self._cpus_of(cgroup):  # To an engine, no cpus would mean all of them.
                await pin(cpus)

        if limits is not None:
            await self._calls.call(self._create, cgroup, limits)
        async with contextlib.AsyncExitStack() as stack:
            if not cgroup.path:
                followers = self._loose_owners if cgroup.reserved else self._followers
                await stack.enter_async_context(followers.joining(cgroup.name, repin))
            yield self._cpus_of(cgroup)
            if limits is None and not cgroup.path:
                with contextlib.suppress(CgroupError):  # The task has been told.
                    await repin()  # The machine may have changed while no agent ran.

    async def create_child(self, cgroup: TaskCgroup, name: str) -> None:
        await self._calls.call(
            lambda: self._change(self.partitions.create_child, self._current(cgroup), name)
        )

    async def find_escape(self, cgroup: TaskCgroup, pid: int) -> str | None:
        if not cgroup.path and not cgroup.reserved:
            return None  # It may be on its way off a cpu that is being granted.
        return await self._calls.call(lambda: self._change(find_escape, pid, self._current(cgroup)))

    async def kill(self, cgroup: TaskCgroup) -> None:
        kill = functools.partial(self.partitions.kill, timeout_s=KILL_TIMEOUT_S)
        await self.blocking(kill, cgroup)

    async def vacate(self, run_id: str) -> None:
        """Kill what is left of a run, and remove its cgroup. Only after its driver's destroy."""
        if seat := self._seats.get(run_id):
            await self.kill(seat.cgroup)
        # Also with no seat: a `seat` whose caller was cancelled may still be in the queue.
        await self._calls.call(self._unseat, run_id)

    def _cpus_of(self, cgroup: TaskCgroup) -> CpuSet:
        return self._current(cgroup).cpus(self._ledger.split)

    def _current(self, cgroup: TaskCgroup) -> TaskCgroup:
        """A caller's copy does not show the cpus that the run has lost or gained since."""
        seat = self._seats.get(cgroup.name)
        return seat.cgroup if seat else cgroup

    async def _move_followers(self) -> list[CgroupError]:
        if not self._followers:
            return []
        errors = await self._followers.repin_all()
        await self._calls.call(self._reapply)  # For those that were starting the first time.
        return errors

    # Only the actor runs what follows.

    async def _restore(self) -> None:
        holdings = await self._store.load("grant", Holding)
        self._seats = await self._store.load("seat", Seat)
        for cgroup in await self.blocking(self.partitions.existing):
            self._seats.setdefault(cgroup.name, Seat.stray(cgroup))
        self._ledger = account_for(Ledger(self.partitions.usable, holdings), self._seats.values())
        for run_id, seat in self._seats.items():
            if not (seat.cgroup.path or seat.cgroup.reserved):
                self._followers.expect(run_id)
        self._unclaimed = {seat.alloc_id for seat in self._seats.values() if seat.is_stray}
        self._reports.check_isolation(self.partitions, self._ledger)
        await self._refit(self.partitions.usable)
        await self._sweep()
        await self._reapply()

    async def _enqueue(self, waiter: Waiter) -> None:
        self._waiters.add(waiter)
        await self._sweep()
        await self._serve_waiters()

    async def _serve_waiters(self) -> None:
        await self._waiters.serve(self._try)

    async def _try(self, waiter: Waiter, behind: Waiter | None) -> str:
        """Answer the waiter, or say why it must wait."""
        ask = waiter.ask
        ledger = self._ledger
        if self.partitions.must_leave_a_cpu:
            ledger = ledger.with_holding(_THE_HOST)
        decision = ledger.decide(ask, self._pick)
        if isinstance(decision, Shortage):
            if not decision.will_pass:
                fix = (
                    ""
                    if decision.kind == "no-choice"
                    else ". Lower resources.cores, or stop a job."
                )
                raise CgroupError(decision.message + fix)
            return decision.message
        if decision != self._ledger.holdings.get(ask.alloc_id):
            if behind is not None and ask.cores:
                return f"{behind.ask.label} is ahead, and {behind.why}"
            waited_s = trio.current_time() - waiter.asked_at
            decision = self._ledger.with_grounds(
                decision, ask, time_ns=time.time_ns(), waited_s=waited_s, waited_because=waiter.why
            )
            await self._record(decision)
        waiter.answer = decision
        return ""

    async def _record(self, holding: Holding) -> None:
        before, after = self._ledger, self._ledger.with_holding(holding)
        self._store.stage("grant", holding.alloc_id, holding)
        if holding.cpus or holding.devices:
            try:
                await self._store.flush()
                await self._apply(after)
            except (StoreError, CgroupError):
                await self._reapply()
                self._store.stage("grant", holding.alloc_id, before.holdings.get(holding.alloc_id))
                raise
        self._ledger = after
        self._reports.held("reserved", holding, after.split)

    async def _mark_stopping(self, alloc_id: str) -> None:
        if held := self._ledger.holdings.get(alloc_id):
            self._ledger = self._ledger.with_holding(attrs.evolve(held, stopping=True))

    async def _finish(self, alloc_id: str) -> None:
        self._waiters.drop(alloc_id)
        self._finished.add(alloc_id)
        await self._mark_stopping(alloc_id)
        await self._release_if_empty(alloc_id)
        await self._serve_waiters()

    async def _release_if_empty(self, alloc_id: str) -> None:
        if any(seat.alloc_id == alloc_id for seat in self._seats.values()):
            return
        self._finished.discard(alloc_id)
        self._unclaimed.discard(alloc_id)
        if held := self._ledger.holdings.get(alloc_id):
            self._ledger = self._ledger.without(alloc_id)
            if held.cpus:
                await self._reapply()
            self._store.stage("grant", alloc_id, None)
            self._reports.held("released", held, self._ledger.split)

    async def _disown(self, known: frozenset[str]) -> None:
        self._unclaimed |= self._ledger.holdings.keys() - known
        await self._sweep()

    async def _sweep(self) -> None:
        for alloc_id in list(self._unclaimed):
            await self._mark_stopping(alloc_id)
            for run_id, seat in list(self._seats.items()):
                with contextlib.suppress(CgroupError):  # The next sweep tries again.
                    if seat.alloc_id == alloc_id and not await self.blocking(
                        self.partitions.pids, seat.cgroup
                    ):
                        await self._remove(run_id)
            await self._release_if_empty(alloc_id)

    async def _seat(
        self, alloc_id: str, task: str, run_id: str, preferred: CpuSet, is_loose: bool
    ) -> TaskCgroup:
        if run_id not in self._seats:
            self._check_not_owed(alloc_id, task)
            held = self._ledger.holdings[alloc_id]
            reserved = held.cpus.get(task, NO_CPUS)
            cgroup = self.partitions.plan(run_id, reserved=reserved, preferred=preferred)
            cgroup = attrs.evolve(cgroup, mems=held.mems.get(task, NO_CPUS))
            self._seats[run_id] = Seat(alloc_id, task, cgroup.loose() if is_loose else cgroup)
            self._store.stage("seat", run_id, self._seats[run_id])
        return self._seats[run_id].cgroup

    async def _create(self, cgroup: TaskCgroup, limits: Limits) -> None:
        if seat := self._seats.get(cgroup.name):
            self._check_not_owed(seat.alloc_id, seat.task)
        await self._change(self.partitions.create, self._current(cgroup), limits)

    def _check_not_owed(self, alloc_id: str, task: str) -> None:
        if why := describe_debt(self._ledger, alloc_id, task):
            raise CgroupError(why)

    async def _unseat(self, run_id: str) -> None:
        if seat := self._seats.get(run_id):
            await self._remove(run_id)
            if seat.alloc_id in self._finished | self._unclaimed:
                await self._release_if_empty(seat.alloc_id)
                await self._serve_waiters()

    async def _remove(self, run_id: str) -> None:
        await self.blocking(self.partitions.remove, self._seats[run_id].cgroup)
        del self._seats[run_id]
        self._followers.leave(run_id)
        self._loose_owners.leave(run_id)
        self._store.stage("seat", run_id, None)

    async def _change(self, method: Callable[..., T], *arguments: Any) -> T:
        return await self.blocking(method, *arguments, self._ledger.split)

    async def _apply(self, ledger: Ledger) -> None:
        await self.blocking(self.partitions.apply, ledger.split, self._cgroups())
        self._reports.check_isolation(self.partitions, ledger)
        await self.blocking(self._confine_agent, ledger.split)

    async def _reapply(self) -> None:
        """For a change that grants nothing, so that a failure can be left to the audit."""
        try:
            await self._apply(self._ledger)
        except CgroupError as error:
            self._reports.failed_to_repair(error)

    async def _audit(self) -> None:
        try:
            await self._refit(await self.blocking(self._machine.survey))
        except CgroupError as error:
            self._reports.failed_to_repair(error)
        await self._sweep()
        await self._serve_waiters()
        split = self._ledger.split
        try:
            drifts = await self.blocking(self.partitions.audit, split, self._cgroups())
            self._reports.drifted(drifts, self._seats)
            await self.blocking(self._confine_agent, split)
        except CgroupError as error:
            self._reports.failed_to_repair(error)
        self._reports.check_isolation(self.partitions, self._ledger)
        self._audited.set()
        self._audited = trio.Event()

    async def _refit(self, usable: CpuSet) -> None:
        """Replace the cpus that owners have lost, and end the runs that must go without."""
        before = self._ledger
        if usable != before.usable:
            await self.blocking(self.partitions.resize, usable)
            self._reports.machine_changed(before.usable, usable)
        leave_one = self.partitions.must_leave_a_cpu
        after = self._ledger = refit(
            before, usable, self._pick, self._machine.near, must_leave_a_cpu=leave_one
        )
        moves = find_moves(before, after)
        for move in moves:
            self._store.stage("grant", move.alloc_id, after.holdings[move.alloc_id])
            self._reports.moved(move, after)
        moved = reseat(self._seats, moves)
        for run_id, seat in moved.items():
            self._seats[run_id] = seat
            self._store.stage("seat", run_id, seat)
        await self._evict()
        if after == before:
            return
        with contextlib.suppress(StoreError):  # A full disk must not keep a task on another's cpus.
            await self._store.flush()
        await self._reapply()
        for seat in moved.values():
            with contextlib.suppress(CgroupError):  # It is on fewer cpus, but they are its own.
                await self.blocking(self.partitions.widen, seat.cgroup)
        self._nursery.start_soon(self._move_followers)
        self._nursery.start_soon(self._loose_owners.repin_all)

    async def _evict(self) -> None:
        evictions = find_evictions(self._ledger, self._seats.values())
        self._reports.evicted(evictions)
        for eviction in evictions:
            try:
                if not eviction.has_a_cpu:  # So the kernel has put it on its neighbours' cpus.
                    await self.kill(eviction.seat.cgroup)
            except CgroupError as error:
                self._reports.failed_to_repair(error)

    def _cgroups(self) -> list[TaskCgroup]:
        return [seat.cgroup for seat in self._seats.values()]
