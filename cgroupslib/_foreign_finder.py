"""Works out, from one process of a task, which cgroup its driver has put the task in."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from corelet.cgroupslib import _files as files
from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._foreign_place import ForeignPlace
from corelet.cgroupslib._layout import parse_layout
from corelet.cgroupslib._partitions import TaskCgroup
from corelet.cgroupslib._process_finder import ProcessFinder, read_process
from corelet.cgroupslib._processes import masks_of

_CONTAINER_ID = re.compile("[0-9a-f]{32}")


def find_foreign_place(task: TaskCgroup, pid: int, born_on: CpuSet) -> ForeignPlace:
    """Say where the task with this first process is. `born_on` is what its driver was given."""
    is_off = any(not mask <= born_on for _, mask in masks_of([pid]))
    if task.directories and pid in files.pids_below(Path(task.directories[0])):
        return ForeignPlace("inside")
    path, directories = find_own_cgroup(pid) if task.path else ("", ())
    if path:
        return ForeignPlace("adopted", path, directories, was_born_elsewhere=is_off)
    marked = task.without_cgroup()
    is_marked = pid in ProcessFinder([marked]).pids(marked)
    if _is_ending(pid):  # Then nothing that was read above can be trusted.
        return ForeignPlace()
    if is_marked:
        return ForeignPlace("pinned", was_born_elsewhere=is_off)
    return ForeignPlace("unseen", cpus=CpuSet.union(mask for _, mask in masks_of([pid])) | born_on)


def find_own_cgroup(pid: int) -> tuple[str, tuple[str, ...]]:
    """Give the path and directories of a cpuset that holds only this process's task, if any."""
    try:
        membership = os.fsdecode(Path(f"/proc/{pid}/cgroup").read_bytes())
    except (FileNotFoundError, ProcessLookupError):
        return "", ()
    layout = parse_layout(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()), membership)
    cpusets = layout.with_cpusets
    if cpusets is None or cpusets.own is None or cpusets.own == cpusets.top:
        return "", ()
    own = PurePosixPath(cpusets.own.relative_to(cpusets.top))
    # A runtime, or an init system in the container, may put the process a level further down.
    containers = [above for above in reversed(own.parents) if _CONTAINER_ID.search(above.name)]
    for path in *containers, own:
        beside = [v1 for v1 in layout.v1 if v1 != cpusets and cpusets != layout.v2]
        directories = [cpusets.top / path] + [
            v1.top / path for v1 in beside if v1.own and v1.own.is_relative_to(v1.top / path)
        ]
        members = files.pids_below(*directories)
        is_alone = pid in members and all(_is_same_task(member, pid) for member in members)
        if is_alone and (directories[0] / "cpuset.cpus").exists():
            return f"/{path}", tuple(map(str, directories))
    return "", ()


def _is_same_task(pid: int, first: int) -> bool:
    """Whether a process descends from `first`, or has entered its container, or has ended."""
    container = _mount_namespace(first)
    containers = {container} - {"", _mount_namespace(os.getpid())}
    ancestor = pid
    while ancestor > 1 and (process := read_process(ancestor)):
        if ancestor == first or _mount_namespace(ancestor) in containers:
            return True
        ancestor = process.parent
    return _is_ending(pid)


def _is_ending(pid: int) -> bool:
    """A process gives up its memory first, then its namespaces, and then its cgroups."""
    process = read_process(pid)
    return process is None or not process.rss_pages


def _mount_namespace(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/ns/mnt")
    except OSError:
        return ""


def count_oom_kills(directories: Iterable[str]) -> int:
    """How many processes of a cgroup the kernel has killed for want of memory. 0 if it is gone."""
    names = "memory.events", "memory.oom_control"
    counters = (files.read_counters(Path(top, name)) for top in directories for name in names)
    return sum(counter.get("oom_kill", 0) for counter in counters)
