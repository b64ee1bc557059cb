"""One caller's connection: its bytes, with or without TLS, its deadlines and its end."""

import contextlib
import math
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

import trio

from corelet.api._settings import ApiLimits

if TYPE_CHECKING:
    import ssl

_LINGER_S = 1
_READ_BYTES = 1 << 16
_TURN_BYTES = 1 << 16  # A writer that never has to wait lets other tasks run after this many.


class Connection:
    """What a request is read from and answered on. It is `scope["state"]["connection"]`."""

    def __init__(
        self,
        stream: trio.SocketStream,
        limits: ApiLimits,
        tls: "ssl.SSLContext | None",
        *,
        is_task_api: bool = False,
    ) -> None:
        self.socket, self.limits = stream.socket, limits
        self.is_unix = self.socket.family == socket.AF_UNIX
        self.has_tls = tls is not None
        self.is_task_api = is_task_api  # It came by the socket in a task's secrets folder.
        self.is_trusted = False  # The kernel's record of the caller has been checked.
        self._stream, self._wire = stream, _Wire(stream, limits.stalled_s)
        self._tls: trio.SSLStream[_Wire] | None = None
        if tls is not None:
            self._tls = trio.SSLStream(self._wire, tls, server_side=True, https_compatible=True)
        admission_s = (self.has_tls and limits.handshake_s) or limits.admission_s
        self._life = trio.CancelScope(deadline=trio.current_time() + admission_s)
        self._wire.deadline = self._life.deadline
        self._sent_in_turn = 0

    async def run(self, serve: Callable[["Connection"], Awaitable[None]]) -> None:
        """Whoever cancels this must also call `end`, since a write is shielded."""
        with self._life:
            await serve(self)
        await linger(self._stream)

    def admit(self) -> None:
        self._life.deadline = self._wire.deadline = math.inf

    def end(self) -> None:
        """Cancel whatever is being done for the caller."""
        self._life.cancel()
        self._wire.stop_sending()

    @contextlib.contextmanager
    def plain_socket(self) -> Iterator[socket.socket]:
        """Lend the same descriptor as a standard socket, for use in a thread."""
        plain = socket.socket(self.socket.family, self.socket.type, 0, self.socket.fileno())
        try:
            yield plain
        finally:
            plain.detach()

    async def read(self) -> bytes:
        """Give the next bytes, or none if the caller has left."""
        try:
            return bytes(await (self._tls or self._stream).receive_some(_READ_BYTES))
        except trio.BrokenResourceError:
            return b""

    async def write(self, data: bytes) -> None:
        """Send all of it, even if cancelled, or end the connection. One task may write at a time.

        A short write that finds room is no checkpoint, which would double the cost of a follower.
        """
        try:
            if self._tls is None:
                await self._wire.send_all(data)
            else:
                with trio.CancelScope(shield=True):
                    await self._tls.send_all(data)
        except trio.BrokenResourceError:
            self.end()
            await trio.lowlevel.checkpoint()
        self._sent_in_turn += len(data)
        if self._sent_in_turn >= _TURN_BYTES:
            self._sent_in_turn = 0
            await trio.lowlevel.checkpoint()


class _Wire(trio.abc.Stream):
    """The socket. A write stops early only if the caller stalls or the connection is ended."""

    def __init__(self, stream: trio.SocketStream, stalled_s: float) -> None:
        self.deadline = math.inf  # Of any wait for room.
        self._stream, self._stalled_s = stream, stalled_s
        self._descriptor = stream.socket.fileno()
        self._waiting: trio.CancelScope | None = None
        self._is_stopped = False

    def stop_sending(self) -> None:
        self._is_stopped = True
        if self._waiting:
            self._waiting.cancel()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        while not self._is_stopped:
            try:
                if (sent := os.write(self._descriptor, data)) == len(data):
                    return
                data = memoryview(data)[sent:]
            except BlockingIOError:
                pass
            except OSError:
                break
            deadline = min(self.deadline, trio.current_time() + self._stalled_s)
            with trio.move_on_at(deadline, shield=True) as self._waiting:
                await self.wait_send_all_might_not_block()
            self._is_stopped |= self._waiting.cancelled_caught
        raise trio.BrokenResourceError

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._descriptor)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._stream.aclose()


async def linger(stream: trio.SocketStream) -> None:
    """Discard what is unread, or closing would reset the connection and lose the reply."""
    with trio.move_on_after(_LINGER_S), contextlib.suppress(OSError):
        stream.socket.shutdown(socket.SHUT_WR)
        while await stream.socket.recv(_READ_BYTES):
            pass
