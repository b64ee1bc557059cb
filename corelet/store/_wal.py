"""Ties SQLite's write-ahead log to the file that it was written for.

A crash leaves the log behind. If an operator then puts back an older file, SQLite would lay the
log's pages over it and corrupt it. So every commit counts up a number in the first page, and a log
belongs to a file only if its numbers go on from the file's. The offsets are those of SQLite's
documented file format.
"""

import contextlib
import random
import sqlite3
from collections.abc import Iterator
from pathlib import Path

_NUMBERS = 1 << 31
_NUMBER = slice(68, 72)  # `application_id`, in the first page.
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24


def log_of(path: Path) -> Path:
    return Path(f"{path}-wal")


def start_numbering(connection: sqlite3.Connection) -> None:
    """Number a new file at random, so that no other file's log fits it."""
    connection.execute(f"PRAGMA application_id = {random.SystemRandom().randrange(_NUMBERS)}")


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    with connection:
        connection.execute("BEGIN")
        (number,) = connection.execute("PRAGMA application_id").fetchone()
        connection.execute(f"PRAGMA application_id = {(number + 1) % _NUMBERS}")
        yield


def is_log_foreign(path: Path) -> bool:
    """Whether the log beside the file was written for another one."""
    try:
        numbers = set(_numbers_in(log_of(path)))
    except FileNotFoundError:
        return False
    with path.open("rb") as file:
        own = int.from_bytes(file.read(_NUMBER.stop)[_NUMBER])
    return bool(numbers) and numbers.isdisjoint({own, (own + 1) % _NUMBERS})


def _numbers_in(log: Path) -> Iterator[int]:
    with log.open("rb") as file:
        header = file.read(_LOG_HEADER_BYTES)
        page_bytes, salt = int.from_bytes(header[8:12]), header[16:24]
        frame_bytes = _FRAME_HEADER_BYTES + min(page_bytes, 1 << 16)
        # A frame with another salt is left from before the log last started over.
        while len(frame := file.read(frame_bytes)) == frame_bytes and frame[8:16] == salt:
            if int.from_bytes(frame[:4]) == 1:
                yield int.from_bytes(frame[_FRAME_HEADER_BYTES:][_NUMBER])
