"""Follows logs, so that all the followers who are at one place in a log share each read.

The first to reach a place reads for everyone who joins it there. A follower that is busy sending
waits nowhere, so it holds up nobody, and nothing is kept for it: it reads the files when it is
back, until it has caught up with the others.
"""

from collections.abc import Sequence
from pathlib import Path

import attrs
import trio

from corelet.concurrency import Wakeup
from corelet.runtime.cores._state import RunBlocking
from corelet.runtime.operations._log_files import LogCursor
from corelet.runtime.operations._streams import HEARTBEAT_S, Frame, Frames, next_frames

_Place = tuple[Path, str, str, int, int]


@attrs.frozen
class _Batch:
    frames: Sequence[Frame]  # Empty if the files have been removed.
    end: LogCursor  # Shared, so it is never moved.


@attrs.define(eq=False)
class _SharedRead:
    heartbeat_at: float
    waiting: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)
    batch: _Batch | None = None


@attrs.define(eq=False)
class LogFollowers:
    """The followers of all the logs on this node."""

    _blocking: RunBlocking
    _reads: dict[_Place, _SharedRead] = attrs.Factory(dict)

    async def frames(self, cursor: LogCursor, changed: Wakeup) -> Frames:
        """Stream a log until its files are removed, as Nomad does."""
        while (batch := await self._next_batch(cursor, changed)).frames:
            cursor = batch.end
            for frame in batch.frames:
                yield frame

    async def _next_batch(self, cursor: LogCursor, changed: Wakeup) -> _Batch:
        place = (cursor.directory, cursor.task, cursor.stream, cursor.index, cursor.offset)
        if read := self._reads.get(place):
            await read.waiting.park()
            if read.batch:
                return read.batch
        else:
            read = self._reads[place] = _SharedRead(trio.current_time() + HEARTBEAT_S)
        try:
            read.batch = await self._read(attrs.evolve(cursor), changed, read.heartbeat_at)
            return read.batch
        finally:
            if read.batch or not read.waiting:
                del self._reads[place]
                read.waiting.unpark_all()
            else:  # This follower has left, so the next one reads.
                read.waiting.unpark()

    async def _read(self, cursor: LogCursor, changed: Wakeup, heartbeat_at: float) -> _Batch:
        def look() -> tuple[list[Frame], bool]:
            frames = next_frames(cursor)
            return frames, bool(frames) or not cursor.directory.is_dir()

        while True:
            changed.clear()
            frames, has_news = await self._blocking(look)
            if has_news:
                return _Batch(frames, cursor)
            with trio.move_on_at(heartbeat_at):
                await changed.wait()
            if trio.current_time() >= heartbeat_at:
                return _Batch([Frame()], cursor)
