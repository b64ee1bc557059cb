"""Getting a container's output to the keeper, and making up for a connection that was lost."""

import contextlib
import functools
import time

import trio

from corelet.drivers import Keeper
from corelet.drivers.docker._engine import Engine, RefusedError, Spawn, receive
from corelet.drivers.docker._frames import STDERR, STDOUT, Frames, frame, stream_pair
from corelet.drivers.docker._gap import SEARCH_S, Line, count_logged, read_log_end
from corelet.drivers.docker._request import Run, container_name


class Output:
    def __init__(self, engine: Engine, keeper: Keeper, spawn: Spawn) -> None:
        self._engine = engine
        self._keeper = keeper
        self._spawn = spawn

    async def attach(self, run: Run, *, fill_gap: bool = False) -> None:
        """Log all that the container writes from now on, after what was missed if `fill_gap`."""
        async with contextlib.AsyncExitStack() as stack:
            stream = await self._engine.open(
                "attach to the container",
                "POST",
                f"/containers/{container_name(run.id)}/attach",
                query={"stream": 1, "stdout": 1, "stderr": 1},
            )
            await stack.enter_async_context(stream)
            if fill_gap:
                await self.fill_gap(run)
            if isinstance(stream, trio.SocketStream):
                await self._keeper.capture(run, stream.socket.fileno())
            else:  # A TLS session cannot be handed over.
                sink = await self._open_sink(run)
                self._spawn(functools.partial(_relay, stream, sink))
                stack.pop_all()

    async def fill_gap(self, run: Run) -> None:
        """Add what the engine's own log has, up to now, beyond the end of the task's."""
        until = time.time()
        with trio.move_on_after(self._engine.deadlines.slow_s):
            try:
                async with await self._open_sink(run) as sink:
                    await self._copy_missed(run, "stdout", STDOUT, until, sink)
                    await self._copy_missed(run, "stderr", STDERR, until, sink)
            except (RefusedError, trio.BrokenResourceError) as error:
                run.emit(f"Some output may be missing from the log: {error}")
            await self._keeper.wait_logged(run)

    async def _copy_missed(
        self, run: Run, name: str, channel: int, until: float, sink: trio.SocketStream
    ) -> None:
        end = await trio.to_thread.run_sync(read_log_end, run.logs, name)
        since = max(end.time - SEARCH_S, 0)
        stream = await self._engine.open(
            "read Docker's log of the container",
            "GET",
            f"/containers/{container_name(run.id)}/logs",
            query={name: 1, "timestamps": 1, "since": f"{since:.6f}", "until": f"{until:.6f}"},
        )
        async with stream:
            frames = Frames(stream)
            nearby = []
            async for source, payload in frames:
                if source == channel:  # The engine reports its own errors on a third.
                    nearby.append(Line.parse(payload))
                    if nearby[-1].time > end.time + SEARCH_S:
                        break
            missed = nearby[count_logged(nearby, end) :]
            await sink.send_all(b"".join(frame(channel, line.text) for line in missed))
            async for source, payload in frames:
                if source == channel:
                    await sink.send_all(frame(channel, Line.parse(payload).text))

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
