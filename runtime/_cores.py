"""The actor that owns the ledger, and keeps the kernel in step with it.

A grant is saved, then taken from every shared task and read back, and only then answered.
A release waits for the allocation's cgroups to be gone, and deletes the saved grant last.
The actor never awaits a driver or a runner: whatever may wait on them runs in the caller's task.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any, Protocol, TypeVar

import attrs
import structlog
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
from corelet.runtime._followers import Followers
from corelet.runtime._mailbox import CallQueue
from corelet.runtime._store import Store, StoreError

WAIT_FOR_CPUS_S = 300.0
AUDIT_EVERY_S = 15.0
KILL_TIMEOUT_S = 10.0

T = TypeVar("T")

log = structlog.get_logger()


class RunBlocking(Protocol):
    def __call__(self, function: Callable[..., T], /, *arguments: Any) -> Awaitable[T]: ...


@attrs.frozen
class Seat:
    """One run's cgroup, and whose it is."""

    alloc_id: str
    task: str
    cgroup: TaskCgroup


@attrs.define(eq=False)
class _Waiter:
    ask: Ask
    on_wait: Callable[[str], None]
    why: str = ""
    answer: Holding | CgroupError | None = None
    answered: trio.Event = attrs.Factory(trio.Event)


@attrs.define(eq=False, kw_only=True)
class Cores:
    partitions: Partitions
    _store: Store
    _pick: Picker
    _confine_agent: Callable[[Split], None]  # Blocks. Keeps our own processes off `reserve`.
    blocking: RunBlocking = trio.to_thread.run_sync

    _ledger: Ledger = attrs.field(init=False)
    _seats: dict[str, Seat] = attrs.field(init=False, factory=dict)
    _waiters: list[_Waiter] = attrs.field(init=False, factory=list)
    # Allocations that are over or unknown. Each keeps its cpus until its last cgroup is gone.
    _finished: set[str] = attrs.field(init=False, factory=set)
    _unclaimed: set[str] = attrs.field(init=False, factory=set)
    _followers: Followers = attrs.field(init=False, factory=Followers)
    _calls: CallQueue = attrs.field(init=False, factory=CallQueue)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._restore()  # No call is served before this has ended.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._calls.serve)
            task_status.started()
            while True:
                await trio.sleep(AUDIT_EVERY_S)
                await self._calls.call(self._audit)

    def statistics(self) -> Ledger:
        return self._ledger

    async def grant(self, ask: Ask, on_wait: Callable[[str], None]) -> Holding:
        """The caller releases afterwards, even if it was refused or cancelled."""
        waiter = _Waiter(ask, on_wait)
        self._calls.post(self._enqueue, waiter)
        with trio.move_on_after(WAIT_FOR_CPUS_S):
            await waiter.answered.wait()
        if waiter.answer is None:
            raise CgroupError(f"waited {WAIT_FOR_CPUS_S:.0f}s, and still {waiter.why}")
        if isinstance(waiter.answer, CgroupError):
            raise waiter.answer
        if ask.cores:
            await self._move_followers()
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

    async def seat(self, alloc_id: str, task: str, run_id: str, preferred: CpuSet) -> TaskCgroup:
        """Choose a run's cgroup and stage its record. It is made later, by `starting`."""
        return await self._calls.call(self._seat, alloc_id, task, run_id, preferred)

    @contextlib.asynccontextmanager
    async def starting(
        self, cgroup: TaskCgroup, limits: Limits | None, pin: Callable[[CpuSet], Awaitable[None]]
    ) -> AsyncIterator[CpuSet]:
        """Wraps a start, or with no `limits` an adoption. Gives the cpus to be born on."""
        if limits is not None:
            await self._calls.call(self._change, self.partitions.create, cgroup, limits)
        async with contextlib.AsyncExitStack() as stack:
            if not cgroup.path and not cgroup.reserved:
                await stack.enter_async_context(
                    self._followers.joining(cgroup.name, lambda: pin(self._cpus_of(cgroup)))
                )
            yield self._cpus_of(cgroup)

    async def create_child(self, cgroup: TaskCgroup, name: str) -> None:
        await self._calls.call(self._change, self.partitions.create_child, cgroup, name)

    async def find_escape(self, cgroup: TaskCgroup, pid: int) -> str | None:
        if not cgroup.path and not cgroup.reserved:
            return None  # It may be on its way off a cpu that is being granted.
        return await self._calls.call(self._change, find_escape, pid, cgroup)

    async def kill(self, cgroup: TaskCgroup) -> None:
        kill = functools.partial(self.partitions.kill, timeout_s=KILL_TIMEOUT_S)
        await self.blocking(kill, cgroup)

    async def vacate(self, run_id: str) -> None:
        """Kill what is left of a run, and remove its cgroup. Only after its driver's destroy."""
        if seat := self._seats.get(run_id):
            await self.kill(seat.cgroup)
            await self._calls.call(self._unseat, run_id)

    def _cpus_of(self, cgroup: TaskCgroup) -> CpuSet:
        return cgroup.cpus(self._ledger.split)

    async def _move_followers(self) -> None:
        if self._followers:
            await self._followers.repin_all()
            await self._calls.call(self._reapply)  # For those that were starting the first time.

    # Only the actor runs what follows.

    async def _restore(self) -> None:
        holdings = await self._store.load("grant", Holding)
        self._seats = await self._store.load("seat", Seat)
        for cgroup in await self.blocking(self.partitions.existing):
            self._seats.setdefault(cgroup.name, Seat(f"stray:{cgroup.name}", cgroup.name, cgroup))
        self._ledger = _account_for(Ledger(self.partitions.usable, holdings), self._seats.values())
        self._unclaimed = {seat.alloc_id for seat in self._seats.values() if _is_stray(seat)}
        await self._sweep()
        await self._reapply()

    async def _enqueue(self, waiter: _Waiter) -> None:
        self._waiters.append(waiter)
        await self._sweep()
        await self._serve_waiters()

    async def _serve_waiters(self) -> None:
        first: _Waiter | None = None  # The first that must go on waiting.
        for waiter in list(self._waiters):
            try:
                why = await self._try(waiter, behind=first)
            except Exception as error:
                waiter.answer, why = CgroupError(str(error)), ""
            if not why:
                self._waiters.remove(waiter)
                waiter.answered.set()
                continue
            if not waiter.why:
                waiter.on_wait(why)
            waiter.why, first = why, first or waiter

    async def _try(self, waiter: _Waiter, *, behind: _Waiter | None) -> str:
        """Answer the waiter, or say why it must wait."""
        ask = waiter.ask
        decision = self._ledger.decide(ask, self._pick)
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
        _log_change("reserved", holding, after.split)

    async def _mark_stopping(self, alloc_id: str) -> None:
        if held := self._ledger.holdings.get(alloc_id):
            self._ledger = self._ledger.with_holding(attrs.evolve(held, stopping=True))

    async def _finish(self, alloc_id: str) -> None:
        self._waiters = [waiter for waiter in self._waiters if waiter.ask.alloc_id != alloc_id]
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
            _log_change("released", held, self._ledger.split)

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

    async def _seat(self, alloc_id: str, task: str, run_id: str, preferred: CpuSet) -> TaskCgroup:
        if run_id not in self._seats:
            held = self._ledger.holdings[alloc_id]
            reserved = held.cpus.get(task, NO_CPUS)
            cgroup = self.partitions.plan(run_id, reserved=reserved, preferred=preferred)
            cgroup = attrs.evolve(cgroup, mems=held.mems.get(task, NO_CPUS))
            self._seats[run_id] = Seat(alloc_id, task, cgroup)
            self._store.stage("seat", run_id, self._seats[run_id])
        return self._seats[run_id].cgroup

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
        self._store.stage("seat", run_id, None)

    async def _change(self, method: Callable[..., T], *arguments: Any) -> T:
        return await self.blocking(method, *arguments, self._ledger.split)

    async def _apply(self, ledger: Ledger) -> None:
        await self.blocking(self.partitions.apply, ledger.split, self._cgroups())
        await self.blocking(self._confine_agent, ledger.split)

    async def _reapply(self) -> None:
        """For a change that grants nothing, so that a failure can be left to the audit."""
        try:
            await self._apply(self._ledger)
        except CgroupError as error:
            log.error(str(error))

    async def _audit(self) -> None:
        await self._sweep()
        await self._serve_waiters()
        split = self._ledger.split
        try:
            for drift in await self.blocking(self.partitions.audit, split, self._cgroups()):
                log.warning(f"repaired a change made from outside: {drift}")
            await self.blocking(self._confine_agent, split)
        except CgroupError as error:
            log.error(str(error))

    def _cgroups(self) -> list[TaskCgroup]:
        return [seat.cgroup for seat in self._seats.values()]


def _is_stray(seat: Seat) -> bool:
    return seat.alloc_id.startswith("stray:")


def _account_for(ledger: Ledger, seats: Collection[Seat]) -> Ledger:
    """Give the cgroups whose grant was lost a holding, so that they keep their cpus."""
    recorded = set(ledger.holdings)
    for seat in seats:
        if seat.alloc_id not in recorded:
            label = f"cgroup {seat.cgroup.name}, which has no record,"
            blank = Holding(alloc_id=seat.alloc_id, label=label, cpus={}, has_shared=False)
            held = ledger.holdings.get(seat.alloc_id, blank)
            if not seat.cgroup.reserved:
                held = attrs.evolve(held, has_shared=True)
            elif cpus := seat.cgroup.reserved & ledger.split.share:
                held = attrs.evolve(held, cpus={**held.cpus, seat.task: cpus})
            ledger = ledger.with_holding(held)
    return ledger


def _log_change(verb: str, holding: Holding, split: Split) -> None:
    for task, cpus in holding.cpus.items():
        log.info(
            f"cpus {verb}",
            alloc=holding.label,
            alloc_id=holding.alloc_id,
            task=task,
            cpus=str(cpus),
            reserve=str(split.reserve),
            share=str(split.share),
        )
