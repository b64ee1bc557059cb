"""What the node knows of one allocation that the servers gave it, and the rules for changing it."""

import math
from collections.abc import Iterable, Mapping

import attrs

from corelet.cluster.allocs._status_sender import StatusUpdate
from corelet.cluster.allocs._statuses import as_failed, with_events
from corelet.cluster.allocs._wire import ServerAlloc
from corelet.model import AllocatedPort, Allocation, AllocHealth, AllocStatus, TaskEvent, TaskGroup


@attrs.frozen(kw_only=True)
class ClusterRecord:
    """What is saved about an allocation, beside the `Allocation` that the runtime saves whole."""

    create_index: int = 0
    slot: str = ""
    tokens: Mapping[str, str] = attrs.field(factory=dict, repr=False)  # Identities, by task.
    notes: tuple[TaskEvent, ...] = ()  # Added to every task's events.
    disconnections: int = 0
    is_cut_off: bool = False  # The node stopped it, for lack of servers.
    job_create_index: int = 0
    has_no_successor: bool = False  # The servers stopped it, and placed none in its stead.
    skipped_id: str = ""  # Its latest successor that was refused, or stopped before it came.
    is_reported: bool = False  # The servers have its last status.


@attrs.define(eq=False, kw_only=True)
class TrackedAlloc:
    """One allocation from the servers, from its first listing until it is collected."""

    id: str
    alloc: Allocation | None  # None for one that the runtime never gets.
    saved: ClusterRecord = ClusterRecord()
    status: AllocStatus | None = None
    deployment_id: str = ""
    # Not saved, so a new agent fetches each allocation again: a crash may have lost its update.
    modify_index: int = 0
    is_listed: bool = True
    held_until: float = -math.inf
    update_refused_at_ns: int = 0

    @property
    def is_live(self) -> bool:
        return self.alloc is not None and self.status is not None and not self.status.is_terminal

    @property
    def is_stopping(self) -> bool:
        return not self.is_listed or self.alloc is None or self.alloc.desired_status != "run"

    @property
    def took_over_disk(self) -> bool:
        return self.status is not None and self.status.took_over_disk

    def status_update(self) -> StatusUpdate | None:
        if self.status is None or self.saved.is_reported or not self.is_listed:
            return None
        status = with_events(self.status, self.saved.notes)
        if self.saved.is_cut_off:
            status = as_failed(status)
        if self.update_refused_at_ns and self.deployment_id:
            health = AllocHealth(self.deployment_id, False, self.update_refused_at_ns)
            status = attrs.evolve(status, health=health)
        return StatusUpdate(status, self.deployment_id, self.held_until)


def updated(alloc: Allocation, fetched: ServerAlloc) -> Allocation:
    """Apply the servers' update. A stop is final, and the resources stay as first allocated."""
    if fetched.desired_status != "run" or fetched.client_status == "lost":
        return attrs.evolve(
            alloc,
            desired_status="evict" if fetched.desired_status == "evict" else "stop",
            skip_shutdown_delay=fetched.skip_shutdown_delay,
        )
    new = fetched.alloc
    if (
        new is None
        or alloc.desired_status != "run"
        or new.resources.keys() != alloc.resources.keys()
    ):
        return alloc
    return attrs.evolve(
        alloc, job=new.job, deployment_id=new.deployment_id, is_canary=new.is_canary
    )


def blockers(entry: TrackedAlloc, others: Iterable[TrackedAlloc]) -> dict[str, str]:
    """Give the ids that must finish before it starts, with why. The ledger sees to cpus."""
    alloc, found = entry.alloc, {}
    if alloc is None or (entry.status and entry.status.has_started):
        return {}
    endpoints = {endpoint for port in alloc.ports for endpoint in _endpoints(alloc, port)}
    for other in others:
        if other is entry or other.alloc is None or not other.is_live:
            continue
        name = f"{other.alloc.name} ({other.id[:8]})"
        is_older = _seniority(other, other.alloc) < _seniority(entry, alloc)
        held = [port for port in other.alloc.ports if _endpoints(other.alloc, port) & endpoints]
        is_namesake = _full_name(other.alloc) == _full_name(alloc)
        if held and (is_older or other.is_stopping):
            found[other.id] = f"Waiting for port {held[0].value}: {name} holds it"
        elif other.is_stopping and (is_namesake or other.id == alloc.previous_id):
            found[other.id] = f"Waiting for the previous allocation, {name}, to stop"
    return found


def _seniority(entry: TrackedAlloc, alloc: Allocation) -> tuple[int, str, str]:
    """Of those that were placed together, the first by name has the host's first address."""
    return entry.saved.create_index, alloc.name, entry.id


def _full_name(alloc: Allocation) -> tuple[str, str]:
    return alloc.job.namespace, alloc.name


def _endpoints(alloc: Allocation, port: AllocatedPort) -> set[tuple[str, int]]:
    """Pair a port with its address, and with its host network, all of whose addresses it takes."""
    group = alloc.group
    own = (task.resources.networks for task in group.tasks if task.name == port.task)
    names = {
        asked.host_network or "default"
        for network in next(own, group.networks)
        for asked in network.reserved_ports
        if asked.label == port.label
    }
    return {(place, port.value) for place in (port.host_ip, *names)}


def awaited_disks(entries: Iterable[TrackedAlloc]) -> set[str]:
    """Give the ids of the allocations whose files a successor has yet to take over."""
    return {
        alloc_id
        for entry in entries
        if entry.alloc and entry.is_listed and not entry.took_over_disk
        for alloc_id in entry.alloc.disk_sources
    }


def collectable(entries: Iterable[TrackedAlloc]) -> list[TrackedAlloc]:
    """List the allocations that may be deleted, in the order in which they finished.

    A sticky disk stays until a successor has taken it over, or the servers forget its allocation.
    """
    entries = list(entries)
    allocs = [(entry, entry.alloc) for entry in entries if entry.alloc]
    sticky = {alloc.id for _, alloc in allocs if alloc.is_sticky and not alloc.is_canary}
    taken = {id_ for entry, alloc in allocs if entry.took_over_disk for id_ in alloc.disk_sources}
    wanted = (sticky | awaited_disks(entries)) - taken

    def finished_at_ns(entry: TrackedAlloc) -> int:
        states = entry.status.tasks.values() if entry.status else ()
        return max((state.finished_at_ns for state in states), default=0)

    finished = [entry for entry in entries if entry.saved.is_reported and entry.id not in wanted]
    return sorted(finished, key=finished_at_ns)


def stop_after_s(group: TaskGroup) -> float:
    """How long the group may run with no server in reach."""
    newer = group.disconnect.stop_on_client_after_ns if group.disconnect else None
    after_ns = group.stop_after_client_disconnect_ns if newer is None else newer
    return math.inf if after_ns is None else after_ns / 1e9
