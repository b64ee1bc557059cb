"""Divides a reserved cpu's time between those who used it. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import attrs

from corelet.cgroupslib import NO_CPUS, CpuSet
from corelet.runtime.noise._kernel import CpuCounters, CpuUse, HostCounters, Thread, run_since

TaskKey = tuple[str, str]  # An allocation's id, and a task's name.


class CpuTime(NamedTuple):
    """Who had a cpu, in seconds or in percent. The rest was idle."""

    owner: float = 0
    borrowers: float = 0
    others: float = 0  # Every other process, and the kernel's threads.
    interrupts: float = 0
    steal: float = 0


@attrs.frozen(kw_only=True)
class Owner:
    """A task that has reserved cpus, and its counters at one moment."""

    cpus: CpuSet
    run_id: str = ""  # Empty while it does not run.
    use: CpuUse | None = CpuUse()  # None if its processes cannot be seen.
    threads: Mapping[int, Thread] = attrs.field(factory=dict)  # Read if `use` is not by cpu.


@attrs.frozen(kw_only=True)
class Sample:
    host: HostCounters
    owners: Mapping[TaskKey, Owner]
    lent: CpuSet = NO_CPUS
    borrowers: CpuUse | None = None  # Of them all. None while nothing is lent.


@attrs.frozen
class Interval:
    """The seconds of each reserved cpu between two samples.

    `others` is a difference of rounded counters, so it can be a little below zero.
    """

    length_s: float
    cpus: Mapping[int, CpuTime]

    def percents(self) -> dict[int, CpuTime]:
        scale = 100 / self.length_s if self.length_s > 0 else 0
        return {
            cpu: CpuTime(*(min(max(seconds * scale, 0), 100) for seconds in time))
            for cpu, time in self.cpus.items()
        }


def mean(times: Collection[CpuTime]) -> CpuTime | None:
    columns = zip(*times, strict=True)
    return CpuTime(*(sum(column) / len(times) for column in columns)) if times else None


def divide(earlier: Sample, later: Sample) -> Interval:
    """Leave out the cpus of an owner that has started, ended or been resized in between."""
    length_s = later.host.at_s - earlier.host.at_s
    hosts = {
        cpu: _host_time(earlier.host.cpus[cpu], later.host.cpus[cpu], length_s)
        for cpu in earlier.host.cpus.keys() & later.host.cpus.keys()
    }
    own: dict[int, float] = {}
    for key, owner in later.owners.items():
        before = earlier.owners.get(key)
        if before and (before.run_id, before.cpus) == (owner.run_id, owner.cpus):
            room = {cpu: hosts[cpu].processes_s for cpu in owner.cpus if cpu in hosts}
            own |= _of_owner(before, owner, room)
    lent = earlier.lent | later.lent
    left = {cpu: max(hosts[cpu].processes_s - own[cpu], 0) for cpu in lent if cpu in own}
    borrowed = _of_borrowers(earlier.borrowers, later.borrowers, left)
    return Interval(length_s, {c: _combine(hosts[c], own[c], borrowed.get(c, 0)) for c in own})


class _HostTime(NamedTuple):
    processes_s: float
    interrupts_s: float
    steal_s: float
    counted_twice_s: float = 0  # As an interrupt's, and as the interrupted process's.


def _host_time(before: CpuCounters, after: CpuCounters, length_s: float) -> _HostTime:
    steal_s, interrupts_s = after.steal_s - before.steal_s, after.interrupts_s - before.interrupts_s
    busy_s = length_s - (after.idle_s - before.idle_s) - steal_s
    if before.processes_s is None or after.processes_s is None:
        return _HostTime(busy_s - interrupts_s, interrupts_s, steal_s)
    processes_s = after.processes_s - before.processes_s
    # Most kernels only sample interrupts at the tick, which an idle cpu does not have.
    interrupts_s = max(interrupts_s, busy_s - processes_s)
    twice_s = min(processes_s + interrupts_s - busy_s, interrupts_s, processes_s)
    return _HostTime(processes_s, interrupts_s, steal_s, twice_s)


def _combine(host: _HostTime, own_s: float, borrowed_s: float) -> CpuTime:
    kept = 1 - host.counted_twice_s / host.processes_s if host.processes_s > 0 else 1
    others_s = host.processes_s - own_s - borrowed_s
    return CpuTime(
        own_s * kept, borrowed_s * kept, others_s * kept, host.interrupts_s, host.steal_s
    )


def _of_owner(before: Owner, after: Owner, room: Mapping[int, float]) -> dict[int, float]:
    if before.use is None or after.use is None:  # With no evidence, nobody else is blamed.
        return dict(room)
    if (exact := _by_cpu(before.use, after.use, room)) is not None:
        return exact
    total_s = max(after.use.total_s - before.use.total_s, 0)
    seen: dict[int, float] = defaultdict(float)
    for id_, thread in after.threads.items():
        seen[thread.cpu] += run_since(thread, before.threads.get(id_))
    # Each thread's time goes to the cpu where it was last seen, as far as that cpu was busy.
    placed = {cpu: min(seen[cpu], max(room[cpu], 0)) for cpu in room}
    if total_s <= sum(placed.values()):
        return _in_proportion(total_s, placed)
    left = {cpu: max(room[cpu] - placed[cpu], 0) for cpu in room}
    rest = _in_proportion(total_s - sum(placed.values()), left)
    return {cpu: placed[cpu] + rest[cpu] for cpu in room}


def _of_borrowers(
    before: CpuUse | None, after: CpuUse | None, room: Mapping[int, float]
) -> dict[int, float]:
    if before is None or after is None:  # Lending began or ended in between.
        return dict(room)
    if (exact := _by_cpu(before, after, room)) is not None:
        return exact
    # Their total includes the shared cpus, so it is only the most that they can have had here.
    return _in_proportion(min(max(after.total_s - before.total_s, 0), sum(room.values())), room)


def _by_cpu(before: CpuUse, after: CpuUse, cpus: Iterable[int]) -> dict[int, float] | None:
    if before.by_cpu is None or after.by_cpu is None:
        return None
    return {cpu: max(after.by_cpu.get(cpu, 0) - before.by_cpu.get(cpu, 0), 0) for cpu in cpus}


def _in_proportion(total: float, weights: Mapping[int, float]) -> dict[int, float]:
    whole = sum(weights.values())
    return {
        cpu: total * weight / whole if whole else total / len(weights)
        for cpu, weight in weights.items()
    }
