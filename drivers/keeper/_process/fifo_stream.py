"""A FIFO that a driver's engine writes a task's output to. Each byte is logged once.

Without `only`, its lines are in the CRI's log format, `TIME STREAM F TEXT`, in which `P` in place
of `F` marks a line that goes on in the next one. Any other line is stdout's, as it stands.
"""

import mmap
import os
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from .logs import RotatedLog, _peek
from .sources import unread_bytes

_CHUNK_BYTES = 64 * 1024
_HEADER = re.compile(rb"\d{4}-\d\d-\d\dT[0-9:.]{8,18}(?:Z|[+-]\d\d:\d\d) std(out|err) ([FP]) ")
_HEADER_START = re.compile(rb"\d{1,4}|\d{4}-[-+0-9:.TZ]{0,30}(?: [a-z]{0,6}(?: [FP]?)?)?")

# As in `FramedSource`: the place before a chunk and after it, both logs' positions before it, the
# chunk's last byte, and a byte that differs from that until the chunk has been taken from the FIFO.
_CHECKPOINT = struct.Struct("=64pb?64pb?4qBB")


class LinePlace(NamedTuple):
    """A place in a stream of the CRI's lines."""

    header: bytes = b""  # As much of the next line's header as has come.
    stream: int = 0  # Inside a line's text, 1 for stdout and 2 for stderr.
    is_partial: bool = False  # The line's newline is not the task's.


def split_lines(place: LinePlace, data: bytes) -> tuple[LinePlace, list[bytes]]:
    """The place after `data`, and what it holds for stdout and for stderr."""
    _, stream, is_partial = place
    data, offset, header = place.header + data, 0, b""
    texts: tuple[list[bytes], list[bytes]] = [], []
    while offset < len(data):
        if not stream:
            if match := _HEADER.match(data, offset):
                stream, is_partial, offset = 1 + (match[1] == b"err"), match[2] == b"P", match.end()
            elif _HEADER_START.fullmatch(data, offset):
                header = data[offset:]
                break
            else:
                stream, is_partial = 1, False
        end = data.find(b"\n", offset)
        if end < 0:
            texts[stream - 1].append(data[offset:])
            break
        texts[stream - 1].append(data[offset : end + (not is_partial)])
        stream, offset = 0, end + 1
    return LinePlace(header, stream, is_partial), [b"".join(pieces) for pieces in texts]


class FifoStream:
    """Peeks at a chunk, notes it in a checkpoint, logs it, and only then takes it from the FIFO.

    The descriptor is open for writing too, so the stream ends only when its run is forgotten.
    """

    ended = False

    def __init__(
        self, fifo_fd: int, checkpoint_fd: int, logs: Sequence[RotatedLog], only: int | None = None
    ) -> None:
        os.ftruncate(checkpoint_fd, _CHECKPOINT.size)
        self._checkpoint = mmap.mmap(checkpoint_fd, _CHECKPOINT.size)
        self.fd, self.checkpoint_fd = os.dup(fifo_fd), os.dup(checkpoint_fd)
        self.only, self._logs = only, logs
        saved = _CHECKPOINT.unpack(self._checkpoint[:])
        was_taken = saved[-2] == saved[-1]
        self._place = LinePlace(*(saved[3:6] if was_taken else saved[:3]))
        if not was_taken:
            logs[0].rewind(*saved[6:8])
            logs[1].rewind(*saved[8:10])

    def pump(self) -> int:
        if not (length := min(unread_bytes(self.fd), _CHUNK_BYTES)):
            return 0
        data = _peek(self.fd, length)
        if self.only is None:
            after, texts = split_lines(self._place, data)
        else:
            after, texts = self._place, [data if index == self.only else b"" for index in (0, 1)]
        writes = list(zip(self._logs, texts, strict=True))
        # A log that gets nothing is not ours to rewind, since the run's other FIFO writes it too.
        positions = [n for log, text in writes for n in (log.position() if text else (-1, 0))]
        checkpoint = _CHECKPOINT.pack(*self._place, *after, *positions, data[-1], data[-1] ^ 1)
        os.pwrite(self.checkpoint_fd, checkpoint, 0)
        for log, text in writes:
            log.write(text)
        with memoryview(self._checkpoint)[-1:] as last_byte:
            os.readv(self.fd, [bytearray(len(data) - 1), last_byte])
        self._place = after
        return len(data)

    def close(self) -> None:
        self._checkpoint.close()
        os.close(self.fd)
        os.close(self.checkpoint_fd)
