"""Use of cpu and memory, sampled only when somebody asks.

A rate needs two samples. Each covers the host and every task, so that a caller who asks for each
allocation in turn waits once.
"""

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import attrs
import trio

from corelet.cgroupslib import CgroupError, Partitions, TaskCgroup, Usage
from corelet.runtime.cores._state import RunBlocking
from corelet.runtime.noise._meter import FRESH_S, LONGEST_SPAN_S, SHORTEST_SPAN_S, TaskWaits
from corelet.runtime.noise._shares import CpuTime
from corelet.runtime.operations import _host as host


@attrs.frozen(kw_only=True)
class TaskUsage:
    """A task's counters, and its use of cpu between two samples."""

    counters: Usage
    user_percent: float  # Of one cpu.
    system_percent: float
    mhz: float
    time_ns: int
    waits: TaskWaits | None = None
    reserved_percents: CpuTime | None = None  # The mean of the cpus that it owns.


@attrs.frozen(kw_only=True)
class HostUsage:
    cpu_percents: Mapping[str, host.CpuTimes]
    cpu_busy_s: Mapping[str, float]  # Since the boot.
    mhz_per_cpu: float
    memory: Mapping[str, int]
    disks: tuple[host.Disk, ...]
    allocs_disk: host.Disk
    uptime_s: int
    time_ns: int


@attrs.frozen(kw_only=True)
class _Sample:
    at_s: float
    time_ns: int
    cpus: Mapping[str, host.CpuTimes]
    tasks: Mapping[str, Usage | None]  # By cgroup name. None for one that has just gone.


@attrs.define(eq=False)
class Sampler:
    """Takes samples on demand, and turns pairs of them into rates."""

    _partitions: Partitions
    _blocking: RunBlocking
    _running: Callable[[], list[TaskCgroup]]
    # The counters that drivers keep themselves, by cgroup name.
    _ask_drivers: Callable[[], Awaitable[Mapping[str, Usage]]] | None = None
    _pair: tuple[_Sample, _Sample] | None = None
    _lock: trio.Lock = attrs.Factory(trio.Lock)

    async def tasks(self, names: set[str], mhz_per_cpu: float) -> dict[str, TaskUsage]:
        """Give the use of each task, by the name of its cgroup."""
        if not names:
            return {}
        earlier, later = await self._samples(names)
        scale = 100 / 1e9 / (later.at_s - earlier.at_s)
        usages = {}
        for name in names:
            before, after = earlier.tasks.get(name), later.tasks.get(name)
            if before and after:
                user = max(after.user_ns - before.user_ns, 0) * scale
                system = max(after.system_ns - before.system_ns, 0) * scale
                usages[name] = TaskUsage(
                    counters=after,
                    user_percent=user,
                    system_percent=system,
                    mhz=(user + system) / 100 * mhz_per_cpu,
                    time_ns=later.time_ns,
                )
        return usages

    async def host(self, allocs_dir: Path, mhz_per_cpu: float) -> HostUsage:
        earlier, later = await self._samples(set())
        return HostUsage(
            cpu_percents={
                name: times.percent_since(earlier.cpus.get(name, times))
                for name, times in later.cpus.items()
            },
            cpu_busy_s={
                name: (times.total - times.idle) / host.TICKS_PER_S
                for name, times in later.cpus.items()
            },
            mhz_per_cpu=mhz_per_cpu,
            memory=await self._blocking(host.read_memory),
            disks=await self._blocking(host.read_disks),
            allocs_disk=await self._blocking(host.read_disk, str(allocs_dir)),
            uptime_s=int(time.clock_gettime(time.CLOCK_BOOTTIME)),
            time_ns=later.time_ns,
        )

    async def _samples(self, names: set[str]) -> tuple[_Sample, _Sample]:
        async with self._lock:
            baseline = None
            if self._pair is not None:
                earlier, later = self._pair
                age_s = trio.current_time() - later.at_s
                if age_s < FRESH_S and names <= earlier.tasks.keys():
                    return self._pair
                if age_s < LONGEST_SPAN_S and names <= later.tasks.keys():
                    baseline = later
            baseline = baseline or await self._sample()
            await trio.sleep_until(baseline.at_s + SHORTEST_SPAN_S)
            self._pair = baseline, await self._sample()
            return self._pair

    async def _sample(self) -> _Sample:
        from_drivers = await self._ask_drivers() if self._ask_drivers else {}
        at_s, cgroups = trio.current_time(), self._running()
        return await self._blocking(
            lambda: _Sample(
                at_s=at_s,
                time_ns=time.time_ns(),
                cpus=host.read_cpu_times(),
                tasks={run.name: from_drivers.get(run.name) or self._usage(run) for run in cgroups},
            )
        )

    def _usage(self, cgroup: TaskCgroup) -> Usage | None:
        with contextlib.suppress(CgroupError):
            return self._partitions.usage(cgroup)
        return None
