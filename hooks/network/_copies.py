"""Finds namespaces that were made under another copy of the data directory. These functions block.

A copy has an empty file where the original has a mount. So an allocation's namespace may be held
by a mount in the other directory, or only by its tasks. Each allocation has a *home*, a folder
named by its id, with the mount and a record of whose it is.
"""

import contextlib
import json
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from corelet.cgroupslib import read_mounts
from corelet.hooks.network import _namespace as namespaces
from corelet.hooks.storage._beneath import Beneath

MOUNT = "netns"
CNI_RECORD = "cni.json"

_RECORD = "namespace.json"
_SO_NETNS_COOKIE = 71


def write_record(home: Path, node_id: str) -> None:
    path = home / MOUNT
    record = {"node": node_id, "inode": path.stat().st_ino, "identity": _identity(path)}
    if record != _read_record(home):
        with Beneath(home).replacing(_RECORD, mode=0o600) as file:
            file.write(json.dumps(record).encode())


def node_of(home: Path) -> object:
    return _read_record(home).get("node")


def homes_elsewhere(directory: Path) -> list[Path]:
    """List the homes with a mounted namespace in any other data directory."""
    points = (mount.point for mount in read_mounts().visible("nsfs"))
    return [
        point.parent
        for point in points
        if point.match(f"{directory.name}/*/{MOUNT}") and not _is_same(point.parents[1], directory)
    ]


def other_homes(home: Path) -> list[Path]:
    return [other for other in homes_elsewhere(home.parent) if other.name == home.name]


def take_over(home: Path) -> None:
    """Move the allocation's namespace to this home, if it has one anywhere."""
    path = home / MOUNT
    others = [other / MOUNT for other in other_homes(home)]
    for source in [] if namespaces.exists(path) else others or _held_by_tasks(home):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # Its process has ended.
            namespaces.mount_again(source, path)
            break
    for other in others:
        if (record := other.with_name(CNI_RECORD)).exists():  # It is the newer of the two.
            shutil.move(record, home / CNI_RECORD)
        namespaces.remove(other)


def has_processes(home: Path) -> bool:
    return bool(_processes_in((home / MOUNT).stat().st_ino))


def _held_by_tasks(home: Path) -> list[Path]:
    record = _read_record(home)
    found = []
    for path in _processes_in(record["inode"]) if record.get("identity") else ():
        with contextlib.suppress(OSError):
            if _identity(path) == record["identity"]:  # An inode's number is soon used again.
                found.append(path)
    return found


def _processes_in(inode: int) -> list[Path]:
    """List the namespace's link under `/proc` for each of its processes."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(path := f"/proc/{pid}/ns/net") == f"net:[{inode}]":
                found.append(Path(path))
    return found


def _identity(namespace: Path) -> str:
    """Give an id that no other namespace ever has. It is blank before Linux 5.14."""

    def read_cookie() -> bytes:
        with socket.socket() as probe, contextlib.suppress(OSError):
            return probe.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)
        return b""

    cookie = namespaces.inside(namespace, read_cookie).hex()
    return cookie and f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{cookie}"


def _read_record(home: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((home / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record


def _is_same(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except OSError:
        return False
