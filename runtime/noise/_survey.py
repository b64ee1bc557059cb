"""Watches the reserved cpus for a few seconds, to name the processes and interrupts on them."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import trio

from corelet.cgroupslib import NO_CPUS, CgroupError, CpuSet, Partitions, list_processes
from corelet.runtime.cores._manager import CpuManager
from corelet.runtime.cores._run_cgroups import RunCgroup
from corelet.runtime.cores._state import RunBlocking
from corelet.runtime.noise import _kernel as kernel
from corelet.runtime.noise._interrupts import Counts, Source, counts_between, read_interrupts
from corelet.runtime.noise._kernel import ProcessName, Thread
from corelet.runtime.noise._meter import CpuMeter
from corelet.runtime.noise._shares import CpuTime, Sample, divide

# The kernel says only where a thread last ran, so the threads are read often.
PASS_EVERY_S = 0.1
_REST_PER_PASS = 3  # On a host with many threads, the passes take a quarter of the time at most.


@attrs.frozen(kw_only=True)
class Intruder:
    pid: int
    process: ProcessName
    percent: float  # Of the cpu.
    run: RunCgroup | None = None  # If it is another task's.


@attrs.frozen(kw_only=True)
class CpuNoise:
    percents: CpuTime
    intruders: Sequence[Intruder] = ()  # The largest first.
    interrupts: Mapping[Source, int] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Survey:
    began_ns: int
    length_s: float
    cpus: Mapping[int, CpuNoise]  # Without those whose owner changed meanwhile.
    tickless: CpuSet = NO_CPUS  # The boot option nohz_full.


async def survey(
    cores: CpuManager, meter: CpuMeter, blocking: RunBlocking, cpus: CpuSet, length_s: float
) -> Survey:
    passes = _Passes(cores.partitions, cpus)
    await blocking(passes.read, cores.run_cgroups())
    earlier, began_s = await meter.sample(), trio.current_time()
    began_ns, counts_before = await blocking(_timed_interrupts)
    took_s = 0.0
    while (now_s := trio.current_time()) < began_s + length_s:
        pause_s = max(PASS_EVERY_S, _REST_PER_PASS * took_s)
        await trio.sleep_until(min(now_s + pause_s, began_s + length_s))
        took_s = await blocking(passes.read, cores.run_cgroups())
    later = await meter.sample()
    ended_ns, counts = await blocking(_timed_interrupts)
    percents, lent = divide(earlier, later).percents(), earlier.lent | later.lent
    owners = {cpu: owner.run_id for owner in later.owners.values() for cpu in owner.cpus}
    return Survey(
        began_ns=began_ns,
        length_s=max(ended_ns - began_ns, 1) / 1e9,
        cpus={
            cpu: CpuNoise(
                percents=percents[cpu],
                intruders=passes.intruders(cpu, owners[cpu], is_lent=cpu in lent)
                if _can_be_told_apart(later, cpu)
                else (),
                interrupts=counts_between(counts_before, counts, cpu),
            )
            for cpu in cpus
            if cpu in percents
        },
        tickless=await blocking(_read_tickless),
    )


def _can_be_told_apart(sample: Sample, cpu: int) -> bool:
    """Whether the owner's processes are known. If not, any that ran there may be its own."""
    return all(owner.use for owner in sample.owners.values() if cpu in owner.cpus)


@attrs.define(eq=False)
class _Passes:
    """Adds up what each process has run on each watched cpu. `read` blocks."""

    _partitions: Partitions
    _cpus: CpuSet
    _threads: Mapping[int, Thread] = attrs.Factory(dict)
    _times_s: list[float] = attrs.Factory(list)  # Of the passes.
    _seconds: dict[int, dict[int, float]] = attrs.Factory(dict)  # By cpu, and then by pid.
    _names: dict[int, ProcessName | None] = attrs.Factory(dict)
    _runs: dict[int, RunCgroup] = attrs.Factory(dict)  # By pid.

    def read(self, runs: Sequence[RunCgroup]) -> float:
        """Make one pass over every thread of the host, and give the time that it took."""
        began_s, expected = time.monotonic(), [r for r in runs if r.borrows or not r.is_shared]
        # Before and after, so that an owner's short-lived child is not taken for an intruder.
        self._find_processes(expected if self._times_s else runs)
        threads = kernel.read_threads(list_processes(), self._threads)
        self._find_processes(expected)
        for id_, thread in threads.items() if self._times_s else ():
            ran_s = kernel.run_since(thread, self._threads.get(id_))
            # A listing can miss a thread, which then seems new, with all the time that it ever had.
            if thread.cpu in self._cpus and 0 < ran_s <= time.monotonic() - self._times_s[0]:
                self._seconds.setdefault(thread.cpu, defaultdict(float))[thread.pid] += ran_s
                if thread.pid not in self._names:
                    self._names[thread.pid] = kernel.read_name(thread.pid)
        self._threads = threads
        self._times_s.append(began_s)
        return time.monotonic() - began_s

    def intruders(self, cpu: int, owner_id: str, *, is_lent: bool) -> list[Intruder]:
        found, length_s = [], self._times_s[-1] - self._times_s[0]
        for pid, seconds in self._seconds.get(cpu, {}).items():
            run, name = self._runs.get(pid), self._names[pid]
            if name and not (run and (run.id == owner_id or (run.borrows and is_lent))):
                percent = min(100 * seconds / length_s, 100)
                found.append(Intruder(pid=pid, process=name, percent=percent, run=run))
        return sorted(found, key=lambda intruder: -intruder.percent)

    def _find_processes(self, runs: Sequence[RunCgroup]) -> None:
        for run in runs:
            with contextlib.suppress(CgroupError):  # It has just ended.
                self._runs.update(dict.fromkeys(self._partitions.pids(run.cgroup), run))


def _timed_interrupts() -> tuple[int, Counts]:
    return time.time_ns(), read_interrupts()


def _read_tickless() -> CpuSet:
    with contextlib.suppress(OSError, ValueError):  # It may be missing, or read "(null)".
        return CpuSet.parse(Path("/sys/devices/system/cpu/nohz_full").read_text())
    return NO_CPUS
