"""The mounts of this process, and which of them a path really leads to."""

import os
import re
from pathlib import Path, PurePosixPath

import attrs


@attrs.frozen
class Mount:
    root: PurePosixPath  # The part of the filesystem that appears at `point`.
    point: Path
    kind: str
    source: str  # As /proc/self/mounts names it.
    options: frozenset[str]


class MountTable:
    """Tells the mounts that are in effect from those that a later mount has covered."""

    def __init__(self, mountinfo: str) -> None:
        # Each task adds mounts, so a line is taken apart no further than it has to be.
        self._rows = [line.split(" ") for line in mountinfo.split("\n") if line]
        ids = {row[0] for row in self._rows}
        self._by_place = {
            (row[1] if row[1] in ids and row[1] != row[0] else "", row[4]): row
            for row in self._rows
        }

    def visible(self, *kinds: str) -> list[Mount]:
        """The mounts of these kinds of filesystem that are in effect."""
        rows = (row for row in self._rows if row[row.index("-") + 1] in kinds)
        return [_mount(row) for row in rows if self._resolve(row[4]) is row]

    def at(self, path: Path) -> Mount | None:
        """The mount that holds `path`, which is absolute and has no link in it."""
        row = self._resolve(re.sub(r"[ \t\n\\]", lambda char: f"\\{ord(char[0]):03o}", str(path)))
        return _mount(row) if row else None

    def _resolve(self, path: str) -> list[str] | None:
        """Find the mount of a path as the kernel does: from the root, crossing each on the way."""
        row, place = self._by_place.get(("", "/")), ""
        for name in filter(None, path.split("/")):
            place += f"/{name}"
            while above := self._by_place.get((row[0] if row else "", place)):
                row = above
        return row


def read_mounts() -> MountTable:
    return MountTable(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))


def _mount(row: list[str]) -> Mount:
    kind, source, options, *_ = row[row.index("-") + 1 :]
    root, point = PurePosixPath(unescape_mount_path(row[3])), Path(unescape_mount_path(row[4]))
    return Mount(root, point, kind, source, frozenset(options.split(",")))


def unescape_mount_path(field: str) -> str:
    if "\\" not in field:  # Nearly always, and a host has a mount or more for each task.
        return field
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
