"""Logs and files as streams of frames. Nothing is read until the last frame has been taken."""

import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Literal

import attrs
import trio

from corelet.concurrency import Wakeup
from corelet.runtime.cores._state import RunBlocking
from corelet.runtime.operations._errors import OperationError
from corelet.runtime.operations._log_files import CHUNK_BYTES, LogCursor

HEARTBEAT_S = 10


@attrs.frozen(kw_only=True)
class Frame:
    """One message of a stream of a file or a log. An empty one is a heartbeat."""

    data: bytes = b""
    file: str = ""
    offset: int = 0  # Of the end of `data`.
    event: Literal["", "file truncated", "file deleted"] = ""


Frames = AsyncGenerator[Frame, None]


@attrs.frozen
class Position:
    origin: Literal["start", "end"] = "start"
    offset: int = 0

    def within(self, size: int) -> int:
        offset = min(self.offset, size)
        return offset if self.origin == "start" else size - offset


@contextlib.contextmanager
def following(
    watch: Callable[[Callable[[], None]], AbstractContextManager[None]],
) -> Iterator[Wakeup]:
    """Keep a watch for the block, and give the `Wakeup` that it sets."""
    changed = Wakeup()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(watch(changed.set))
        except (FileNotFoundError, NotADirectoryError):
            raise OperationError("missing", "cannot follow the files: they are gone") from None
        except OSError as error:
            raise OperationError(
                "unavailable",
                f"cannot follow the files: {error.strerror}. "
                "Raise fs.inotify.max_user_watches if it has been reached.",
            ) from None
        yield changed


async def _changes_before_heartbeat(changed: Wakeup) -> bool:
    with trio.move_on_after(HEARTBEAT_S) as timeout:
        await changed.wait()
    return not timeout.cancelled_caught


def seek(cursor: LogCursor, position: Position) -> int:
    """Move to a place in all the output that is kept, and give the length of what follows."""
    sizes = cursor.sizes()
    total = sum(sizes.values())
    start = skip = position.within(total)
    for index in sorted(sizes):
        cursor.index, cursor.offset = index, skip
        if skip < sizes[index]:
            break
        skip -= sizes[index]
    return total - start


async def log_frames(blocking: RunBlocking, cursor: LogCursor, backlog_bytes: int) -> Frames:
    """Stream a log up to the backlog's end: a task may write faster than we send."""
    while backlog_bytes > 0 and (frames := await blocking(next_frames, cursor)):
        for frame in frames:
            backlog_bytes -= len(frame.data)
            yield frame


def next_frames(cursor: LogCursor) -> list[Frame]:
    """Read some of what follows the cursor, and move it on. This blocks."""
    name = f"alloc/logs/{cursor.task}.{cursor.stream}"
    return [
        Frame(data=chunk.data, file=f"{name}.{chunk.index}", offset=chunk.end_offset)
        for chunk in cursor.read(4 * CHUNK_BYTES)
    ]


async def file_frames(blocking: RunBlocking, file: int, name: str, start: int, end: int) -> Frames:
    while data := await blocking(os.pread, file, min(CHUNK_BYTES, end - start), start):
        start += len(data)
        yield Frame(data=data, file=name, offset=start)


async def followed_file_frames(
    blocking: RunBlocking, file: int, name: str, offset: int, changed: Wakeup, *, real_path: str
) -> Frames:
    """Stream a file as it grows, until it is no longer at `real_path`."""
    while True:
        is_gone = await blocking(path_of, file) != real_path
        size = (await blocking(os.fstat, file)).st_size
        if size < offset:
            offset = 0
            yield Frame(file=name, event="file truncated")
        async with contextlib.aclosing(file_frames(blocking, file, name, offset, size)) as frames:
            async for frame in frames:
                offset = frame.offset
                yield frame
        if is_gone:
            yield Frame(file=name, offset=offset, event="file deleted")
            return
        if not await _changes_before_heartbeat(changed):
            yield Frame()


def path_of(file: int) -> str:
    """Give an open file's path, which changes when it is renamed or deleted."""
    return os.readlink(f"/proc/self/fd/{file}")
