"""Docker's framing of two output streams on one connection."""

import re
import struct
from collections.abc import AsyncIterator

import attrs
import trio

from corelet.drivers.docker._engine import MAX_MESSAGE_BYTES, receive

STDOUT, STDERR = 1, 2

_HEADER = struct.Struct(">BxxxI")
# The engine cuts a line into messages of 16 kB, and only the next one's time shows where.
_LONGEST_MESSAGE_BYTES = 16 * 1024
_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z ")


def frame(channel: int, payload: bytes) -> bytes:
    return _HEADER.pack(channel, len(payload)) + payload


def channel_text(data: bytes, channel: int) -> bytes:
    """Join what the frames in `data` hold for one channel. The last may be cut short."""
    parts, offset = [], 0
    while offset + _HEADER.size <= len(data):
        source, size = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size + size
        if source == channel:
            parts.append(data[offset - size : offset])
    return b"".join(parts)


@attrs.define(eq=False)
class Frames(AsyncIterator[tuple[int, bytes]]):
    """Each frame's channel and payload, until the stream ends, breaks or makes no sense."""

    _stream: trio.abc.ReceiveStream
    _buffer: bytearray = attrs.field(factory=bytearray)

    async def __anext__(self) -> tuple[int, bytes]:
        await trio.lowlevel.checkpoint()  # One read may have brought thousands of frames.
        channel, size = _HEADER.unpack(await self._take(_HEADER.size))
        if size > MAX_MESSAGE_BYTES:
            raise StopAsyncIteration
        return channel, await self._take(size)

    async def _take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            if not (data := await receive(self._stream)):
                raise StopAsyncIteration
            self._buffer += data
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken


@attrs.define(eq=False)
class TerminalMessages(AsyncIterator[tuple[int, bytes]]):
    """Like `Frames`, for the stamped log of a container with a terminal, which has no framing."""

    _stream: trio.abc.ReceiveStream
    _buffer: bytearray = attrs.field(factory=bytearray)

    async def __anext__(self) -> tuple[int, bytes]:
        await trio.lowlevel.checkpoint()
        while not (size := self._size_of_first()):
            if len(self._buffer) > MAX_MESSAGE_BYTES or not (data := await receive(self._stream)):
                size = len(self._buffer)
                break
            self._buffer += data
        if not size:
            raise StopAsyncIteration
        message = bytes(self._buffer[:size])
        del self._buffer[:size]
        return STDOUT, message

    def _size_of_first(self) -> int:
        line_end = self._buffer.find(b"\n") + 1
        stamp = _STAMP.search(self._buffer, _LONGEST_MESSAGE_BYTES, line_end or len(self._buffer))
        return stamp.start() if stamp else line_end


def stream_pair() -> tuple[trio.SocketStream, trio.SocketStream]:
    left, right = trio.socket.socketpair()
    return trio.SocketStream(left), trio.SocketStream(right)
