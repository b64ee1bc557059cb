"""Keeping two corelet processes of one user from managing the same cpus.

Each locks one byte for each of its cpus in a common file. The locks belong to the process: its
children do not inherit them, they end when it does, and it can hold only one claim at a time.
"""

import contextlib
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._files import explained
from corelet.cgroupslib._partitions import CgroupError

_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid.


@contextlib.contextmanager
def claim_cpus(cpus: CpuSet, *, exclusive: bool) -> Iterator[None]:
    """Hold `cpus` for the block. Claims that are not `exclusive` coexist with each other."""
    kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
    descriptor = open_runtime_file("cpus.lock")
    try:
        for cpu in cpus:
            with explained(f"claim cpu {cpu}"):
                while not _try_lock(descriptor, kind, cpu):
                    _refuse_if_held(descriptor, kind, cpus)
        yield
    finally:
        os.close(descriptor)


def runtime_directory() -> Path:
    user = os.geteuid()
    # Not $XDG_RUNTIME_DIR: a login shell and a cron job have to meet in the same place.
    default = f"/tmp/corelet-{user}" if user else "/run/corelet"
    return Path(os.environ.get("CORELET_RUNTIME_DIR") or default)


def open_runtime_file(name: str) -> int:
    user, directory = os.geteuid(), runtime_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
        if {status.st_uid, directory.lstat().st_uid} == {user} and not status.st_mode & (
            stat.S_IWGRP | stat.S_IWOTH
        ):
            return os.open(directory / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        problem = "another user owns it or can write to it"
    except OSError as error:
        problem = str(error.strerror)
    raise CgroupError(
        f"cannot keep the record of claimed cpus in {directory}: {problem}. "
        "Set CORELET_RUNTIME_DIR to a private directory."
    )


def _try_lock(descriptor: int, kind: int, cpu: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLK, _FLOCK.pack(kind, os.SEEK_SET, cpu, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _refuse_if_held(descriptor: int, kind: int, cpus: CpuSet) -> None:
    """Returns only if the holder has let go meanwhile."""
    holders = {}
    for cpu in cpus:
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(kind, os.SEEK_SET, cpu, 1, 0))
        held, *_, pid = _FLOCK.unpack(answer)
        if held != fcntl.F_UNLCK:
            holders[cpu] = pid
    if holders:
        pids = ", ".join(map(str, sorted(set(holders.values()))))
        raise CgroupError(
            f"cannot manage cpus {CpuSet.of(holders)}: another corelet (pid {pids}) is using them. "
            "Stop it, or give each its own cpus."
        )
