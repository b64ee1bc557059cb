"""The kernel's account of an agent: which processes are its own, and what they use."""

import contextlib
import re
import secrets
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

BUSYBOX = "/bin/busybox"
MARK = f"bench-{secrets.token_hex(3)}"  # In every job's id and every task's command line.


class Process(NamedTuple):
    parent: int
    command: bytes


def process_table() -> dict[int, Process]:
    table = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parent = int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
            table[int(path.name)] = Process(parent, (path / "cmdline").read_bytes())
    return table


def family(table: Mapping[int, Process], roots: Iterable[int]) -> set[int]:
    """These processes and all their descendants."""
    found = set(roots)
    while more := {pid for pid, process in table.items() if process.parent in found} - found:
        found |= more
    return found


def task_shells(table: Mapping[int, Process]) -> set[int]:
    return {
        pid
        for pid, process in table.items()
        if process.command.startswith(BUSYBOX.encode()) and MARK.encode() in process.command
    }


def agent_processes(roots: Iterable[int]) -> set[int]:
    """All that an agent has started but the tasks. A task's parent counts even if it detached."""
    table = process_table()
    shells = task_shells(table)
    supervisors = {table[pid].parent for pid in shells} - {1}
    return family(table, {*roots, *supervisors}) - family(table, shells)


def pss_mib(pids: Iterable[int]) -> float:
    kib = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            kib += sum(map(int, re.findall(r"^Pss:\s+(\d+)", rollup, re.MULTILINE)))
    return kib / 1024


def cpu_percent(pids: Collection[int], window_s: float) -> float:
    """Of one cpu."""
    before = cpu_seconds(pids)
    time.sleep(window_s)
    return 100 * sum(end - before[pid] for pid, end in cpu_seconds(before).items()) / window_s


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    used = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            used[pid] = time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid(3) gives.
    return used
