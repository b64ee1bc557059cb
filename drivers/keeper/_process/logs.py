"""Rotated log files, in a directory that a task which runs as the agent's user can write to."""

import contextlib
import errno
import os
import re
import stat

from . import linux
from .protocol import Message

STREAMS = ("stdout", "stderr")
_MAX_MARGIN_BYTES = 16 * 1024
_INDEX = re.compile("0|[1-9][0-9]{0,17}")
_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def _fits_freely(length: int, *, size: int, limit: int) -> bool:
    """Whether a file would still have room to finish an ordinary line."""
    return size + length <= limit - min(_MAX_MARGIN_BYTES, limit // 4)


def cut(data: bytes, *, size: int, limit: int, between_lines: bool) -> int:
    """How much of `data` belongs in a file of `size` bytes. With 0, start the next file."""
    if _fits_freely(len(data), size=size, limit=limit):
        return len(data)
    room = max(0, limit - size)
    whole_lines = data.rfind(b"\n", 0, room) + 1
    if whole_lines or (size and between_lines):
        return whole_lines
    return min(len(data), room)


class RotatedLog:
    """Writes `PREFIX.STREAM.N`. The files are its only state, so any keeper can carry on."""

    def __init__(self, logs: Message, stream: str) -> None:
        self.disabled: bool = logs["disabled"]
        self.lost_bytes = 0
        self.lost_lines = 0
        self.why_lost = ""
        self._directory: str = logs["directory"]
        self._stem = f"{logs['prefix']}.{stream}."
        self._max_files: int = logs["max_files"]
        self._limit: int = logs["max_file_bytes"]
        self._index = 0
        self._fd = -1

    def open(self) -> int:
        """See that the newest file is open, and return its size."""
        if self._fd >= 0 and (facts := os.fstat(self._fd)).st_nlink:
            return facts.st_size
        self._open_newest(at_least=self._index)
        return os.fstat(self._fd).st_size

    def close(self) -> None:
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            with contextlib.suppress(OSError):  # Some file systems report a full disk here.
                os.close(fd)

    def write(self, data: bytes) -> None:
        """Append `data`, or drop what the disk will not take: a task must never wait for room."""
        try:
            while data and not self.disabled:
                length, size = self._make_room(data)
                data = data[os.pwrite(self._fd, data[:length], size) :]
        except OSError as error:
            self.lost_bytes += len(data)
            self.lost_lines += data.count(b"\n")
            self.why_lost = error.strerror or str(error)

    def splice(self, pipe: int, length: int) -> int:
        """Move up to `length` bytes from `pipe`. If we are killed, each is in one or the other."""
        size = self.open()
        if not _fits_freely(length, size=size, limit=self._limit):
            length, size = self._make_room(_peek(pipe, length))
        return os.splice(pipe, self._fd, length, offset_dst=size, flags=os.SPLICE_F_NONBLOCK)

    def position(self) -> tuple[int, int]:
        """The file's number and size, for `rewind`. The number is -1 if there is no file."""
        if not self.disabled:
            with contextlib.suppress(OSError):
                size = self.open()
                return self._index, size
        return -1, 0

    def rewind(self, index: int, size: int) -> None:
        """Take back all that was written since `position`."""
        if index < 0:
            return
        with contextlib.suppress(OSError), self._opened_directory() as directory:
            self._delete(directory, [later for later in self._indexes(directory) if later > index])
            self._open_newest(at_least=index)
            if self._index == index and self.open() > size:
                os.ftruncate(self._fd, size)

    def _make_room(self, data: bytes) -> tuple[int, int]:
        """Rotate if need be. Returns how much of `data` to write, and at which offset."""
        while True:
            size = self.open()
            between_lines = not size or os.pread(self._fd, 1, size - 1) == b"\n"
            length = cut(data, size=size, limit=self._limit, between_lines=between_lines)
            if length or not data:
                return length, size
            self._open_newest(at_least=self._index + 1)

    def _open_newest(self, *, at_least: int) -> None:
        self.close()
        with self._opened_directory() as directory:
            indexes = self._indexes(directory)
            newest = max([at_least, *indexes])
            for index in (newest, newest + 1):  # A task may have put something else in its place.
                # Deleting first gives a full disk the room for the new file.
                self._delete(directory, [old for old in indexes if old <= index - self._max_files])
                self._fd = _open_plain_file(f"{self._stem}{index}", directory)
                if self._fd >= 0:
                    self._index = index
                    return
        raise OSError(errno.EEXIST, "something other than a file has the log's name")

    def _opened_directory(self) -> contextlib.AbstractContextManager[int]:
        return linux.closing(linux.open_task_directory(self._directory))

    def _indexes(self, directory: int) -> list[int]:
        ours = [name for name in os.listdir(directory) if name.startswith(self._stem)]
        endings = [name.removeprefix(self._stem) for name in ours]
        return [int(ending) for ending in endings if _INDEX.fullmatch(ending)]

    def _delete(self, directory: int, indexes: list[int]) -> None:
        for index in indexes:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._stem}{index}", dir_fd=directory)


def _open_plain_file(name: str, directory: int) -> int:
    """Open a log, or give -1 if `name` is a link of either kind, a FIFO, a device or a folder."""

    def is_plain(facts: os.stat_result) -> bool:
        return stat.S_ISREG(facts.st_mode) and facts.st_nlink == 1

    with contextlib.suppress(FileNotFoundError):  # Even opening a device can have an effect.
        if not is_plain(os.stat(name, dir_fd=directory, follow_symlinks=False)):
            return -1
    fd = os.open(name, _OPEN_FLAGS, 0o644, dir_fd=directory)
    if is_plain(os.fstat(fd)):
        return fd
    os.close(fd)
    return -1


def _peek(pipe: int, length: int) -> bytes:
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with linux.closing(reader), linux.closing(writer):
        return os.read(reader, linux.call("tee", pipe, writer, length, os.SPLICE_F_NONBLOCK))
