"""The actor that owns the state, and is the runtime's control plane.

Requests and background work go through one queue, so only one transaction is open at a time.
An unexpected error undoes only one job's changes, and that job is tried again with back-off.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import attrs
import structlog
import trio

from corelet.concurrency import CallQueue, Wakeup, keep_running
from corelet.errors import ConflictError
from corelet.model import (
    Allocation,
    AllocStatus,
    InvalidError,
    Job,
    JobType,
    Node,
    Problem,
    unsupported,
)
from corelet.registry import Catalogue, DynamicMeta, Variables
from corelet.runtime import Clock, watch_disk
from corelet.scheduler._settings import SchedulerSettings
from corelet.scheduler.actor import _saving
from corelet.scheduler.actor._committer import Committer
from corelet.scheduler.actor._job_backoff import JobBackoff
from corelet.scheduler.actor._waiting import WaitingJobs
from corelet.scheduler.state._records import Preemption, ScalingEvent, Submission
from corelet.scheduler.state._state import PREEMPTION, State
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes import (
    _collection,
    _deployments,
    _maintenance,
    _node_pools,
    _parents,
    _requests,
)
from corelet.scheduler.writes._commands import OperatorCommand
from corelet.scheduler.writes._evaluate import by_priority, evaluate_jobs
from corelet.scheduler.writes._node_changes import NodeChange
from corelet.scheduler.writes._requests import CommandResult
from corelet.scheduler.writes._statuses import take_statuses
from corelet.store import Store, StoreError

T = TypeVar("T")
_Commit = Callable[[Transaction], Awaitable[None]]
_Around = Callable[[Callable[[], Awaitable[None]]], Awaitable[None]]

RETRY_S = 1.0
_PENDING_LINGER_S = 0.02  # Most starts are over by then, so their first statuses cost nothing.
_TIMER_SLACK_S = 0.001  # So that rounding never wakes us just before a deadline.
_WALL_CLOCK_CHECK_S = 30.0  # It can jump, and our timers would not.
_INLINE_WORK = 2000  # Slots times allocations. Larger decisions are made in a thread.
# One status costs a look at all of its job's allocations. A rest lets statuses form a batch.
_MANY_ALLOCS, _REST_PER_WORK, _LONGEST_REST_S = 50, 4, 0.25

log = structlog.get_logger()


class Scheduler:
    """Keeps a lone host's jobs, and decides which allocations the runtime is to run."""

    def __init__(
        self,
        *,
        store: Store,
        node: Node,
        settings: SchedulerSettings,
        check_job: Callable[[Job], Awaitable[Sequence[Problem]]],
        clock: Clock | None = None,
        catalogue: Catalogue | None = None,
        variables: Variables | None = None,
        set_meta: Callable[[Mapping[str, str]], None] = lambda _meta: None,  # For the runtime.
    ) -> None:
        self.catalogue = catalogue or Catalogue(store)
        self.variables = variables or Variables(store)
        self.node_meta = DynamicMeta(store, node.meta, self._apply_meta)
        self.settings, self._set_meta = settings, set_meta
        self._clock = clock or Clock()
        self.state = State(node, self._clock.now().wall_ns)
        self._committer = Committer(store, self.state, self._clock, self._after_commit)
        self.events, self.wait_until = self._committer.events, self._committer.changes.wait_until
        self._store, self._check_job = store, check_job
        self._calls = CallQueue()
        self._handed_index = -1
        self._drain_checked_at_ns = 0
        # What the runtime has reported, and the state does not show yet.
        self._node = node
        self._statuses: dict[str, AllocStatus] = {}
        self._wakeup, self._waiting = Wakeup(), WaitingJobs(self.state)
        self._to_evaluate: set[str] = set()
        self._to_collect: set[str] = set()
        self._backoff, self._collection_backoff = JobBackoff(), JobBackoff()

    async def serve(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        state = self.state
        await _saving.restore(self._store, state)
        default = Preemption(types=self.settings.preempting)
        state.preemption = (await self._store.load(PREEMPTION)).get(PREEMPTION.name, default)
        self._to_evaluate = state.jobs.keys() - state.dead.keys()
        self._to_collect = set(state.jobs)
        await self.node_meta.restore()
        self._apply_meta()
        txn = self._committer.begin()
        txn.update_node(self._node)
        if not txn.maintenance.events:
            txn.add_node_event("Cluster", "Node registered")
        _node_pools.add_implied_pools(txn)
        for alloc_id in state.live:
            if state.jobs[state.allocs[alloc_id].uid].is_purged:
                txn.allocs.update(alloc_id, desired_status="stop")
        for uid in state.jobs:
            with txn.isolating(uid, "restoring"):
                _parents.check_saved_parent(txn, uid)
            with txn.isolating(uid, "restoring"):
                _deployments.renew_deadlines(txn, uid)
        self._committer.commit_nowait(txn)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._calls.serve)
            nursery.start_soon(keep_running, "the scheduler", self._work_in_background)
            nursery.start_soon(keep_running, "the watch on the disk", self._watch_disk)
            nursery.start_soon(keep_running, "the expiry of locks", self.variables.expire_locks)
            task_status.started()

    async def next_desired(self) -> Sequence[Allocation]:
        await self.wait_until(lambda: self.state.desired_index > self._handed_index)
        self._handed_index = self.state.desired_index
        return list(self.state.desired.values())

    def update_node(self, node: Node) -> None:
        self._node = node
        self._wakeup.set()

    def _apply_meta(self) -> None:
        self._set_meta(self.node_meta.effective)
        self.update_node(attrs.evolve(self._node, meta=self.node_meta.effective))

    def update_status(self, status: AllocStatus) -> None:
        self._statuses[status.alloc_id] = status
        if status.client_status == "pending":
            self._wakeup.set_within(_PENDING_LINGER_S)
        else:
            self._wakeup.set()

    async def check(self, job: Job) -> None:
        """Raise `InvalidError` if this host would not run the job."""
        await self.check_host(job)
        _parents.check_parent(self.state, job)

    async def check_host(self, job: Job) -> None:
        if problems := [*unsupported(job), *await self._check_job(job)]:
            raise InvalidError(problems)

    async def register(
        self,
        job: Job,
        *,
        submission: Submission | None = None,
        enforce_index: int | None = None,
        preserve_counts: bool = False,
    ) -> CommandResult:
        await self.check(job)
        change = partial(
            _requests.register,
            job=job,
            submission=submission,
            enforce_index=enforce_index,
            preserve_counts=preserve_counts,
            max_count=self.settings.max_job_count,
        )
        return await self._request(change, self._committer.commit, slots=_slots(job))

    async def plan(self, job: Job) -> CommandResult:
        """Say what `register` would do, with a transaction that is never committed."""
        await self.check(job)
        most = self.settings.max_job_count
        change = partial(_requests.register, job=job, max_count=most)
        return await self._request(change, None, slots=_slots(job))

    async def stop_job(
        self, namespace: str, job_id: str, *, purge: bool = False, no_delay: bool = False
    ) -> CommandResult:
        return await self._request(
            lambda txn: _requests.stop_job(txn, namespace, job_id, purge=purge, no_delay=no_delay),
            self._committer.commit_regardless,
        )

    async def stop_alloc(self, alloc_id: str, *, no_delay: bool = False) -> CommandResult:
        change = partial(_requests.stop_alloc, alloc_id=alloc_id, no_delay=no_delay)
        return await self._request(change, self._committer.commit_regardless)

    async def scale(
        self, namespace: str, job_id: str, event: ScalingEvent, *, enforce_index: int | None = None
    ) -> CommandResult:
        most = self.settings.max_job_count
        return await self._request(
            lambda txn: _requests.scale(txn, namespace, job_id, event, enforce_index, most),
            self._committer.commit,
            slots=event.count or 1,
        )

    async def reevaluate(
        self, namespace: str, job_id: str, *, force_reschedule: bool = False
    ) -> CommandResult:
        found = self.state.find_job(namespace, job_id)
        return await self._request(
            lambda txn: _requests.reevaluate(txn, namespace, job_id, force=force_reschedule),
            self._committer.commit,
            slots=_slots(found.version.job) if found else 1,
        )

    async def carry_out(self, command: OperatorCommand) -> CommandResult:
        slots = len(self.state.live)
        return await self._request(command.write, self._committer.commit, slots=slots)

    async def put_namespace(
        self, name: str, description: str = "", meta: Mapping[str, str] = {}
    ) -> None:
        change = partial(_requests.put_namespace, name=name, description=description, meta=meta)
        await self._request(change, self._committer.commit)

    async def delete_namespace(self, name: str) -> None:
        if any(variable.namespace == name for variable in self.variables):
            raise ConflictError("cannot delete a namespace that has variables: purge them first")
        await self._request(partial(_requests.delete_namespace, name=name), self._committer.commit)

    async def change_node(self, change: NodeChange) -> int:
        """Change the node's drain, its eligibility or a pool. Gives the state's index after it."""
        commit = self._committer.commit_regardless if change.is_stop else self._committer.commit
        await self._request(change.write, commit)
        return self.state.index

    async def rewrite(self, change: Callable[[Transaction], None], around: _Around) -> None:
        """Make a change of any size. `around` calls the commit, and may stage more for it."""

        async def commit(txn: Transaction) -> None:
            committer = self._committer
            await around(lambda: committer.apply_once_durable(txn, committer.prepare(txn)))
            self._waiting.forget(self.state.waiting)
            self._to_evaluate |= self.state.waiting
            self._wakeup.set()

        await self._request(change, commit, slots=_INLINE_WORK)

    async def set_preemption(self, types: frozenset[JobType], *, if_index: int | None) -> bool:
        """Override the configured job types, unless `if_index` is stale. Gives whether it did."""

        async def carry_out() -> bool:
            last_index = self.state.preemption.modify_index
            if if_index not in (None, last_index):
                return False
            self.state.preemption = Preemption(types=types, modify_index=last_index + 1)
            self._waiting.forget(self.state.waiting)
            self._store.stage(PREEMPTION, PREEMPTION.name, self.state.preemption)
            self._to_evaluate |= self.state.waiting
            self._wakeup.set()
            await self._committer.commit_regardless(self._committer.begin())
            self._committer.changes.announce()
            return True

        return await self._calls.call(carry_out)

    async def collect_garbage(self) -> None:
        """Drop the files of every finished allocation, dead jobs, and all history that can go."""
        change = partial(_collection.collect_all, settings=self.settings)
        await self._request(change, self._committer.commit_regardless)

    async def _request(
        self, change: Callable[[Transaction], T], commit: _Commit | None, *, slots: int = 1
    ) -> T:
        async def carry_out() -> T:
            try:
                await self._catch_up()  # Room that was just freed goes first to those who waited.
            except Exception:  # The request may be the very one that removes the cause.
                log.exception("unexpected error in the scheduler")
            txn = self._committer.begin()
            result = await self._decide(lambda: change(txn), slots)
            if commit:
                await commit(txn)
            return result

        return await self._calls.call(carry_out)

    async def _decide(self, decision: Callable[[], T], slots: int) -> T:
        # The thread may read the state, since only this task, which waits, would change it.
        if slots * (slots + len(self.state.live)) > _INLINE_WORK:
            return await trio.to_thread.run_sync(decision)
        return decision()

    def _after_commit(self, txn: Transaction) -> None:
        if txn.changes_maintenance:  # Deployments have deadlines only while the node is eligible.
            self._to_evaluate |= self.state.jobs.keys() - self.state.dead.keys()
            self._wakeup.set()
        self._waiting.forget(txn.jobs.changes)
        rows = (*txn.jobs.changes.values(), *txn.evals.changes.values())
        if uids := {row.uid for row in rows if row}:
            self._to_collect |= uids
            self._waiting.forget(uids)
            self._wakeup.set()  # The next deadline may have moved, too.
        for version in filter(None, txn.versions.changes.values()):
            if version.uid in self._backoff.due_at_ns:  # The change may have removed the cause.
                self._backoff.forget(version.uid)
                self._to_evaluate.add(version.uid)

    async def _work_in_background(self) -> None:
        while True:
            began = trio.current_time()
            is_done = await self._calls.call(self._catch_up)
            if len(self.state.live) > _MANY_ALLOCS:
                worked_s = trio.current_time() - began
                await trio.sleep(min(_REST_PER_WORK * worked_s, _LONGEST_REST_S))
            deadline = self._next_deadline() if is_done else trio.current_time() + RETRY_S
            with trio.move_on_at(deadline):
                await self._wakeup.wait()

    def _next_deadline(self) -> float:
        """Give the next time with work. A job in back-off waits for nothing but its retry."""
        backoff = self._backoff.due_at_ns
        wake_times = list((self.state.wake_times | backoff).values())
        drain, now_ns = self.state.node.maintenance.drain, self._drain_checked_at_ns
        if drain and drain.due_at_ns is not None and drain.due_at_ns > now_ns:
            wake_times.append(drain.due_at_ns)
        wake_s = min((*wake_times, *self._collection_backoff.due_at_ns.values(), math.inf)) / 1e9
        deadline = wake_s - self._clock.offset_s + _TIMER_SLACK_S
        if launches := [at for uid, at in self.state.launches.items() if uid not in backoff]:
            left_ns = min(launches) - self._clock.now().wall_ns
            left_s = min(left_ns / 1e9 + _TIMER_SLACK_S, _WALL_CLOCK_CHECK_S)
            deadline = min(deadline, trio.current_time() + left_s)
        return deadline

    async def _catch_up(self) -> bool:
        """Do all the work that is due. Gives False if placements could not be saved."""
        self._take_reports()
        if self.state.node.maintenance.drain:
            txn = self._committer.begin()
            self._to_evaluate |= _maintenance.advance_drain(txn)
            self._committer.commit_nowait(txn)
            self._drain_checked_at_ns = txn.now_ns
        txn, backoff = self._committer.begin(), self._backoff
        wake_times = self.state.wake_times | backoff.due_at_ns
        self._to_evaluate |= {uid for uid, at in wake_times.items() if at <= txn.now_ns}
        self._to_evaluate |= {uid for uid, at in self.state.launches.items() if at <= txn.time_ns}
        for uid in list(self._to_evaluate):
            if is_gone := uid not in self.state.jobs or self.state.jobs[uid].is_purged:
                backoff.forget(uid)
            if is_gone or backoff.holds_back(uid, txn.now_ns):
                self._to_evaluate.remove(uid)
        with contextlib.suppress(StoreError):  # The store has said why.
            await self._evaluate(txn, list(self._to_evaluate))
            self._to_evaluate.clear()
        self._collect()
        return not self._to_evaluate

    async def _evaluate(self, txn: Transaction, uids: Sequence[str]) -> None:
        slots = sum(_slots(txn.current_version(uid).job) for uid in uids)
        await self._decide(lambda: evaluate_jobs(txn, uids), slots)
        try:
            events = None if txn.is_empty else self._committer.prepare(txn)
        except Exception:
            if len(uids) > 1:  # Try each job alone, to find the one that cannot be saved.
                for uid in by_priority(self._committer.begin(), uids):
                    await self._evaluate(self._committer.begin(), [uid])
                return
            log.exception("unexpected error while saving a job", job_id=txn.jobs[uids[0]].id)
            txn.faulted.update(uids)
        else:
            if events is not None:
                await self._committer.apply_once_durable(txn, events)
        self._backoff.record(uids, txn.faulted, txn.now_ns)

    def _collect(self) -> None:
        txn, backoff = self._committer.begin(), self._collection_backoff
        changed, self._to_collect = self._to_collect | backoff.due(txn.now_ns), set()
        if not changed:
            return
        try:
            _collection.collect(txn, self.settings, changed)
            self._committer.commit_nowait(txn)
        except Exception:
            log.exception("unexpected error during garbage collection")
            txn.faulted |= changed
        backoff.record(changed | txn.faulted, txn.faulted, txn.now_ns)

    def _take_reports(self) -> None:
        statuses = list(self._statuses.values())
        try:
            self._take_statuses(statuses)
        except Exception:
            log.exception("cannot record a batch of statuses; trying them one by one")
            for status in statuses:
                try:
                    self._take_statuses([status])
                except Exception:  # Its end must still count, or what it holds is never free.
                    log.exception(
                        "cannot record an allocation's task states", alloc_id=status.alloc_id
                    )
                    self._take_statuses([attrs.evolve(status, tasks={})])
            self._take_statuses([])  # For a change to the node.
        self._statuses = {}

    def _take_statuses(self, statuses: Sequence[AllocStatus]) -> None:
        txn = self._committer.begin()
        changed = take_statuses(txn, statuses)
        _maintenance.update_node(txn, self._node)
        if txn.changes_node:
            self._to_evaluate |= self.state.waiting
        self._to_evaluate |= changed.ended | changed.judged
        self._to_collect |= changed.ended | changed.moved_disk
        self._committer.commit_nowait(txn)
        if changed.ended or changed.resized:
            self._to_evaluate |= self._waiting.may_fit()

    async def _watch_disk(self) -> None:
        begin, collect = self._committer.begin, partial(self._calls.call, self._collect_oldest)
        await watch_disk(self.settings, lambda: _collection.collectable(begin()), collect)

    async def _collect_oldest(self) -> None:
        txn = self._committer.begin()
        _collection.collect_oldest(txn)
        self._committer.commit_nowait(txn)


def _slots(job: Job) -> int:
    return sum(group.count for group in job.task_groups)
