"""Pins and kills processes that may fork, exit or be replaced meanwhile."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._files import explained, read_number
from corelet.cgroupslib._partitions import CgroupError
from corelet.cgroupslib._pidfd import pidfd_open, pidfd_send_signal

# A thread born during a pass may inherit the old mask, so passes repeat until one changes
# nothing. Only a process that keeps undoing our work uses them all.
MAX_PASSES = 16
_PIDFDS_AT_ONCE = 128  # Well below the usual limit of 1,024 open files.
_PERCENT_OF_PIDS = 15  # As systemd gives each service.


def default_pids_limit() -> int:
    """A task's share of the processes and threads that the kernel allows, or 0 if it hides that."""
    limits = (read_number(Path("/proc/sys/kernel", name)) for name in ("pid_max", "threads-max"))
    return min(limits) * _PERCENT_OF_PIDS // 100


def ticks_since_boot() -> int:
    """The present moment, as the kernel counts a process's start."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9


def threads_of(pid: int) -> list[int]:
    with (
        explained(f"list the threads of process {pid}"),
        contextlib.suppress(FileNotFoundError, ProcessLookupError),
    ):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def masks_of(threads: Iterable[int]) -> Iterator[tuple[int, CpuSet]]:
    """Each thread that is still there, with the cpus that it may run on."""
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            yield thread, CpuSet.of(os.sched_getaffinity(thread))


def set_mask(thread: int, cpus: CpuSet) -> None:
    with (
        explained(f"move thread {thread} to cpus {cpus or '(none)'}"),
        contextlib.suppress(ProcessLookupError),
    ):
        os.sched_setaffinity(thread, cpus)


def confine_process(pid: int, cpus: CpuSet) -> None:
    """Keep every thread of a process on `cpus`. A process that has ended is no error."""
    moved: set[int] = set()
    for _ in range(MAX_PASSES):
        masks = masks_of(set(threads_of(pid)) - moved)
        misplaced = [thread for thread, mask in masks if mask != cpus]
        if not misplaced:
            return
        for thread in misplaced:
            set_mask(thread, cpus)
        moved.update(misplaced)


def within_own_cpuset(cpus: CpuSet) -> CpuSet:
    """Those of `cpus` that this process's cpuset allows, whatever its affinity is now.

    The kernel trims any mask to the cpuset, so a spare thread asks for them all. That works on
    every layout, and where no cgroup is mounted.
    """

    def probe() -> CpuSet:
        # If none is allowed the call fails, and the mask that we have shares none with `cpus`.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)
        return CpuSet.of(os.sched_getaffinity(0)) & cpus

    if cpus <= CpuSet.of(os.sched_getaffinity(0)):
        return cpus
    with ThreadPoolExecutor(1) as spare:
        return spare.submit(probe).result()


@contextlib.contextmanager
def open_pidfds(pids: Iterable[int]) -> Iterator[dict[int, int]]:
    """Open pidfds, by pid. A pid may have been reused, so check whose it is afterwards."""
    pidfds = {}
    try:
        for pid in pids:
            # The pid of a process that is being reaped gives ENOENT or EINVAL on some kernels.
            try:
                pidfds[pid] = pidfd_open(pid)
            except OSError as error:
                if os.path.exists(f"/proc/{pid}/ns/pid"):
                    raise CgroupError(f"cannot watch process {pid}: {error.strerror}") from error
        yield pidfds
    finally:
        for pidfd in pidfds.values():
            os.close(pidfd)


def send(pidfd: int, number: signal.Signals) -> bool:
    """Send a signal. Gives False if the process is gone, or is another user's."""
    try:
        pidfd_send_signal(pidfd, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def stop_all(find: Callable[[], Collection[int]]) -> None:
    """Send SIGSTOP, once, to the processes that `find` lists."""
    pids = list(find())
    for start in range(0, len(pids), _PIDFDS_AT_ONCE):
        with open_pidfds(pids[start : start + _PIDFDS_AT_ONCE]) as pidfds:
            for pid in pidfds.keys() & find():
                send(pidfds[pid], signal.SIGSTOP)


def kill_all(name: str, find: Callable[[], Collection[int]], *, deadline: float) -> None:
    """Kill the processes that `find` lists until it lists none. The caller stops their forking."""
    while pids := list(find()):
        killed = False
        for start in range(0, len(pids), _PIDFDS_AT_ONCE):
            with open_pidfds(pids[start : start + _PIDFDS_AT_ONCE]) as pidfds:
                ours = [pidfds[pid] for pid in find() if pid in pidfds]
                dying = [pidfd for pidfd in ours if send(pidfd, signal.SIGKILL)]
                killed = killed or bool(dying)
                for pidfd in dying:
                    wait_for(pidfd, select.POLLIN, deadline=deadline)
        out_of_time = time.monotonic() >= deadline
        if out_of_time or not killed:
            left = set(find())
            if left and (out_of_time or left <= set(pids)):
                raise survivors_error(name, left)


def wait_for(descriptor: int, events: int, *, deadline: float) -> bool:
    """Wait for one of `events`, and say whether it came in time."""
    poll = select.poll()
    poll.register(descriptor, events)
    longest_ms = 2**31 - 1
    return bool(poll.poll(min(max(deadline - time.monotonic(), 0) * 1000, longest_ms)))


def survivors_error(name: str, pids: Collection[int]) -> CgroupError:
    return CgroupError(
        f"cannot kill task {name}: processes {sorted(pids)[:10]} are still there. "
        "They may be stuck in the kernel, as on a dead network mount, or be another user's."
    )
