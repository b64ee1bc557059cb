"""Whether a process is really where its task belongs, by the kernel's account."""

import os
from pathlib import Path

from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._partitions import Split, TaskCgroup

_PF_EXITING = 0x4


def find_escape(pid: int, task: TaskCgroup, split: Split) -> str | None:
    """How the process is out of place. None if it is in place, or has ended."""
    try:
        mask = CpuSet.of(os.sched_getaffinity(pid))
        memberships = Path(f"/proc/{pid}/cgroup").read_text()
        # Read last: a process leaves its cgroups as it exits, and that is no escape.
        flags = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (ProcessLookupError, FileNotFoundError):
        return None
    if flags & _PF_EXITING:
        return None
    if not mask <= task.cpus(split):
        return f"process {pid} may run on cpus {mask}, but its task has {task.cpus(split)}"
    if task.path and Path(task.path).name not in memberships:
        return f"process {pid} is outside its task's cgroup {task.path}"
    return None
