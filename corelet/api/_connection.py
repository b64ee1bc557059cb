"""One caller's connection, which hypercorn reads and writes but whose end is ours to decide."""

import contextlib
import math
import socket
from collections.abc import Awaitable, Callable, Iterator

import trio

from corelet.api._settings import ApiLimits

_LINGER_S = 1


class Connection(trio.abc.Stream):
    """A stream with deadlines. hypercorn shields its writes, and has no deadline for them."""

    def __init__(
        self,
        stream: trio.SocketStream,
        limits: ApiLimits,
        *,
        has_tls: bool,
        is_task_api: bool = False,
    ) -> None:
        self.socket = stream.socket
        self.is_unix = self.socket.family == socket.AF_UNIX
        self.is_task_api = is_task_api  # It came by the socket in a task's secrets folder.
        self.is_trusted = False  # The kernel's record of the caller has been checked.
        self._stream, self._limits = stream, limits
        admission_s = (has_tls and limits.handshake_s) or limits.admission_s
        self._life = trio.CancelScope(deadline=trio.current_time() + admission_s)
        self._sending = trio.CancelScope()
        self._has_ended = False

    async def run(self, serve: Callable[[], Awaitable[None]]) -> None:
        async def serve_then_end() -> None:
            await serve()
            self.end()

        with self._life:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve_then_end)
                try:
                    await trio.sleep_forever()
                finally:
                    self.end()
        await linger(self._stream)

    def admit(self) -> None:
        self._life.deadline = math.inf

    def end(self) -> None:
        """Cancel whatever is being done for the caller."""
        self._has_ended = True
        self._life.cancel()
        self._sending.cancel()

    @contextlib.contextmanager
    def plain_socket(self) -> Iterator[socket.socket]:
        """Lend the same descriptor as a standard socket, for use in a thread."""
        plain = socket.socket(self.socket.family, self.socket.type, 0, self.socket.fileno())
        try:
            yield plain
        finally:
            plain.detach()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest and not self._has_ended:
            with trio.move_on_after(self._limits.stalled_s) as self._sending:
                with contextlib.suppress(OSError):
                    rest = rest[await self.socket.send(rest) :]
                    continue
            self.end()
        if rest:
            raise trio.BrokenResourceError

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        self.end()
        await trio.lowlevel.checkpoint()


async def linger(stream: trio.SocketStream) -> None:
    """Discard what is unread, or closing would reset the connection and lose the reply."""
    with trio.move_on_after(_LINGER_S), contextlib.suppress(trio.BrokenResourceError):
        await stream.send_eof()
        while await stream.receive_some():
            pass
