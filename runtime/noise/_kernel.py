"""Reads the kernel's counters of cpu time. Everything here blocks."""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs

from corelet.cgroupslib import TaskCgroup, read_mounts

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_KERNEL_THREAD = 0x00200000  # PF_KTHREAD
_PRESSURES = ("cpu", "memory", "io")


@attrs.frozen(kw_only=True)
class CpuCounters:
    """One cpu's seconds since the boot."""

    idle_s: float = 0
    interrupts_s: float = 0
    steal_s: float = 0
    processes_s: float | None = None  # Of every process. Only cgroup v1 counts it exactly.


@attrs.frozen
class HostCounters:
    at_s: float
    cpus: Mapping[int, CpuCounters]


@attrs.frozen
class CpuUse:
    """A cgroup's seconds on a cpu, with those of the processes and children that have ended."""

    total_s: float = 0
    by_cpu: Mapping[int, float] | None = None  # Cgroup v2 does not count it.


@attrs.frozen
class Thread:
    pid: int
    run_s: float
    cpu: int  # The one on which it last ran.


def find_root_accounts() -> Path | None:
    """Find cgroup v1's count of all processes' time. A container's top is not the root."""
    tops = (mount.point for mount in read_mounts().visible("cgroup") if "cpuacct" in mount.options)
    return next((top for top in tops if (top / "release_agent").exists()), None)


def read_host(root_accounts: Path | None) -> HostCounters:
    """Read every online cpu.

    The columns for user and system time are left out. They are sampled at the timer tick, and miss
    a task that wakes briefly. Idle time is measured with the clock.
    """
    text, at_s = _read("/proc/stat"), time.monotonic()
    use = read_cpu_use([root_accounts]) if root_accounts else None
    processes = (use and use.by_cpu) or {}
    cpus = {}
    for name, *fields in (line.split() for line in text.splitlines() if line.startswith("cpu")):
        if name != "cpu":
            idle, waiting, hard, soft, steal = (int(field) / _TICKS_PER_S for field in fields[3:8])
            cpu = int(name.removeprefix("cpu"))
            cpus[cpu] = CpuCounters(
                idle_s=idle + waiting,
                interrupts_s=hard + soft,
                steal_s=steal,
                processes_s=processes.get(cpu),
            )
    return HostCounters(at_s, cpus)


def directories_of(cgroup: TaskCgroup) -> list[Path]:
    """Give the cgroups in which a task really runs."""
    is_adopted = cgroup.foreign is not None and cgroup.foreign.kind == "adopted"
    place = cgroup.foreign if cgroup.foreign and is_adopted else cgroup
    return list(map(Path, place.directories))


def read_cpu_use(directories: Iterable[Path]) -> CpuUse | None:
    """Read whichever of a task's cgroups counts its time. Gives None if none does."""
    for directory in directories:
        if columns := _read(f"{directory}/cpuacct.usage_percpu").split():
            by_cpu = {cpu: int(column) / 1e9 for cpu, column in enumerate(columns)}
            return CpuUse(sum(by_cpu.values()), by_cpu)
        if (words := _read(f"{directory}/cpu.stat").split())[:1] == ["usage_usec"]:
            return CpuUse(int(words[1]) / 1e6)
    return None


def read_pressure(directories: Iterable[Path]) -> dict[str, float]:
    """Give the seconds for which some thread was stalled, by resource. Cgroup v1 has none."""
    return {
        resource: int(line.rpartition("total=")[2]) / 1e6
        for directory in directories
        for resource in _PRESSURES
        for line in _read(f"{directory}/{resource}.pressure").splitlines()
        if line.startswith("some ")
    }


def read_threads(pids: Iterable[int], earlier: Mapping[int, Thread]) -> dict[int, Thread]:
    """Read each thread, by its id. One that has not run since `earlier` costs one file only."""
    threads = {}
    for pid in pids:
        for id_ in _thread_ids(pid):
            directory, known = f"/proc/{pid}/task/{id_}", earlier.get(id_)
            times = _read(f"{directory}/schedstat").split()
            if times and known and known.run_s == int(times[0]) / 1e9:
                threads[id_] = known
            elif fields := _stat_fields(_read(f"{directory}/stat")):
                ticks = int(fields[11]) + int(fields[12])
                run_s = int(times[0]) / 1e9 if times else ticks / _TICKS_PER_S
                threads[id_] = Thread(pid, run_s, int(fields[36]))
    return threads


def run_since(thread: Thread, earlier: Thread | None) -> float:
    """Give a thread's seconds between two readings. A new one may have the id of an old one."""
    is_same = earlier is not None and earlier.pid == thread.pid
    return max(thread.run_s - earlier.run_s, 0) if earlier and is_same else thread.run_s


@attrs.frozen(kw_only=True)
class ProcessName:
    name: str
    is_kernel: bool = False
    unit: str = ""  # Its systemd service or scope.


def read_name(pid: int) -> ProcessName | None:
    """Read a process's short name. Its command line may hold a secret, so it is never read."""
    if not (fields := _stat_fields(stat := _read(f"/proc/{pid}/stat"))):
        return None
    parts = _read(f"/proc/{pid}/cgroup").replace("\n", "/").split("/")
    return ProcessName(
        name=stat.partition("(")[2].rpartition(") ")[0],
        is_kernel=bool(int(fields[6]) & _KERNEL_THREAD),
        unit=next((part for part in parts[::-1] if part.endswith((".service", ".scope"))), ""),
    )


def _stat_fields(stat: str) -> list[str]:
    """The fields after the name. Each index is 3 less than its number in proc_pid_stat(5)."""
    return stat.rpartition(") ")[2].split()


def _thread_ids(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def _read(path: str) -> str:
    """Give "" for a file that is missing, switched off, hidden, or of a process that has ended."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace")
    return ""
