"""Samples the reserved cpus and the tasks' waits, when somebody asks."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from pathlib import Path

import attrs
import trio

from corelet.cgroupslib import (
    NO_CPUS,
    CgroupError,
    CpuSet,
    RunQueueCounter,
    RunQueueTimes,
    TaskCgroup,
    counts_run_queue_wait,
)
from corelet.runtime.cores._manager import CpuManager
from corelet.runtime.cores._state import RunBlocking
from corelet.runtime.noise import _kernel as kernel
from corelet.runtime.noise._kernel import CpuUse
from corelet.runtime.noise._shares import CpuTime, Interval, Owner, Sample, TaskKey, divide

FRESH_S = 1.0  # A rate is served again for this long.
SHORTEST_SPAN_S = 0.25
LONGEST_SPAN_S = 30.0  # An older sample is no baseline for what is happening now.

_ROUNDING_S = 0.04  # Four of /proc/stat's columns, each in hundredths of a second.

_Owners = Mapping[TaskKey, tuple[CpuSet, TaskCgroup | None]]


@attrs.frozen(kw_only=True)
class TaskWaits:
    """What has held one run back. The totals never fall."""

    times: RunQueueTimes | None  # None if the kernel does not count them.
    wait_percent: float = 0  # Of the time between two readings, summed over its threads.
    pressure_s: Mapping[str, float] = attrs.field(factory=dict)  # By resource.


@attrs.define(eq=False)
class CpuTotals:
    """Each cpu's seconds while it was reserved, since the agent started. They never fall."""

    seconds: dict[int, CpuTime] = attrs.Factory(dict)
    # Dropping each negative rounding error, and keeping each positive one, would invent intruders.
    _owed_s: dict[int, float] = attrs.Factory(dict)

    def add(self, interval: Interval) -> None:
        for cpu, time in interval.cpus.items():
            others_s = time.others - self._owed_s.get(cpu, 0)
            self._owed_s[cpu] = min(max(-others_s, 0), _ROUNDING_S)
            pairs = zip(
                self.seconds.get(cpu, CpuTime()), time._replace(others=others_s), strict=True
            )
            self.seconds[cpu] = CpuTime(*(total + max(more, 0) for total, more in pairs))


class CpuMeter:
    """Measures the time of the reserved cpus. With none, it reads nothing."""

    def __init__(self, cores: CpuManager, blocking: RunBlocking) -> None:
        self._cores, self._blocking = cores, blocking
        self._totals, self._lock = CpuTotals(), trio.Lock()
        self._last: Sample | None = None
        self._last_at_s = 0.0
        self._percents: dict[int, CpuTime] = {}

    async def sample(self) -> Sample:
        async with self._lock:
            return await self._sample()

    async def percents(self) -> Mapping[int, CpuTime]:
        """Give each reserved cpu's recent time."""
        async with self._lock:
            if not (owners := self.owners()):
                return {}
            age_s = trio.current_time() - self._last_at_s
            reserved = CpuSet.union(cpus for cpus, _ in owners.values())
            if not self._is_comparable(owners) or age_s > LONGEST_SPAN_S:
                await self._sample()
            elif age_s < FRESH_S and reserved == CpuSet.of(self._percents):
                return self._percents
            await trio.sleep_until(self._last_at_s + SHORTEST_SPAN_S)
            await self._sample()
            return self._percents

    async def totals(self) -> Mapping[int, CpuTime]:
        """Give the seconds of each cpu that is reserved now."""
        await self.percents()
        reserve = self._cores.statistics().split.reserve
        return {cpu: self._totals.seconds.get(cpu, CpuTime()) for cpu in reserve}

    def owners(self) -> _Owners:
        runs = {(run.alloc_id, run.task): run.cgroup for run in self._cores.run_cgroups()}
        return {
            (alloc_id, task): (cpus, runs.get((alloc_id, task)))
            for alloc_id, assignment in self._cores.statistics().assignments.items()
            for task, cpus in assignment.cpus.items()
            if cpus
        }

    def _is_comparable(self, owners: _Owners) -> bool:
        last = self._last.owners if self._last else {}
        now = {key: (cpus, run.name if run else "") for key, (cpus, run) in owners.items()}
        return now == {key: (owner.cpus, owner.run_id) for key, owner in last.items()}

    async def _sample(self) -> Sample:
        sample = await self._blocking(
            self._read, self.owners(), self._cores.statistics().split.lent
        )
        if self._last:
            self._totals.add(interval := divide(self._last, sample))
            if trio.current_time() - self._last_at_s >= SHORTEST_SPAN_S:
                self._percents = interval.percents()
        self._last, self._last_at_s = sample, trio.current_time()
        return sample

    @functools.cached_property
    def _root_accounts(self) -> Path | None:
        return kernel.find_root_accounts()

    def _read(self, owners: _Owners, lent: CpuSet) -> Sample:
        # The counters that are subtracted from each other are read together, and the rest after.
        host = kernel.read_host(self._root_accounts)
        uses = {
            run.name: kernel.read_cpu_use(kernel.directories_of(run))
            for _, run in owners.values()
            if run
        }
        borrowers = kernel.read_cpu_use(self._borrow_partition()) if lent else None
        read = {
            key: self._read_owner(cpus, run, uses[run.name]) if run else Owner(cpus=cpus)
            for key, (cpus, run) in owners.items()
        }
        return Sample(host=host, owners=read, lent=lent, borrowers=borrowers)

    def _borrow_partition(self) -> list[Path]:
        """Its count includes the borrowers that came and went between two samples."""
        partitions = self._cores.partitions
        anyone = partitions.as_borrower(partitions.plan("any", reserved=NO_CPUS, preferred=NO_CPUS))
        return [directory.parent for directory in kernel.directories_of(anyone)]

    def _read_owner(self, cpus: CpuSet, run: TaskCgroup, use: CpuUse | None) -> Owner:
        is_in_cgroup = run.foreign is None or run.foreign.kind in ("inside", "adopted")
        if use and is_in_cgroup and (use.by_cpu or len(cpus) == 1):
            return Owner(cpus=cpus, run_id=run.name, use=use)
        with contextlib.suppress(CgroupError):
            if pids := self._cores.partitions.pids(run):
                if not (use and is_in_cgroup):
                    usage = self._cores.partitions.usage(run)
                    use = CpuUse((usage.user_ns + usage.system_ns) / 1e9)
                threads = kernel.read_threads(pids, {})
                return Owner(cpus=cpus, run_id=run.name, use=use, threads=threads)
        return Owner(cpus=cpus, run_id=run.name, use=None)


