"""Getting a container's output to the keeper, and making up for a connection that was lost."""

import contextlib
import functools
import math
import socket
import time
from collections.abc import Iterable

import attrs
import trio

from corelet.drivers import Keeper
from corelet.drivers.docker._engine import Engine, RefusedError, Spawn, receive
from corelet.drivers.docker._frames import STDERR, STDOUT, Frames, channel_text, frame, stream_pair
from corelet.drivers.docker._gap import (
    SEARCH_S,
    SKEW_S,
    Line,
    count_before,
    count_logged,
    read_log_end,
)
from corelet.drivers.docker._request import Run, container_name

_PEEK_BYTES = 1 << 20


@attrs.frozen
class _Attachment:
    """An attached stream that nobody has read yet. It began no earlier than `asked_at`."""

    stream: trio.abc.Stream | None = None
    asked_at: float = math.inf

    async def peek(self, channel: int) -> bytes:
        stream = self.stream
        if not (isinstance(stream, trio.SocketStream) and stream.socket.is_readable()):
            return b""
        try:
            return channel_text(await stream.socket.recv(_PEEK_BYTES, socket.MSG_PEEK), channel)
        except OSError:
            return b""


class Output:
    def __init__(self, engine: Engine, keeper: Keeper, spawn: Spawn) -> None:
        self._engine = engine
        self._keeper = keeper
        self._spawn = spawn

    async def attach(self, run: Run, *, fill_gap: bool = False) -> None:
        """Log all that the container writes from now on, after what was missed if `fill_gap`."""
        asked_at = time.time()
        async with contextlib.AsyncExitStack() as stack:
            stream = await self._engine.open(
                "attach to the container",
                "POST",
                f"/containers/{container_name(run.id)}/attach",
                query={"stream": 1, "stdout": 1, "stderr": 1},
            )
            await stack.enter_async_context(stream)
            if fill_gap:
                await self._fill_gap(run, _Attachment(stream, asked_at))
            if isinstance(stream, trio.SocketStream):
                await self._keeper.capture(run, stream.socket.fileno())
            else:  # A TLS session cannot be handed over.
                sink = await self._open_sink(run)
                self._spawn(functools.partial(_relay, stream, sink))
                stack.pop_all()

    async def fill_gap(self, run: Run) -> None:
        """Add what the engine's own log of an ended container has beyond the end of the task's."""
        await self._fill_gap(run, _Attachment())

    async def _fill_gap(self, run: Run, attachment: _Attachment) -> None:
        await trio.sleep(SKEW_S)  # For the engine to log all that it sent before we attached.
        until = time.time()
        with trio.move_on_after(self._engine.deadlines.slow_s):
            try:
                async with await self._open_sink(run) as sink:
                    for channel in (STDOUT, STDERR):
                        await self._copy_missed(run, channel, until, attachment, sink)
                await self._engine.describe("/version")  # A log that was cut short looks whole.
            except (RefusedError, trio.BrokenResourceError) as error:
                run.emit(f"Some output may be missing from the log: {error}")
            await self._keeper.wait_logged(run)

    async def _copy_missed(
        self, run: Run, channel: int, until: float, attachment: _Attachment, sink: trio.SocketStream
    ) -> None:
        name = "stdout" if channel == STDOUT else "stderr"
        end = await trio.to_thread.run_sync(read_log_end, run.logs, name)
        since = max(end.time - SEARCH_S, 0)
        stream = await self._engine.open(
            "read Docker's log of the container",
            "GET",
            f"/containers/{container_name(run.id)}/logs",
            query={name: 1, "timestamps": 1, "since": f"{since:.6f}", "until": f"{until:.6f}"},
        )
        first: list[Line] = []  # Those that the file may have.
        last: list[Line] = []  # Those that the attachment may have.

        async def send(lines: Iterable[Line]) -> None:
            await sink.send_all(b"".join(frame(channel, line.text) for line in lines))

        async def send_first() -> None:
            await send(first[count_logged(first, end) :])
            first.clear()

        async with stream:
            async for source, payload in Frames(stream):
                if source != channel:  # The engine reports its own errors on a third.
                    continue
                line = Line.parse(payload)
                if line.time >= attachment.asked_at:
                    last.append(line)
                elif line.time <= end.time + SEARCH_S:
                    first.append(line)
                else:
                    await send_first()
                    await send([line])
        await send_first()
        await send(last[: count_before(last, await attachment.peek(channel))])

    async def _open_sink(self, run: Run) -> trio.SocketStream:
        ours, theirs = stream_pair()
        async with theirs:
            try:
                await self._keeper.capture(run, theirs.socket.fileno())
            except BaseException:
                ours.socket.close()
                raise
        return ours


async def _relay(source: trio.abc.Stream, sink: trio.SocketStream) -> None:
    async with source, sink:
        with contextlib.suppress(trio.BrokenResourceError):
            while data := await receive(source):
                await sink.send_all(data)
