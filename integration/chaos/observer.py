"""Samples the kernel's mask of every thread of every task, and asks corelet nothing.

A task's processes are those with a mark in their environment. A sweep is not one instant: a cpu can
change hands in the middle of it. So a mask counts against an owner only if that owner was seen
alive both before and after the mask was read. An owner's cpus are fixed for its life, so that is
proof, and one such reading is enough: nothing has to happen twice to be believed. In the same way
a task runs twice if one of its runs is seen before and after another. Runs are told by cgroup.

An owner that may be resized is held to the cpus that it had at both readings. The one overlap that
is allowed is that of a borrower, in the `borrow` beside the owner's `reserve`, with a lender.
"""

import collections
import contextlib
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from integration.support.running import PATIENCE_S, parse_cpus
from tests.support import REPOSITORY

MARK = "CHAOS_MARK"
CORES = "CHAOS_CORES"  # How many the job asked for, in the test's own words.
MOST_CORES = "CHAOS_MOST_CORES"  # Set if it may be resized, to any count up to this.
LENDING = "CHAOS_LENDING"  # Not empty if it asked to lend or to borrow.
CANARY = "CHAOS_CANARY"  # Differs between versions of a task that may run side by side.


class Reading(NamedTuple):
    task: str
    thread: int
    mask: frozenset
    cores: int
    owns: frozenset
    slot: str = ""  # What only one run may be at a time, whatever its allocation.
    run: str = ""
    most_cores: int = 0
    joins_lending: bool = False

    def may_borrow_from(self, owner):
        tree, is_borrower, _ = self.run.partition("borrow")
        is_beside = is_borrower and owner.run.startswith(f"{tree}reserve")
        return bool(is_beside) and self.joins_lending and owner.joins_lending


class Judge:
    """Is given every reading, in the order in which they were taken."""

    def __init__(self):
        self.findings = set()
        self.comparisons = self.borrowings = 0
        self._owned = {}  # For each owner, at its last reading.
        self._since_last_seen = {}  # For each owner, what has been read of other tasks.
        self._runs = collections.defaultdict(list)  # For each slot, as they were first seen.

    def see(self, reading):
        task, _, mask, cores, owns, slot, run, most_cores, _ = reading
        if run not in (runs := self._runs[slot]):
            runs.append(run)
        elif run != runs[-1]:
            self.findings.add(f"doubled task: {slot} ran in {run} and {runs[-1]} at once")
        if cores:
            if most_cores:
                owns = mask
            is_sized = len(owns) <= most_cores if most_cores else len(owns) == cores
            if not (is_sized and mask <= owns):
                self.findings.add(f"astray: {task} owns {sorted(owns)}, and has {sorted(mask)}")
            for other in self._since_last_seen.get(task, ()):
                self.comparisons += 1
                shared = sorted(other.mask & owns & self._owned[task])
                if shared and other.may_borrow_from(reading):
                    self.borrowings += 1
                elif shared:
                    self.findings.add(
                        f"overlap: thread {other.thread} of {other.task} had {shared} of {task}"
                    )
            self._since_last_seen[task], self._owned[task] = set(), owns
        for owner, others in self._since_last_seen.items():
            if owner != task:
                others.add(reading)

    def keep_only(self, tasks):
        """A task that is gone has to be seen twice again, since it may come back as a new run."""
        for owner in self._since_last_seen.keys() - tasks:
            del self._since_last_seen[owner], self._owned[owner]


def list_pids():
    return {name for name in os.listdir("/proc") if name.isdigit()}


def read_process(pid, mark):
    """Through one descriptor, so that a pid which is used again gives an error and no mixture."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        folder = os.open(f"/proc/{pid}", os.O_RDONLY)
        stack.callback(os.close, folder)
        process = Path(f"/proc/self/fd/{folder}")
        entries = (process / "environ").read_text(errors="replace").split("\0")
        if f"{MARK}={mark}" not in entries:
            return
        env = dict(entry.partition("=")[::2] for entry in entries)
        job, name = env["NOMAD_JOB_ID"], env["NOMAD_TASK_NAME"]
        task = f"{job}/{env['NOMAD_ALLOC_ID']}/{name}"
        slot = f"{job}/{name}[{env['NOMAD_ALLOC_INDEX']}]{env.get(CANARY, '')}"
        owns = frozenset(parse_cpus(env["NOMAD_CPU_CORES"]))
        asked = int(env.get(MOST_CORES, 0)), bool(env.get(LENDING))
        for thread in (process / "task").iterdir():
            run = (thread / "cpuset").read_text().strip()
            if mask := _read_mask(thread):
                yield Reading(
                    task, int(thread.name), mask, int(env[CORES]), owns, slot, run, *asked
                )


def _read_mask(thread):
    """The kernel keeps no mask up to date before a thread first runs, or once it is exiting."""
    with contextlib.suppress(OSError):
        has_run = (thread / "schedstat").read_bytes() != b"0 0 0\n"
        mask = frozenset(os.sched_getaffinity(int(thread.name)))
        if has_run and not (thread / "statm").read_bytes().startswith(b"0 "):
            return mask
    return None


def watch(mark, pause_s):
    """Until standard input ends, and two sweeps more, which is enough to judge what is there."""
    judge, tasks, sweeps = Judge(), collections.Counter(), 0
    elders = list_pids()  # No task is older than its observer.
    print("watching", flush=True)
    last_sweeps = 2
    while last_sweeps:
        last_sweeps -= len(select.select([sys.stdin], [], [], pause_s)[0])
        pids, seen = list_pids(), set()
        elders &= pids
        for pid in pids - elders:
            for reading in read_process(pid, mark):
                judge.see(reading)
                seen.add(reading.task)
        judge.keep_only(seen)
        tasks.update(seen)
        sweeps += 1
    findings = sorted(judge.findings)
    return {
        "findings": findings,
        "comparisons": judge.comparisons,
        "borrowings": judge.borrowings,
        "sweeps": sweeps,
        "tasks": tasks,
    }


@contextlib.contextmanager
def observing(mark, pause_s=0.01):
    """Gives a dictionary, which is filled when the block ends."""
    report = {}
    command = [sys.executable, "-m", __name__, mark, str(pause_s)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=REPOSITORY, text=True, **pipes) as process:
        assert process.stdout.readline() == "watching\n"
        try:
            yield report
        finally:
            report |= json.loads(process.communicate(timeout=PATIENCE_S)[0])


if __name__ == "__main__":
    print(json.dumps(watch(sys.argv[1], float(sys.argv[2]))))
