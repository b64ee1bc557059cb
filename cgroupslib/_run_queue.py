"""Sums what the scheduler counts for each thread: its time on a cpu, and its wait for one."""

import os
import re
from collections.abc import Iterable

import attrs

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._partitions import CgroupError
from corelet.cgroupslib._processes import threads_of

_INVOLUNTARY = re.compile(r"^nonvoluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)


@attrs.frozen
class RunQueueTimes:
    run_ns: int = 0
    wait_ns: int = 0  # Ready to run, while another thread had the cpu.
    timeslices: int = 0  # How often a thread was given a cpu.
    involuntary_switches: int = 0  # How often the cpu was taken from it.

    def __add__(self, other: "RunQueueTimes") -> "RunQueueTimes":
        return RunQueueTimes(*(a + b for a, b in zip(self._all, other._all, strict=True)))

    def __sub__(self, other: "RunQueueTimes") -> "RunQueueTimes":
        return RunQueueTimes(*(a - b for a, b in zip(self._all, other._all, strict=True)))

    @property
    def _all(self) -> tuple[int, int, int, int]:
        return self.run_ns, self.wait_ns, self.timeslices, self.involuntary_switches


def counts_run_queue_wait() -> bool:
    """Whether the kernel was built with `CONFIG_SCHED_INFO`, as distributions' kernels are."""
    return os.path.exists("/proc/self/schedstat")


@attrs.define(eq=False, kw_only=True)
class RunQueueCounter:
    """One task's totals, which never go back.

    The kernel forgets a thread's counts when it ends. This keeps them as they were last read, so
    only what the thread did after that is lost. Use it from one thread at a time.
    """

    _counts_switches: bool = False  # It costs a second file for each thread.
    total: RunQueueTimes = attrs.field(init=False, default=RunQueueTimes())
    _last: dict[int, RunQueueTimes] = attrs.field(init=False, factory=dict)
    # A listing can miss a thread while others end, and it must not then be counted twice.
    _missed: dict[int, RunQueueTimes] = attrs.field(init=False, factory=dict)

    def read(self, pids: Iterable[int]) -> RunQueueTimes:
        """Read every thread of these processes, and give the new totals. It blocks."""
        now = {
            thread: times
            for pid in pids
            for thread in threads_of(pid)
            if (times := self._read_thread(f"/proc/{pid}/task/{thread}"))
        }
        return self.add(now)

    def add(self, now: dict[int, RunQueueTimes]) -> RunQueueTimes:
        """Take a reading of every thread, by its id."""
        for thread, times in now.items():
            before = self._last.pop(thread, None) or self._missed.get(thread, RunQueueTimes())
            is_another = min((times - before)._all) < 0  # The id has been given out again.
            self.total += times if is_another else times - before
        self._missed, self._last = self._last, dict(now)
        return self.total

    def _read_thread(self, directory: str) -> RunQueueTimes | None:
        try:
            run_ns, wait_ns, timeslices = map(int, files.read(f"{directory}/schedstat").split())
            switches = self._read_switches(directory) if self._counts_switches else 0
        except (CgroupError, OSError):  # It has ended.
            return None
        return RunQueueTimes(run_ns, wait_ns, timeslices, switches)

    @staticmethod
    def _read_switches(directory: str) -> int:
        # The file has the thread's name, which may be any bytes.
        with open(f"{directory}/status", encoding="latin-1", newline="\n") as status:
            found = _INVOLUNTARY.search(status.read())
        return int(found[1]) if found else 0