@attrs.define(eq=False)
class _Run:
    cgroup: TaskCgroup
    counter: RunQueueCounter = attrs.Factory(lambda: RunQueueCounter(counts_switches=True))
    at_s: float | None = None
    waits: TaskWaits | None = None  # Set once there is a rate.


class WaitMeter:
    """Measures each run's wait for a cpu. It reads only the runs that it is asked about."""

    def __init__(self, cores: CpuManager, blocking: RunBlocking) -> None:
        self._cores, self._blocking, self._lock = cores, blocking, trio.Lock()
        self._runs: dict[str, _Run] = {}

    async def read(self, run_ids: Collection[str]) -> dict[str, TaskWaits]:
        async with self._lock:
            live = {run.id: run.cgroup for run in self._cores.run_cgroups()}
            self._runs = {id_: run for id_, run in self._runs.items() if id_ in live}
            wanted = {
                id_: self._runs.setdefault(id_, _Run(live[id_])) for id_ in run_ids if id_ in live
            }
            stale, without_baseline, now_s = [], [], trio.current_time()
            for id_, run in wanted.items():
                run.cgroup = live[id_]
                if run.at_s is None or now_s - run.at_s > LONGEST_SPAN_S:
                    run.at_s = run.waits = None
                    without_baseline.append(run)
                if run.at_s is None or run.waits is None or now_s - run.at_s >= FRESH_S:
                    stale.append(run)
            if without_baseline:
                await self._blocking(self._read, without_baseline, now_s)
                await trio.sleep_until(now_s + SHORTEST_SPAN_S)
            if stale:
                await self._blocking(self._read, stale, trio.current_time())
            return {id_: run.waits for id_, run in wanted.items() if run.waits}

    def _read(self, runs: Collection[_Run], now_s: float) -> None:
        is_counted = counts_run_queue_wait()
        for run in runs:
            before = run.counter.total
            with contextlib.suppress(CgroupError):  # It has just ended.
                run.counter.read(self._cores.partitions.pids(run.cgroup))
            if run.at_s is not None:
                waited_s = (run.counter.total - before).wait_ns / 1e9
                run.waits = TaskWaits(
                    times=run.counter.total if is_counted else None,
                    wait_percent=100 * waited_s / (now_s - run.at_s or 1),
                    pressure_s=kernel.read_pressure(kernel.directories_of(run.cgroup)),
                )
            run.at_s = now_s
