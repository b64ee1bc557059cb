"""Replaces a file that a running task reads, whether or not it is mounted on its own.

A rename shows a reader the old text or the new, and never half of either. But a mount of the one
file holds on to its inode, so such a file is written in place. The kernel says which those are: no
driver has to, a sibling's mount counts too, and nothing is saved.
"""

import contextlib
import errno
import itertools
import math
import os
import stat
from collections.abc import Iterator, Mapping, Set
from pathlib import Path, PurePosixPath

import attrs
import trio

from corelet.cgroupslib import unescape_mount_path
from corelet.hooks.storage._beneath import Beneath

_Source = tuple[str, str]  # Of a mount: a file system's device, and a path from its root.
_Place = tuple[str, str]  # Of a file: the id of the mount that it is on, and its path.

_PAUSE_IN_SCANS = 20  # How long a scan waits for the one before, in that one's durations.
_MAX_PAUSE_S = 0.25


class FileWriter:
    """Writes a task's files: by a rename, or in place if the file is mounted on its own."""

    def __init__(self) -> None:
        self._mounts = _Mounts({}, set())
        self._scanning = trio.Lock()
        self._order = itertools.count()
        self._scan_began = -1
        self._scanned_for: Path | None = None
        self._pause_ends_s = -math.inf

    async def write(
        self, into: Beneath, path: str, data: bytes, *, mode: int, uid: int = -1, gid: int = -1
    ) -> None:
        """Write the file durably, so that a record may say it is there. Raises `OSError`."""
        file = _File(into, path, data, mode, uid, gid)
        place = await trio.to_thread.run_sync(file.place)
        is_mounted = place is not None and (await self._scan(into.root)).is_source(place)
        if not (is_mounted and await trio.to_thread.run_sync(file.overwrite)):
            await trio.to_thread.run_sync(file.replace)

    async def _scan(self, root: Path) -> "_Mounts":
        """List what is mounted. Callers that arrive before a scan begins share it.

        One change is often written for many allocations, so a pause between scans gathers them.
        A task's own files come one after another, and a pause would only hold them up.
        """
        asked = next(self._order)
        async with self._scanning:
            if self._scan_began < asked:
                if root != self._scanned_for:
                    await trio.sleep_until(self._pause_ends_s)
                began, began_s = next(self._order), trio.current_time()
                self._mounts = await trio.to_thread.run_sync(_read_mounts)
                self._scan_began, self._scanned_for, now_s = began, root, trio.current_time()
                self._pause_ends_s = now_s + min(_PAUSE_IN_SCANS * (now_s - began_s), _MAX_PAUSE_S)
        return self._mounts


@attrs.frozen
class _Mounts:
    _own: Mapping[str, tuple[_Source, str]]  # Each one's source and mount point, by its id.
    _sources: Set[_Source]  # Of every mount of every visible process.

    def is_source(self, place: _Place) -> bool:
        """Whether this file is what some mount shows."""
        mount_id, path = place[0], PurePosixPath(place[1])
        if mount_id not in self._own:
            return False
        (device, root), point = self._own[mount_id]
        return (
            path.is_relative_to(point)
            and (device, str(root / path.relative_to(point))) in self._sources
        )


@attrs.frozen
class _File:
    """One file to be written. Every method blocks."""

    _into: Beneath
    _path: str
    _data: bytes = attrs.field(repr=False)
    _mode: int
    _uid: int
    _gid: int

    def place(self) -> _Place | None:
        """Say where the present file is, if there is one."""
        with self._present() as found:
            if found is None:
                return None
            with open(f"/proc/self/fdinfo/{found}") as info:
                mount_id = info.read().partition("mnt_id:")[2].split()[0]
            return mount_id, os.readlink(f"/proc/self/fd/{found}")

    def overwrite(self) -> bool:
        """Write in place. Give False if the file is gone, or is a program that is running."""
        with self._present() as found:
            if found is None:
                return False
            held = Path(f"/proc/self/fd/{found}")
            if not os.access(held, os.W_OK):  # Only root may write to a read-only file of its own.
                held.chmod(self._mode | stat.S_IWUSR)
            try:  # Without O_NONBLOCK, a task's lease on the file would hold up the call.
                descriptor = os.open(held, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno == errno.ETXTBSY:
                    return False
                raise
        with open(descriptor, "wb") as file:
            file.write(self._data)
            file.truncate()  # Last, so that a reader never finds it empty.
            os.fchown(descriptor, self._uid, self._gid)
            os.fchmod(descriptor, self._mode)
            os.fsync(descriptor)
        return True

    def replace(self) -> None:
        uid, gid = self._uid, self._gid
        with self._into.replacing(self._path, mode=self._mode, uid=uid, gid=gid) as file:
            file.write(self._data)
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def _present(self) -> Iterator[int | None]:
        """Give an `O_PATH` descriptor, or None if a write could change a file of another name."""
        found = None
        with (
            self._into.parent_of(self._path) as (folder, name),
            contextlib.suppress(FileNotFoundError),
        ):
            found = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        if found is None:
            yield None
            return
        try:
            status = os.fstat(found)
            yield found if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 else None
        finally:
            os.close(found)


def _read_mounts() -> _Mounts:
    """Read the mounts of every visible process. Blocks."""
    sources, seen = set[_Source](), set[tuple[str, str]]()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended.
            try:  # A process is shown only the mounts below its root.
                view = os.readlink(f"/proc/{pid}/ns/mnt"), os.readlink(f"/proc/{pid}/root")
            except PermissionError:  # Another user's, whose mounts anyone may read all the same.
                view = pid, ""
            if view not in seen:
                sources.update(source for _, source, _ in _mounts(pid))
                seen.add(view)
    return _Mounts({id_: (source, point) for id_, source, point in _mounts("self")}, sources)


def _mounts(pid: str) -> Iterator[tuple[str, _Source, str]]:
    """List each mount's id, source and mount point."""
    for line in os.fsdecode(Path(f"/proc/{pid}/mountinfo").read_bytes()).split("\n")[:-1]:
        mount_id, _, device, root, point, _ = line.split(" ", 5)
        yield mount_id, (device, unescape_mount_path(root)), unescape_mount_path(point)
