"""Hands a container's output to the keeper, also what it wrote while nothing was attached."""

import contextlib
import functools
import math
import socket
import time
from collections.abc import AsyncIterator, Iterable

import attrs
import trio

from corelet.drivers import Keeper
from corelet.drivers.docker._config import DockerRun
from corelet.drivers.docker._engine import Engine, EngineError, Spawn, receive
from corelet.drivers.docker._frames import (
    STDERR,
    STDOUT,
    Frames,
    TerminalMessages,
    channel_text,
    frame,
    stream_pair,
)
from corelet.drivers.docker._log_position import (
    SEARCH_S,
    SKEW_S,
    HeldLines,
    Line,
    LogEnd,
    count_before,
    count_logged,
    find_stamp,
    read_log_end,
)
from corelet.drivers.docker._request import container_name

_PEEK_BYTES = 1 << 20
_NAMES = {STDOUT: "stdout", STDERR: "stderr"}


@attrs.frozen
class _Attachment:
    """An attached stream that nobody has read yet. It began no earlier than `asked_at`."""

    stream: trio.abc.Stream | None = None
    asked_at: float = math.inf
    framed: bool = True

    async def peek(self, channel: int) -> bytes:
        stream = self.stream
        if not (isinstance(stream, trio.SocketStream) and stream.socket.is_readable()):
            return b""
        try:
            data = await stream.socket.recv(_PEEK_BYTES, socket.MSG_PEEK)
        except OSError:
            return b""
        return channel_text(data, channel) if self.framed else data


_NOT_ATTACHED = _Attachment()


@attrs.frozen
class _Lines(AsyncIterator[Line]):
    _frames: Frames | TerminalMessages
    _channel: int

    async def __anext__(self) -> Line:
        while True:
            source, payload = await anext(self._frames)
            if source == self._channel:  # The engine reports its own errors on a third.
                with contextlib.suppress(ValueError):  # No stamp, so no place among the others.
                    return Line.parse(payload)


@attrs.frozen
class ContainerOutput:
    """Attaches to containers, and copies missed output from the engine's own log."""

    _engine: Engine
    _keeper: Keeper
    _spawn: Spawn

    async def attach(self, run: DockerRun, *, backfill: bool = False) -> None:
        """Log all that the container writes from now on, after what was missed if `backfill`."""
        asked_at, framed = time.time(), not run.config.tty
        async with contextlib.AsyncExitStack() as stack:
            stream = await self._engine.open(
                "attach to the container",
                "POST",
                f"/containers/{container_name(run.id)}/attach",
                query={"stream": 1, "stdout": 1, "stderr": 1},
            )
            await stack.enter_async_context(stream)
            if backfill:
                await self.backfill(run, _Attachment(stream, asked_at, framed))
            if isinstance(stream, trio.SocketStream):
                await self._keeper.capture(run, stream.socket.fileno(), framed=framed)
            else:  # A TLS session cannot be handed over.
                sink = await self._open_sink(run, framed=framed)
                self._spawn(functools.partial(_relay, stream, sink))
                stack.pop_all()

    async def backfill(self, run: DockerRun, attachment: _Attachment = _NOT_ATTACHED) -> None:
        """Add what the engine's own log has between the end of the task's and `attachment`."""
        await trio.sleep(SKEW_S)  # For the engine to log all that it sent before we attached.
        until = time.time()
        with trio.move_on_after(self._engine.deadlines.slow_s):
            try:
                async with await self._open_sink(run) as sink:
                    for channel in (STDOUT,) if run.config.tty else (STDOUT, STDERR):
                        await self._copy_missed(run, channel, until, attachment, sink)
                await self._engine.describe("/version")  # A log that was cut short looks whole.
            except (EngineError, trio.BrokenResourceError) as error:
                run.emit(f"Some output may be missing from the log: {error}")
            await self._keeper.wait_logged(run)

    async def _copy_missed(
        self,
        run: DockerRun,
        channel: int,
        until: float,
        attachment: _Attachment,
        sink: trio.SocketStream,
    ) -> None:
        end = await self._find_end(run, channel)
        first = HeldLines()  # Those that the file may have.
        last = HeldLines()  # Those that the attachment may have.
        search_until = end.time + SEARCH_S

        async def send(lines: Iterable[Line]) -> None:
            await sink.send_all(b"".join(frame(channel, line.text) for line in lines))

        async def send_first() -> bool:
            """Send those that the file lacks, and say whether there were any."""
            held = first.take()
            missed = held[count_logged(held, end) :]
            await send(missed)
            return bool(missed)

        async with self._read(run, channel, end.time - SEARCH_S, until) as lines:
            async for line in lines:
                if line.time >= attachment.asked_at:
                    if last.is_full:  # Better to repeat lines than to lose them.
                        await send_first()
                        await send(last.take())
                    last.add(line)
                elif line.time <= search_until:
                    first.add(line)
                    if first.is_full and line.time <= end.stamp:
                        first.drop_older_half()
                    elif first.is_full and await send_first():
                        search_until = -math.inf
                else:
                    await send_first()
                    await send([line])
        await send_first()
        held = last.take()
        await send(held[: count_before(held, await attachment.peek(channel))])

    async def _find_end(self, run: DockerRun, channel: int) -> LogEnd:
        end = await trio.to_thread.run_sync(read_log_end, run.logs, _NAMES[channel])
        if not end.tail:
            return end
        until = end.time + SEARCH_S
        async with self._read(run, channel, end.time - SEARCH_S, until) as lines:
            if stamp := await find_stamp(lines, end.tail):
                return attrs.evolve(end, stamp=stamp)
        # Its last write was of old lines, as when the agent died during a backfill.
        async with self._read(run, channel, 0, until) as lines:
            stamp = await find_stamp(lines, end.tail)
        return LogEnd(stamp, end.tail, stamp) if stamp else end

    @contextlib.asynccontextmanager
    async def _read(
        self, run: DockerRun, channel: int, since: float, until: float
    ) -> AsyncIterator[_Lines]:
        span = {"since": f"{max(since, 0):.6f}", "until": f"{until:.6f}"}
        async with await self._engine.open(
            "read Docker's log of the container",
            "GET",
            f"/containers/{container_name(run.id)}/logs",
            query={_NAMES[channel]: 1, "timestamps": 1, **span},
        ) as stream:
            yield _Lines(TerminalMessages(stream) if run.config.tty else Frames(stream), channel)

    async def _open_sink(self, run: DockerRun, *, framed: bool = True) -> trio.SocketStream:
        ours, theirs = stream_pair()
        async with theirs:
            try:
                await self._keeper.capture(run, theirs.socket.fileno(), framed=framed)
            except BaseException:
                ours.socket.close()
                raise
        return ours


async def _relay(source: trio.abc.Stream, sink: trio.SocketStream) -> None:
    async with source, sink:
        with contextlib.suppress(trio.BrokenResourceError):
            while data := await receive(source):
                await sink.send_all(data)
