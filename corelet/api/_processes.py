"""What /proc says of a calling process: whether it is a task, and whether it is in a container.

Everything here blocks. Only the environment is hidden from other users, so an agent that is not
root can judge their processes too.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Set

# Every task's cgroup is named after its run, whatever the backend and the parent.
_RUN_ID = re.compile(rb"[0-9a-f]{32}\.[0-9]+\.[0-9]+")
# A task with no cgroup inherits this variable, and descends from one of these processes.
_MARKER = re.compile(rb"(?:\A|\0)CORELET_RUN_ID=([^\0]+)")
_KEEPER_NAMES = (b"corelet-keeper", b"corelet-reaper")
_PF_EXITING = 0x4
_MAX_ANCESTORS = 1000


def is_task(pid: int) -> bool:
    """Whether it is a task of any corelet, other than a task that this agent is itself in."""
    found = (
        names_a_task(read_proc(pid, "cgroup"), read_proc(os.getpid(), "cgroup"))
        or _has_more_than_the_agent(pid, _markers)
        or _has_more_than_the_agent(pid, _keepers_above)
    )
    # Read last: under v1, an exiting process shows the root cgroup.
    if int(_stat(pid)[1][6]) & _PF_EXITING:
        raise ProcessLookupError
    return found


def _has_more_than_the_agent(pid: int, find: Callable[[int], Set[object]]) -> bool:
    theirs = find(pid)
    return bool(theirs and theirs - find(os.getpid()))


def names_a_task(cgroups: bytes, own_cgroups: bytes) -> bool:
    """Whether one /proc/PID/cgroup file names a run that the agent's own does not."""
    return bool(set(_RUN_ID.findall(cgroups)) - set(_RUN_ID.findall(own_cgroups)))


def is_contained(pid: int) -> bool:
    """Whether its pid and mount namespaces are neither the agent's nor those that started it.

    So an operator's shell passes even if the agent has mounts of its own, as in a systemd unit.
    """
    theirs, own = _namespaces(pid), os.getpid()
    if theirs == _namespaces(own):
        return False
    for outer in (1, *(ancestor for ancestor, _ in _ancestors(own))):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if theirs == _namespaces(outer):
                return False
    return True


def _namespaces(pid: int) -> tuple[int, bytes]:
    """Give the depth of its pid namespace, and the id of its first mount, unique to its namespace.

    The links in /proc/PID/ns are only for those who may trace the process.
    """
    pids = re.search(rb"^NSpid:(.*)$", read_proc(pid, "status"), re.MULTILINE)
    with open(f"/proc/{pid}/mountinfo", "rb", buffering=0) as mounts:
        # The kernel words only as many lines as it takes to fill the read.
        return len(pids[1].split()) if pids else 1, mounts.read(16).partition(b" ")[0]


def _markers(pid: int) -> set[bytes]:
    try:
        return set(_MARKER.findall(read_proc(pid, "environ")))
    except PermissionError:
        return set()


def _keepers_above(pid: int) -> set[int]:
    """Find its keepers. They adopt orphans, so neither a double fork nor `env -i` hides one."""
    return {ancestor for ancestor, name in _ancestors(pid) if name in _KEEPER_NAMES}


def _ancestors(pid: int) -> Iterator[tuple[int, bytes]]:
    """Yield each ancestor's pid and name, as far up as /proc shows them."""
    parent, missed = int(_stat(pid)[1][1]), None
    for _ in range(_MAX_ANCESTORS):
        if parent == 0:
            return
        try:
            name, fields = _stat(parent)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            if parent == missed:  # It is still an ancestor, so `hidepid` hides it.
                return
            parent, missed = int(_stat(pid)[1][1]), parent  # It may have ended, so start over.
        else:
            yield parent, name
            parent = int(fields[1])
    raise ProcessLookupError


def _stat(pid: int) -> tuple[bytes, list[bytes]]:
    head, _, rest = read_proc(pid, "stat").rpartition(b")")
    return head.partition(b"(")[2], rest.split()


def read_proc(pid: int, name: str) -> bytes:
    """Read a process's file, with fewer system calls than `open` makes."""
    file = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(file, 1 << 14), b""))
    finally:
        os.close(file)
