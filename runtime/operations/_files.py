"""The files of one allocation, whose tasks may be rearranging them meanwhile. All of it blocks.

The kernel is never given more than one name at a time, and never follows a link. Each step is
judged by the descriptor that it gave, so what was checked is what is read.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import attrs

from corelet.model import quote
from corelet.runtime.operations._errors import Kind, OperationError

MAX_STEPS = 256  # Names in a path, with those in its links.
MAX_ENTRIES = 100_000

_HIDDEN = ("secrets", "private")
_KINDS: dict[int | None, Kind] = {
    errno.ENOENT: "missing",
    errno.ENOTDIR: "missing",
    errno.EACCES: "forbidden",
    errno.ENAMETOOLONG: "invalid",
}


@attrs.frozen(kw_only=True)
class FileInfo:
    name: str
    mode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, name: str, status: os.stat_result) -> "FileInfo":
        name = os.fsencode(name).decode(errors="replace")
        return cls(
            name=name, mode=status.st_mode, size=status.st_size, modified_ns=status.st_mtime_ns
        )


@attrs.frozen
class AllocFiles:
    root: Path
    tasks: tuple[str, ...]

    def stat(self, path: str) -> FileInfo:
        with self._find(path) as found:
            return FileInfo.of(PurePosixPath(path).name or self.root.name, os.fstat(found))

    def entries(self, path: str) -> list[FileInfo]:
        with self._find(path) as found:
            if not stat.S_ISDIR(os.fstat(found).st_mode):
                raise _refusal("invalid", path, "it is not a directory")
            listed = []
            with os.scandir(f"/proc/self/fd/{found}") as entries:
                for entry in itertools.islice(entries, MAX_ENTRIES + 1):
                    with contextlib.suppress(FileNotFoundError):
                        listed.append(FileInfo.of(entry.name, entry.stat(follow_symlinks=False)))
            if len(listed) > MAX_ENTRIES:
                raise _refusal("invalid", path, f"it has over {MAX_ENTRIES} entries")
            return sorted(listed, key=lambda info: info.name)

    def open(self, path: str) -> int:
        with self._find(path) as found:
            mode = os.fstat(found).st_mode
            if not stat.S_ISREG(mode):
                what = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
                raise _refusal("invalid", path, f"it is {what}")
            # Without O_NONBLOCK, a task's lease on the file would hold up the call.
            return os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK)

    @contextlib.contextmanager
    def _find(self, path: str) -> Iterator[int]:
        if "\0" in path:
            raise _refusal("invalid", path, "it has a NUL in it")
        try:
            with contextlib.ExitStack() as opened:
                yield self._walk(path, opened)
        except OSError as error:
            why = os.strerror(error.errno or errno.EIO).lower()
            raise _refusal(_KINDS.get(error.errno, "unavailable"), path, why) from None

    def _walk(self, path: str, opened: contextlib.ExitStack) -> int:
        def step(name: str | Path, parent: int | None) -> int:
            found = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
            opened.callback(os.close, found)
            return found

        leaves = _refusal("forbidden", path, "it leads out of the allocation's directory")
        is_secret = _refusal("forbidden", path, "a task's secrets are never served")
        trail, names = [step(self.root, None)], list[str]()
        hidden = _Hidden.of(self)
        ahead = _names(path)
        for _ in range(MAX_STEPS):
            if not ahead:
                return trail[-1]
            name = ahead.pop(0)
            if name == "..":
                if not names:
                    raise leaves
                del trail[-1], names[-1]
                continue
            if len(names) == 1 and names[0] in self.tasks and name in _HIDDEN:
                raise is_secret
            found = step(name, trail[-1])
            status = os.fstat(found)
            if stat.S_ISLNK(status.st_mode):
                target = PurePosixPath(os.readlink("", dir_fd=found))
                if target.is_absolute():
                    if not target.is_relative_to(self.root):
                        raise leaves
                    target = target.relative_to(self.root)
                    del trail[1:], names[:]
                ahead[:0] = target.parts
            elif hidden.holds(status):
                raise is_secret
            else:
                trail.append(found)
                names.append(name)
        raise _refusal("invalid", path, f"with its links, it has over {MAX_STEPS} parts")


@attrs.frozen
class _Hidden:
    """The secret folders, known by identity for when they are reached under another name."""

    folders: dict[Path, os.stat_result]
    open_device: int

    @classmethod
    def of(cls, files: AllocFiles) -> "_Hidden":
        folders = {}
        for task, name in itertools.product(files.tasks, _HIDDEN):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                folder = files.root / task / name
                if stat.S_ISDIR((status := folder.lstat()).st_mode):
                    folders[folder] = status
        return cls(folders, files.root.stat().st_dev)

    def holds(self, status: os.stat_result) -> bool:
        has_other_names = status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)
        for folder, its in self.folders.items():
            if its.st_dev != self.open_device:  # A tmpfs of its own, which no hard link can leave.
                if its.st_dev == status.st_dev:
                    return True
            elif os.path.samestat(its, status) or (has_other_names and _may_hold(folder, status)):
                return True
        return False


def _may_hold(folder: Path, wanted: os.stat_result) -> bool:
    """True too if the folder cannot be searched to its end."""
    ahead, budget = [os.fspath(folder)], MAX_ENTRIES
    try:
        while ahead:
            with os.scandir(ahead.pop()) as entries:
                for entry in entries:
                    budget -= 1
                    if budget < 0 or os.path.samestat(entry.stat(follow_symlinks=False), wanted):
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        ahead.append(entry.path)
    except OSError:
        return True
    return False


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _refusal(kind: Kind, path: str, why: str) -> OperationError:
    return OperationError(kind, f"cannot read {quote(path)}: {why}")
