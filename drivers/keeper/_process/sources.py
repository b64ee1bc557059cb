"""Where output comes from. Wherever the keeper is killed, its successor logs each byte once."""

import contextlib
import fcntl
import mmap
import os
import socket
import struct
import termios
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .logs import RotatedLog

_CHUNK_BYTES = 64 * 1024
_HEADER = struct.Struct(">B3xI")  # Docker's: the stream (1 is stdout), and the payload's length.

# A place in the framing before a chunk and after it, both logs' positions before it, the chunk's
# last byte, and a byte that differs from that until the chunk has been taken from the socket.
_CHECKPOINT = struct.Struct("=9pBI9pBI4qBB")


def unread_bytes(fd: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])


class FifoSource:
    """One stream of a launched task. The task holds both ends, so it never sees EPIPE."""

    def __init__(self, path: str, log: RotatedLog) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._log = log

    def pump(self) -> int:
        length = min(unread_bytes(self.fd), _CHUNK_BYTES)
        if length and not self._log.disabled:
            with contextlib.suppress(OSError):
                return self._log.splice(self.fd, length)
        try:  # Whatever is wrong with the log, the pipe must empty.
            data = os.read(self.fd, length)
        except BlockingIOError:
            return 0
        self._log.write(data)
        return len(data)

    def close(self) -> None:
        os.close(self.fd)
        self._log.close()


class Framing(NamedTuple):
    """A place in Docker's stream."""

    header: bytes = b""  # As much of the next header as has come.
    stream: int = 0  # 0 for stdout and 1 for stderr,
    left: int = 0  # and how much of its payload is still to come.


def split_frames(place: Framing, data: bytes) -> tuple[Framing, list[bytes]]:
    """The place after `data`, and what it holds for stdout and for stderr."""
    header, stream, left = place
    payloads: tuple[list[bytes], list[bytes]] = [], []
    offset = 0
    while offset < len(data):
        piece = data[offset : offset + (left or _HEADER.size - len(header))]
        offset += len(piece)
        if left:
            payloads[stream].append(piece)
            left -= len(piece)
        elif len(header := header + piece) == _HEADER.size:
            kind, left = _HEADER.unpack(header)
            header, stream = b"", int(kind > 1)
    return Framing(header, stream, left), [b"".join(pieces) for pieces in payloads]


class FramedSource:
    """A socket in Docker's framing, or one without any that is `only` for one of the two logs.

    Each chunk is peeked at, noted in a checkpoint, logged, and only then taken from the socket.
    The call that takes it puts its last byte in the checkpoint, so a successor knows if it was
    taken; if not, it rewinds the logs. The agent holds the socket and the checkpoint meanwhile.
    """

    def __init__(
        self,
        stream_fd: int,
        checkpoint_fd: int,
        logs: Sequence[RotatedLog],
        only: int | None = None,
    ) -> None:
        os.ftruncate(checkpoint_fd, _CHECKPOINT.size)
        self._checkpoint = mmap.mmap(checkpoint_fd, _CHECKPOINT.size)
        self._socket = socket.socket(fileno=os.dup(stream_fd))
        self.fd = self._socket.fileno()
        self.checkpoint_fd = os.dup(checkpoint_fd)
        self.ended = False
        self.only = only
        # The other log has a socket of its own, and is not this one's to rewind.
        self._logs = logs = logs if only is None else [logs[only]] * 2
        saved = _CHECKPOINT.unpack(self._checkpoint[:])
        was_taken = saved[-2] == saved[-1]
        self._place = Framing(*(saved[3:6] if was_taken else saved[:3]))
        if not was_taken:
            logs[0].rewind(*saved[6:8])
            logs[1].rewind(*saved[8:10])

    def pump(self) -> int:
        try:
            data = self._socket.recv(_CHUNK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if not data:
            self.ended = True
            return 0
        is_framed = self.only is None
        after, payloads = split_frames(self._place, data) if is_framed else (Framing(), [data, b""])
        positions = [number for log in self._logs for number in log.position()]
        checkpoint = _CHECKPOINT.pack(*self._place, *after, *positions, data[-1], data[-1] ^ 1)
        os.pwrite(self.checkpoint_fd, checkpoint, 0)
        for log, payload in zip(self._logs, payloads, strict=True):
            log.write(payload)
        with memoryview(self._checkpoint)[-1:] as last_byte:
            buffers = [memoryview(bytearray(len(data) - 1)), last_byte]
            self._socket.recvmsg_into(buffers, 0, socket.MSG_DONTWAIT)
        self._place = after
        return len(data)

    def close(self) -> None:
        self._socket.close()
        self._checkpoint.close()
        os.close(self.checkpoint_fd)


class Source(Protocol):
    fd: int

    def pump(self) -> int: ...


def drain(source: Source) -> None:
    """Log what is there now, but not whatever a surviving writer adds."""
    left = unread_bytes(source.fd)
    while left > 0 and (moved := source.pump()):
        left -= moved
