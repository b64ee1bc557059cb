"""The metrics of the node as a whole, with the names, labels and units of Nomad's client."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from corelet.api.metrics._samples import Labels, Sample
from corelet.model import Allocation, AllocStatus, ClientStatus, Node
from corelet.runtime.operations import HostUsage

Allocations = Sequence[tuple[Allocation, AllocStatus]]
_LIVE = ("pending", "running")


def node_labels(node: Node, *, is_eligible: bool) -> Labels:
    return {
        "datacenter": node.datacenter,
        "node_class": node.node_class or "none",
        "node_id": node.id,
        "node_pool": node.node_pool,
        "node_scheduling_eligibility": "eligible" if is_eligible else "ineligible",
        "node_status": "ready",
    }


def host_samples(usage: HostUsage, labels: Labels) -> Iterator[Sample]:
    memory = usage.memory
    yield Sample("nomad.client.uptime", usage.uptime_s, labels)
    for name, value in {
        "total": memory["MemTotal"],
        "available": memory["MemAvailable"],
        "used": memory["MemTotal"] - memory["MemAvailable"],
        "free": memory["MemFree"],
    }.items():
        yield Sample(f"nomad.client.host.memory.{name}", value, labels)
    for cpu, percent in usage.cpu_percents.items():
        own, busy = {**labels, "cpu": cpu}, 100 - percent.idle
        for name, share in {
            "user": percent.user,
            "system": percent.system,
            "idle": percent.idle,
            "total": busy,
            "total_percent": busy,
            "total_ticks": busy / 100 * usage.mhz_per_cpu,
        }.items():
            yield Sample(f"nomad.client.host.cpu.{name}", share, own)
        ticks = usage.cpu_busy_s[cpu] * usage.mhz_per_cpu
        yield Sample("nomad.client.host.cpu.total_ticks_count", ticks, own, is_counter=True)
    for disk in usage.disks:
        for name, amount in {
            "size": disk.size_bytes,
            "used": disk.used_bytes,
            "available": disk.available_bytes,
            "used_percent": disk.used_percent,
            "inodes_percent": disk.inodes_percent,
        }.items():
            yield Sample(f"nomad.client.host.disk.{name}", amount, {**labels, "disk": disk.device})


def capacity_samples(node: Node, allocations: Allocations, labels: Labels) -> Iterator[Sample]:
    """Give what is and is not allocated, in MHz, MB and Mbit/s."""
    live = [alloc for alloc, status in allocations if status.client_status in _LIVE]
    for name, offered, used in (
        ("cpu", node.cpu_mhz - node.reserved_cpu_mhz, (a.usage.cpu_mhz for a in live)),
        ("memory", node.memory_mb - node.reserved_memory_mb, (a.usage.memory_mb for a in live)),
        ("disk", node.disk_mb - node.reserved_disk_mb, (a.usage.disk_mb for a in live)),
    ):
        yield Sample(f"nomad.client.allocated.{name}", total := sum(used), labels)
        yield Sample(f"nomad.client.unallocated.{name}", offered - total, labels)
    tasks = (task for alloc in live for task in alloc.resources.values())
    most = sum(max(task.memory_max_mb, task.memory_mb) for task in tasks)
    yield Sample("nomad.client.allocated.max_memory", most, labels)
    for nic in node.nics:
        own, mbits = {**labels, "device": nic.name}, sum(a.mbits.get(nic.name, 0) for a in live)
        yield Sample("nomad.client.allocated.network", mbits, own)
        yield Sample("nomad.client.unallocated.network", nic.mbits - mbits, own)


def allocation_samples(
    allocations: Allocations, labels: Labels, *, waiting_for_cpus: int
) -> Iterator[Sample]:
    counts = Counter(status.client_status for _, status in allocations)
    for name in get_args(ClientStatus):
        yield Sample("corelet.allocations", counts[name], {"status": name}, help="On this node.")
    statuses = {alloc.id: status.client_status for alloc, status in allocations}
    pending = [alloc for alloc, status in allocations if status.client_status == "pending"]
    # As in Nomad, these two are among the pending ones.
    blocked = sum(statuses.get(alloc.previous_id) in _LIVE for alloc in pending)
    migrating = sum(
        alloc.group.ephemeral_disk.migrate
        and bool(alloc.previous_id)
        and alloc.previous_id not in statuses
        for alloc in pending
    )
    for name, count in {
        "pending": counts["pending"],
        "running": counts["running"],
        "terminal": len(allocations) - counts["pending"] - counts["running"],
        "blocked": max(blocked, waiting_for_cpus),
        "migrating": migrating,
    }.items():
        yield Sample(f"nomad.client.allocations.{name}", count, labels)
    states = Counter(task.state for _, status in allocations for task in status.tasks.values())
    for state in ("pending", "running", "dead"):
        yield Sample(f"nomad.client.tasks.{state}", states[state], labels)
