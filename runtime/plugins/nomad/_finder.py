"""Finds a task's first process. The protocol gives no pid, so it is looked for in /proc."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corelet.cgroupslib import (
    list_processes,
    pids_below,
    read_process,
)
from corelet.drivers import TaskRun
from corelet.runtime.plugins.nomad._processes import ProcessId


def find_task(run: TaskRun[Any], since_ticks: int, *, stated_pid: int = 0) -> ProcessId | None:
    """Give the task's oldest process, among those born since its start began. This blocks.

    The surest sign is tried first. A task can clear its environment, and another can copy it.
    """
    members = set(pids_below(*map(Path, run.cgroup.directories)))
    processes = filter(None, map(read_process, list_processes()))
    young = sorted((one.started, one.pid) for one in processes if one.started >= since_ticks)
    signs: list[Callable[[int], bool]] = [
        lambda pid: pid == stated_pid,
        lambda pid: pid in members,
        lambda pid: _has_secrets_of(run, pid),
        lambda pid: _has_marker_of(run, pid),
    ]
    for is_its_own in signs:
        for started, pid in young:
            with contextlib.suppress(OSError):
                if is_its_own(pid):
                    return ProcessId(pid, started)
    return None


def _has_secrets_of(run: TaskRun[Any], pid: int) -> bool:
    """Whether the process is in a container that has the task's own folder at /secrets."""
    # Not following a link, which would be resolved in the agent's root.
    return os.path.samestat(os.lstat(f"/proc/{pid}/root/secrets"), os.lstat(run.dirs.secrets))


def _has_marker_of(run: TaskRun[Any], pid: int) -> bool:
    marker = run.cgroup.without_cgroup().marker
    entries = {os.fsencode(f"{name}={value}") for name, value in marker.items()}
    return entries <= set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
