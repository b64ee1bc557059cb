"""Reads and writes cgroup files. A container engine may remove a cgroup at any moment."""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from corelet.cgroupslib._cpuset import CpuSet
from corelet.cgroupslib._partitions import CgroupError

_READ_BYTES = 16384

_parse_cpus = functools.lru_cache(maxsize=64)(CpuSet.parse)  # Most cgroups have the same.


class GoneError(CgroupError):
    """The cgroup, or this file of it, does not exist."""


class BusyError(CgroupError):
    """Something in or below the cgroup stands in the way."""


_KINDS: dict[int | None, type[CgroupError]] = {
    errno.ENOENT: GoneError,
    errno.ENODEV: GoneError,  # From a file that was open when its cgroup was removed.
    errno.EBUSY: BusyError,
}


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn the kernel's refusal into "cannot ACTION: REASON"."""
    try:
        yield
    except OSError as error:
        raise _explain(action, error) from error


def _explain(action: str, error: OSError) -> CgroupError:
    kind = _KINDS.get(error.errno, CgroupError)
    return kind(f"cannot {action}: {error.strerror}")


def read(path: Path | str) -> str:
    # An audit is mostly this. A file object would double the system calls, and making a `Path`
    # for each file costs as much as reading it.
    try:
        descriptor, chunks = os.open(path, os.O_RDONLY), []
        try:
            while chunk := os.read(descriptor, _READ_BYTES):
                chunks.append(chunk)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _explain(f"read {path}", error) from error
    return b"".join(chunks).decode().strip()


def read_if_present(path: Path | str) -> str:
    try:
        return read(path)
    except GoneError:
        return ""


def read_cpus(path: Path | str) -> CpuSet:
    return _parse_cpus(read(path))


def read_cpus_if_present(path: Path | str) -> CpuSet:
    return _parse_cpus(read_if_present(path))


def read_number(path: Path) -> int:
    return int(read_if_present(path) or 0)


def read_counters(path: Path) -> dict[str, int]:
    lines = read_if_present(path).splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


def read_ids(paths: Iterable[Path | str]) -> list[int]:
    """The pids or thread ids in these files. Those of another pid namespace show as 0."""
    return sorted({int(id_) for path in paths for id_ in read_if_present(path).split()} - {0})


def list_processes() -> list[int]:
    with explained("list the processes in /proc"):
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def write(path: Path | str, value: object) -> None:
    with explained(f"write {str(value)!r} to {path}"):
        descriptor = os.open(path, os.O_WRONLY)
        try:
            # Without the newline an empty value would be a write of no bytes, and do nothing.
            os.write(descriptor, f"{value}\n".encode())
        finally:
            os.close(descriptor)


def write_if_present(path: Path, value: object) -> None:
    with contextlib.suppress(GoneError):
        write(path, value)


def read_label(cgroup: Path, name: str) -> str:
    """Read a text that is attached to a cgroup. It is always empty before Linux 5.7."""
    try:
        return os.fsdecode(os.getxattr(cgroup, f"user.corelet.{name}"))
    except OSError:
        return ""


def write_label(cgroup: Path, name: str, text: str) -> None:
    with contextlib.suppress(OSError):
        os.setxattr(cgroup, f"user.corelet.{name}", os.fsencode(text))


def make(directory: Path | str) -> None:
    """Create a cgroup if it is missing, and check that we may change it."""
    try:
        os.mkdir(directory)
    except OSError as error:
        if not os.path.isdir(directory):
            raise _explain(f"create {directory}", error) from error
        if not os.access(directory, os.W_OK):
            why = "it is read-only, or another user's"
            raise CgroupError(f"cannot use {directory}: {why}") from None


def children(directory: Path) -> list[Path]:
    try:
        return _children(directory)
    except GoneError:
        return []


def _children(directory: Path) -> list[Path]:
    try:
        if os.stat(directory).st_nlink == 2:  # A leaf: spare the listing of its many files.
            return []
        with os.scandir(directory) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir())
    except OSError as error:
        raise _explain(f"list {directory}", error) from error
    return [directory / name for name in names]


def subtree(directory: Path) -> list[Path]:
    """A cgroup and all below it, each before its children. Empty if it does not exist."""
    try:
        below = _children(directory)
    except CgroupError as error:
        if isinstance(error, GoneError) or not os.path.isdir(directory):
            return []
        raise
    for cgroup in below:
        below.extend(children(cgroup))
    return [directory, *below]


def pids_below(*directories: Path) -> list[int]:
    cgroups = [cgroup for top in directories for cgroup in subtree(top)]
    # A threaded cgroup refuses to list processes; its nearest ordinary ancestor lists them.
    ordinary = (path for path in cgroups if read_if_present(f"{path}/cgroup.type") != "threaded")
    return read_ids(f"{cgroup}/cgroup.procs" for cgroup in ordinary)


def remove_subtree(directory: Path) -> None:
    for cgroup in reversed(subtree(directory)):
        with contextlib.suppress(GoneError), explained(f"remove {cgroup}"):
            _remove_when_released(cgroup)


def _remove_when_released(cgroup: Path) -> None:
    # An exiting process leaves the list a moment before it lets go, and v1 has no event for that.
    for pause_s in (0.001, 0.01, 0.1, 0.5, 1):
        try:
            return cgroup.rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        time.sleep(pause_s)
    return cgroup.rmdir()
