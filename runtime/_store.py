"""Saved state: frozen values by kind and key, in one SQLite file.

Changes are staged at once and committed together by one writer, in order. A change that cannot
be committed stays staged and is tried again, so a full disk loses nothing while the agent lives.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

import attrs
import structlog
import trio

from corelet.model import from_plain, to_plain

FORMAT_VERSION = 1
RETRY_S = 1.0
LINGER_S = 0.02  # A change that nobody waits for waits this long for others to share its commit.

T = TypeVar("T")

log = structlog.get_logger()


class StoreError(Exception):
    """The state cannot be read or written."""


class Store(Protocol):
    @property
    def trouble(self) -> str:
        """Why the last commit failed, or nothing if it did not."""

    async def load(self, kind: str, cls: type[T]) -> dict[str, T]:
        """Every record of a kind. A damaged one is set aside and reported."""

    def stage(self, kind: str, key: str, value: object | None) -> None:
        """Save a frozen value soon, or with None delete it."""

    async def flush(self) -> None:
        """Return once all that is staged is durable, or raise `StoreError`."""


async def wait_durable(store: Store, is_needed: Callable[[], bool] = lambda: True) -> None:
    """Flush and, for as long as it `is_needed`, wait for the disk to have room again."""
    while True:
        with contextlib.suppress(StoreError):
            return await store.flush()
        if not is_needed():
            return None
        await trio.sleep(RETRY_S)


@contextlib.asynccontextmanager
async def open_store(path: Path) -> AsyncIterator[Store]:
    database = await trio.to_thread.run_sync(_Database.open, path)
    store = _SqliteStore(database)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.write_forever)
            yield store
            nursery.cancel_scope.cancel()
    finally:
        with trio.CancelScope(shield=True):
            await store.commit()
            await trio.to_thread.run_sync(database.connection.close)


@attrs.define(eq=False)
class _Batch:
    changes: dict[tuple[str, str], object | None] = attrs.Factory(dict)
    begun: trio.Event = attrs.Factory(trio.Event)
    wanted: trio.Event = attrs.Factory(trio.Event)
    done: trio.Event = attrs.Factory(trio.Event)
    error: str = ""


@attrs.define(eq=False)
class _SqliteStore:
    _database: "_Database"
    _next: _Batch = attrs.Factory(_Batch)
    _writing: _Batch | None = None
    trouble: str = ""
    _connection_user: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))

    async def load(self, kind: str, cls: type[T]) -> dict[str, T]:
        load = self._database.load
        return await trio.to_thread.run_sync(lambda: load(kind, cls), limiter=self._connection_user)

    def stage(self, kind: str, key: str, value: object | None) -> None:
        self._next.changes[kind, key] = value
        self._next.begun.set()

    async def flush(self) -> None:
        batch = self._next if self._next.changes else self._writing
        if batch is None:
            await trio.lowlevel.checkpoint()
            return
        batch.wanted.set()
        await batch.done.wait()
        if batch.error:
            raise StoreError(batch.error)

    async def write_forever(self) -> None:
        while True:
            if not self._next.changes:
                await self._next.begun.wait()
            with trio.move_on_after(RETRY_S if self.trouble else LINGER_S):
                await self._next.wanted.wait()
            with trio.CancelScope(shield=True):
                await self.commit()

    async def commit(self) -> None:
        batch, self._next = self._next, _Batch()
        self._writing = batch
        try:
            write = self._database.write
            await trio.to_thread.run_sync(write, batch.changes, limiter=self._connection_user)
        except sqlite3.Error as error:
            path = self._database.path
            batch.error = f"cannot save state in {path}: {error}. Make room on that disk."
            self._next.changes = batch.changes | self._next.changes
        if batch.error and not self.trouble:
            log.error(batch.error)
        elif self.trouble and not batch.error:
            log.info("state is being saved again")
        self.trouble = batch.error
        self._writing = None
        batch.done.set()


@attrs.frozen
class _Database:
    path: Path
    connection: sqlite3.Connection

    @classmethod
    def open(cls, path: Path) -> "_Database":
        try:
            # Jobs hold passwords. SQLite gives its other files the mode of this one.
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            connection = sqlite3.connect(path, check_same_thread=False)
            # With exclusive locking the write-ahead log needs no shared-memory file.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                connection.close()
                raise StoreError(
                    f"cannot open {path}: a newer corelet wrote it (format {version}; this one "
                    f"reads up to {FORMAT_VERSION}). Run that version, or use a new data directory."
                )
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA cache_size = -256")  # In KiB. Records are read only once.
            if version == 0:
                connection.executescript(f"""
                    BEGIN;
                    CREATE TABLE records (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key));
                    CREATE TABLE damaged (kind TEXT, key TEXT, value BLOB, reason TEXT);
                    PRAGMA user_version = {FORMAT_VERSION};
                    COMMIT;
                """)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(_unreadable(path, error)) from error
        return cls(path, connection)

    def load(self, kind: str, cls: type[T]) -> dict[str, T]:
        query = "SELECT key, CAST(value AS BLOB) FROM records WHERE kind = ? ORDER BY rowid"
        try:
            rows = self.connection.execute(query, (kind,)).fetchall()
        except sqlite3.Error as error:
            raise StoreError(_unreadable(self.path, error)) from error
        values = {}
        for key, text in rows:
            try:
                values[key] = from_plain(cls, json.loads(text))
            except Exception as error:
                log.error("set aside a damaged record", kind=kind, key=key, reason=str(error))
                self._set_aside(kind, key, text, str(error))
        return values

    def write(self, changes: Mapping[tuple[str, str], object | None]) -> None:
        upsert = (
            "INSERT INTO records VALUES (?, ?, ?) "
            "ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value"
        )
        with self.connection:
            for place, value in changes.items():
                if value is None:
                    self.connection.execute("DELETE FROM records WHERE kind = ? AND key = ?", place)
                else:
                    # Unlike faster codecs, this one keeps the bytes of a non-UTF-8 environment.
                    text = json.dumps(to_plain(value), separators=(",", ":"))
                    self.connection.execute(upsert, (*place, text))

    def _set_aside(self, kind: str, key: str, text: bytes, reason: str) -> None:
        # With no room to move it, the record stays, and is reported again at the next start.
        with contextlib.suppress(sqlite3.Error), self.connection:
            insert = "INSERT INTO damaged VALUES (?, ?, ?, ?)"
            self.connection.execute(insert, (kind, key, text, reason))
            self.connection.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))


def _unreadable(path: Path, error: Exception) -> str:
    return (
        f"cannot open the state in {path}: {error}. Check the disk and the file's permissions; "
        "if the file is damaged, put back a copy, or move it away to start with no jobs."
    )
