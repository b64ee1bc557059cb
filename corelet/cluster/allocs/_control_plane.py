"""The allocations that the servers have given this node, as the runtime's desired set.

Nothing here waits for a server: a new agent's first set is what the last one ran. An allocation
that was collected is remembered for as long as the servers list it, so it can never start again.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import structlog
import trio

from corelet.cluster.allocs._status_sender import StatusSender
from corelet.cluster.allocs._statuses import REFUSAL_BACKOFF, hold_s, is_refusal, refused
from corelet.cluster.allocs._sticky_disks import disk_holders, predecessor
from corelet.cluster.allocs._tracking import (
    ClusterRecord,
    TrackedAlloc,
    awaited_disks,
    blockers,
    collectable,
    updated,
)
from corelet.cluster.allocs._wire import FINISHED, ServerAlloc
from corelet.cluster.node._membership import Membership
from corelet.concurrency import Changes, Wakeup, keep_running
from corelet.model import Allocation, AllocStatus, EventType, Node, TaskEvent
from corelet.runtime import ALLOCS, CollectionSettings, watch_disk
from corelet.store import Kind, Store

INITIAL_SYNC_TIMEOUT_S = 10.0
_SAVED, _COLLECTED = Kind("cluster-alloc", ClusterRecord), Kind("cluster-collected", bool)
_EVENTS_KEPT = 3
_REFUSALS_KEPT_S = 4 * REFUSAL_BACKOFF.most_s

log = structlog.get_logger()


class ClusterControlPlane:
    """The `ControlPlane` of a joined node: the servers' lists come in, and statuses go out."""

    def __init__(self, membership: Membership, store: Store, settings: CollectionSettings) -> None:
        self._membership, self._store, self._settings = membership, store, settings
        self._sender = StatusSender(membership, self._on_reported)
        self._entries: dict[str, TrackedAlloc] = {}
        self._collected: set[str] = set()
        self._refusals: dict[str, tuple[int, float]] = {}  # By slot: how many, and the last's time.
        self._has_list = False
        self._started_at = trio.current_time()
        self._desired_changed, self._changes = Wakeup(), Changes()

    async def restore(self) -> None:
        self._collected = set(await self._store.load(_COLLECTED))
        saved = await self._store.load(_SAVED)
        for id_, alloc in (await self._store.load(ALLOCS)).items():
            if id_ not in self._collected:
                own = saved.pop(id_, ClusterRecord())
                if own.is_cut_off:  # A crash may have come before the runtime saved the stop.
                    alloc = attrs.evolve(alloc, desired_status="stop")
                self._entries[id_] = TrackedAlloc(
                    id=id_, alloc=alloc, saved=own, deployment_id=alloc.deployment_id
                )
        for id_ in saved:
            self._store.stage(_SAVED, id_, None)
        self._desired_changed.set()

    async def serve(self) -> None:
        async def collect_oldest() -> None:
            self._collect(collectable(self._entries.values())[:1])

        async def free_the_disk() -> None:
            await watch_disk(
                self._settings, lambda: collectable(self._entries.values()), collect_oldest
            )

        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_running, "the reporting of statuses", self._sender.serve)
            await keep_running("the collection of allocations", free_the_disk)

    # For the runtime.

    async def next_desired(self) -> Sequence[Allocation]:
        await self._desired_changed.wait()
        # One that is finished and no longer listed is here only until its disk is taken over.
        return [
            entry.alloc
            for entry in self._entries.values()
            if entry.alloc and (entry.is_listed or (entry.status and entry.status.is_terminal))
        ]

    def update_node(self, node: Node) -> None:
        self._membership.node_changed()

    def update_status(self, status: AllocStatus) -> None:
        entry = self._entries.get(status.alloc_id)
        if status.cpus:
            self._membership.node_changed()  # Its meta says which cores are free.
        if entry is None:
            return
        is_new_refusal = entry.is_live and not entry.is_stopping and is_refusal(status)
        if entry.is_live and status.has_started:
            self._refusals.pop(entry.saved.slot, None)
        is_disk_moved = status.took_over_disk and not entry.took_over_disk
        entry.status = status
        if is_disk_moved:
            self._drop_unlisted()
        if is_new_refusal:
            self._delay_refusal(entry)
        self._report(entry)
        if status.is_terminal:
            if not entry.is_listed and entry.id in self._entries:
                self._drop(entry)
            self._changes.announce()

    # For `AllocWatcher`.

    def out_of_date(self, listed: Mapping[str, int]) -> list[str]:
        def is_wanted(alloc_id: str) -> bool:
            if (entry := self._entries.get(alloc_id)) is None:
                return alloc_id not in self._collected
            return not entry.saved.is_reported and listed[alloc_id] > entry.modify_index

        return list(filter(is_wanted, listed))

    def apply_list(self, listed: Mapping[str, int], changed: Sequence[ServerAlloc]) -> None:
        for entry in [entry for entry in self._entries.values() if entry.id not in listed]:
            entry.is_listed = False
            self._sender.forget(entry.id)
            self._desired_changed.set()
        for alloc_id in self._collected - listed.keys():
            self._collected.remove(alloc_id)
            self._store.stage(_COLLECTED, alloc_id, None)
        for fetched in sorted(changed, key=lambda alloc: alloc.create_index):
            known = self._entries.get(fetched.id)
            try:
                if known:
                    self._update(known, fetched)
                elif fetched.client_status in FINISHED:
                    self._remember_collected(fetched.id)
                elif fetched.id not in self._collected:
                    self._add(fetched)
            except Exception as error:
                log.exception("a fault in an allocation from the servers", alloc_id=fetched.id)
                if not known:
                    self._fail(fetched, f"internal error: {error!r}")
        self._drop_unlisted()
        self._has_list = True
        if changed:
            self._desired_changed.set()
        self._changes.announce()

    # For the hooks, the calls from the servers and the agent.

    def saved(self, alloc_id: str) -> ClusterRecord:
        return entry.saved if (entry := self._entries.get(alloc_id)) else ClusterRecord()

    def blockers(self, alloc_id: str) -> dict[str, str]:
        entry = self._entries.get(alloc_id)
        return blockers(entry, self._entries.values()) if entry else {}

    def live(self) -> list[Allocation]:
        return [entry.alloc for entry in self._entries.values() if entry.alloc and entry.is_live]

    def has_migrating_disks(self) -> bool:
        allocs = (entry.alloc for entry in self._entries.values() if entry.alloc)
        return any(alloc.group.ephemeral_disk.migrate for alloc in allocs)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is tested when an allocation ends or a list is applied."""
        await self._changes.wait_until(condition)

    async def wait_finished(self, alloc_id: str) -> None:
        entries = self._entries
        await self.wait_until(lambda: alloc_id not in entries or not entries[alloc_id].is_live)

    async def wait_initial_sync(self, alloc_id: str) -> bool:
        """Wait a moment for the agent's first list, and tell whether it stops this allocation."""
        if self._has_list:
            return False
        with trio.move_on_at(self._started_at + INITIAL_SYNC_TIMEOUT_S):
            await self.wait_until(lambda: self._has_list)
        entry = self._entries.get(alloc_id)
        return self._has_list and (entry is None or entry.is_stopping)

    async def wait_reported(self) -> None:
        await self._sender.wait_sent()

    def stop_disconnected(self, alloc_id: str, why: str) -> None:
        entry = self._entries.get(alloc_id)
        if entry and entry.alloc and not entry.is_stopping:
            log.warning("stopping an allocation", alloc=entry.alloc.name, why=why)
            entry.alloc = attrs.evolve(entry.alloc, desired_status="stop")
            self._save(entry, is_cut_off=True)
            self._add_event(entry, EventType.KILLING, why)
            self._desired_changed.set()

    def collect(self, alloc_id: str) -> bool:
        chosen = [entry for entry in collectable(self._entries.values()) if entry.id == alloc_id]
        self._collect(chosen)
        return bool(chosen)

    def collect_all(self) -> None:
        self._collect(collectable(self._entries.values()))

    def _add(self, fetched: ServerAlloc) -> None:
        alloc, last = fetched.alloc, predecessor(fetched, self._entries.values())
        if last and alloc is None:
            self._save(last, skipped_id=fetched.id)
        elif last and alloc and alloc.is_sticky:
            alloc = attrs.evolve(alloc, disk_from=disk_holders(last))
        entry = self._entries[fetched.id] = TrackedAlloc(id=fetched.id, alloc=alloc)
        self._copy_from_server(entry, fetched)
        if fetched.refusal:
            log.warning("refused an allocation", alloc_id=entry.id, why=fetched.refusal)
            entry.status = refused(entry.id, fetched.task_names, fetched.refusal, time.time_ns())
            self._delay_refusal(entry)
        elif fetched.alloc is None:  # The servers count its resources until they hear this.
            entry.status = AllocStatus(alloc_id=entry.id, client_status="complete")
        self._report(entry)

    def _fail(self, fetched: ServerAlloc, why: str) -> None:
        """Report a new allocation as failed, without giving it to the runtime."""
        entry = self._entries[fetched.id] = TrackedAlloc(
            id=fetched.id,
            alloc=None,
            status=refused(fetched.id, fetched.task_names, why, time.time_ns()),
            deployment_id=fetched.deployment_id,
            modify_index=fetched.modify_index,
        )
        self._report(entry)

    def _update(self, entry: TrackedAlloc, fetched: ServerAlloc) -> None:
        if fetched.disconnections > entry.saved.disconnections and entry.is_live:
            self._add_event(entry, EventType.RECONNECTED, "Client reconnected")
        if entry.alloc is not None:
            entry.alloc = updated(entry.alloc, fetched)
            entry.update_refused_at_ns = time.time_ns() if fetched.refusal else 0
            if fetched.refusal:
                why = f"The allocation runs on without its update: {fetched.refusal}"
                self._add_event(entry, EventType.FAILED_VALIDATION, why)
        if fetched.desired_status != "run":
            entry.held_until = -math.inf
        self._copy_from_server(entry, fetched)
        self._report(entry, resend_health=True)

    def _copy_from_server(self, entry: TrackedAlloc, fetched: ServerAlloc) -> None:
        entry.modify_index, entry.deployment_id = fetched.modify_index, fetched.deployment_id
        self._save(
            entry,
            create_index=fetched.create_index,
            slot=fetched.slot,
            job_create_index=fetched.job_create_index or entry.saved.job_create_index,
            has_no_successor=fetched.desired_status == "stop" and not fetched.next_id,
            tokens=fetched.tokens or entry.saved.tokens,
            disconnections=fetched.disconnections,
        )

    def _delay_refusal(self, entry: TrackedAlloc) -> None:
        now, slot = trio.current_time(), entry.saved.slot
        self._refusals = {
            key: last for key, last in self._refusals.items() if now - last[1] < _REFUSALS_KEPT_S
        }
        earlier, _ = self._refusals.get(slot, (0, now))
        self._refusals[slot] = earlier + 1, now
        if hold := hold_s(earlier):
            entry.held_until = now + hold
            message = (
                f"It has failed to start on this node {earlier + 1} times in a row, so the "
                f"servers are told of this failure only after {hold:g}s"
            )
            self._add_event(entry, EventType.SETUP, message)

    def _add_event(self, entry: TrackedAlloc, type_: EventType, message: str) -> None:
        event = TaskEvent(type=type_, time_ns=time.time_ns(), message=message)
        self._save(entry, notes=(*entry.saved.notes, event)[-_EVENTS_KEPT:])

    def _save(self, entry: TrackedAlloc, **changes: Any) -> None:
        entry.saved = attrs.evolve(entry.saved, **changes)
        if entry.alloc is not None:
            self._store.stage(_SAVED, entry.id, entry.saved)

    def _report(self, entry: TrackedAlloc, *, resend_health: bool = False) -> None:
        if update := entry.status_update():
            self._sender.submit(update, resend_health=resend_health)

    def _on_reported(self, alloc_id: str) -> None:
        entry = self._entries[alloc_id]
        self._save(entry, is_reported=True, tokens={})
        if entry.alloc is None:
            self._collect([entry])
        finished = collectable(self._entries.values())
        self._collect(finished[: max(len(finished) - self._settings.gc_max_allocs, 0)])

    def _collect(self, entries: Sequence[TrackedAlloc]) -> None:
        for entry in entries:
            self._remember_collected(entry.id)
            self._drop(entry)
            self._desired_changed.set()

    def _remember_collected(self, alloc_id: str) -> None:
        self._collected.add(alloc_id)
        self._store.stage(_COLLECTED, alloc_id, True)

    def _drop_unlisted(self) -> None:
        gone = [entry for entry in self._entries.values() if not (entry.is_listed or entry.is_live)]
        awaited = awaited_disks(self._entries.values()) if gone else ()
        for entry in gone:
            if entry.id not in awaited:
                self._drop(entry)
                self._desired_changed.set()

    def _drop(self, entry: TrackedAlloc) -> None:
        del self._entries[entry.id]
        self._store.stage(_SAVED, entry.id, None)
