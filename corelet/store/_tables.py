"""The tables of format 2, as encrypted bytes. Everything here blocks.

A job is saved once, under a digest of its text, and is deleted with the last record that uses it.
As many records rest on it, it is cut into pieces with one more for parity, and so survives the
loss of any one row.
"""

import functools
import operator
import sqlite3
import zlib
from collections.abc import Collection, Iterator, Sequence

import attrs

from corelet.store._key import Key

FORMAT_VERSION = 2
_DATA_PIECES = 4
_CREATE = f"""
    CREATE TABLE records (kind TEXT, key TEXT, schema TEXT, value BLOB, PRIMARY KEY (kind, key));
    CREATE TABLE jobs (id TEXT, piece INTEGER, value BLOB, PRIMARY KEY (id, piece));
    CREATE TABLE job_uses (kind TEXT, key TEXT, job TEXT, PRIMARY KEY (kind, key, job))
        WITHOUT ROWID;
    CREATE INDEX job_uses_by_job ON job_uses (job);
    CREATE TABLE damaged (kind TEXT, key TEXT, schema TEXT, value BLOB, reason TEXT);
    CREATE TABLE key_check (value BLOB);
    PRAGMA user_version = {FORMAT_VERSION};
"""


@attrs.frozen
class Record:
    key: str
    schema: str  # The `schema_id` of the class that wrote it. Empty if it is from format 1.
    text: bytes | None  # None if it is damaged.


@attrs.frozen
class Tables:
    """Reads and writes the rows of one file. The caller makes the transactions."""

    connection: sqlite3.Connection
    key: Key
    _has_uses: dict[str, bool] = attrs.Factory(dict)  # By kind. Most never hold a job.

    def create(self) -> None:
        self.connection.executescript(_CREATE)
        check = self.key.encrypt(b"", "key_check")
        self.connection.execute("INSERT INTO key_check VALUES (?)", (check,))

    def is_key_right(self) -> bool:
        """Whether the key fits. Any record proves it, so a damaged check is no wrong key."""
        checks = self.connection.execute("SELECT value FROM key_check").fetchall()
        return any(self.key.decrypt(check, "key_check") is not None for (check,) in checks) or any(
            record.text is not None for kind in self.kinds() for record in self.records(kind)
        )

    def kinds(self) -> list[str]:
        return [kind for (kind,) in self.connection.execute("SELECT DISTINCT kind FROM records")]

    def records(self, kind: str, *, other_than: Sequence[str] = ()) -> Iterator[Record]:
        """Give a kind's records, oldest first, without those whose schema is in `other_than`."""
        query = (
            "SELECT key, schema, value FROM records WHERE kind = ? "
            f"AND schema NOT IN ({', '.join('?' * len(other_than))}) ORDER BY rowid"
        )
        for key, schema, value in self.connection.execute(query, (kind, *other_than)).fetchall():
            yield Record(key, schema, self.key.decrypt(value, "record", kind, key, schema))

    def put(self, kind: str, key: str, schema: str, text: bytes, jobs: Collection[str]) -> set[str]:
        """Save a record. Gives the jobs that it used before, for `drop_unused_jobs`."""
        self.connection.execute(
            "INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT (kind, key) "
            "DO UPDATE SET schema = excluded.schema, value = excluded.value",
            (kind, key, schema, self.key.encrypt(text, "record", kind, key, schema)),
        )
        return self._set_uses(kind, key, jobs)

    def delete(self, kind: str, key: str) -> set[str]:
        """Delete a record. Gives the jobs that it used, for `drop_unused_jobs`."""
        self.connection.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
        return self._set_uses(kind, key, ())

    def set_aside(self, kind: str, key: str, reason: str) -> None:
        self.connection.execute(
            "INSERT INTO damaged SELECT *, ? FROM records WHERE kind = ? AND key = ?",
            (reason, kind, key),
        )
        self.drop_unused_jobs(self.delete(kind, key))

    def jobs_of(self, kind: str, key: str) -> set[str]:
        query = "SELECT job FROM job_uses WHERE kind = ? AND key = ?"
        return {job_id for (job_id,) in self.connection.execute(query, (kind, key))}

    def has_job(self, job_id: str) -> bool:
        query = "SELECT 1 FROM jobs WHERE id = ?"
        return self.connection.execute(query, (job_id,)).fetchone() is not None

    def put_job(self, job_id: str, text: bytes) -> None:
        packed = zlib.compress(text, level=1)
        size = -(-len(packed) // _DATA_PIECES)
        packed = packed.ljust(size * _DATA_PIECES, b"\0")
        pieces = [packed[start : start + size] for start in range(0, len(packed), size)]
        self.connection.execute("DELETE FROM jobs WHERE id = ?", (job_id,))
        for number, piece in enumerate([*pieces, _parity(pieces)]):
            value = self.key.encrypt(piece, "job", job_id, number)
            self.connection.execute("INSERT INTO jobs VALUES (?, ?, ?)", (job_id, number, value))

    def job(self, job_id: str) -> tuple[bytes | None, bool]:
        """Give a job's text, or None if it is lost, and whether every piece is sound."""
        query = "SELECT piece, value FROM jobs WHERE id = ?"
        stored = dict(self.connection.execute(query, (job_id,)))
        pieces = [
            self.key.decrypt(stored.get(number, b""), "job", job_id, number)
            for number in range(_DATA_PIECES + 1)
        ]
        sound = [piece for piece in pieces if piece is not None]
        if len(sound) < _DATA_PIECES:
            return None, False
        packed = b"".join(piece or _parity(sound) for piece in pieces[:_DATA_PIECES])
        # Unlike `zlib.decompress`, this is documented to stop before the padding.
        return zlib.decompressobj().decompress(packed), len(sound) == len(pieces)

    def set_job_aside(self, job_id: str, reason: str) -> None:
        self.connection.execute(
            "INSERT INTO damaged SELECT 'job-piece', id || '/' || piece, '', value, ? "
            "FROM jobs WHERE id = ?",
            (reason, job_id),
        )
        self.connection.execute("DELETE FROM jobs WHERE id = ?", (job_id,))

    def drop_unused_jobs(self, job_ids: Collection[str]) -> None:
        self.connection.executemany(
            "DELETE FROM jobs WHERE id = :id "
            "AND NOT EXISTS (SELECT 1 FROM job_uses WHERE job = :id)",
            [{"id": job_id} for job_id in job_ids],
        )

    def _set_uses(self, kind: str, key: str, jobs: Collection[str]) -> set[str]:
        if jobs:
            self._has_uses[kind] = True
        elif kind not in self._has_uses:
            found = self.connection.execute(
                "SELECT 1 FROM job_uses WHERE kind = ? LIMIT 1", (kind,)
            )
            self._has_uses[kind] = found.fetchone() is not None
        if not self._has_uses[kind]:
            return set()
        if (before := self.jobs_of(kind, key)) != set(jobs):
            self.connection.execute("DELETE FROM job_uses WHERE kind = ? AND key = ?", (kind, key))
            uses = [(kind, key, job) for job in jobs]
            self.connection.executemany("INSERT INTO job_uses VALUES (?, ?, ?)", uses)
        return before


def _parity(pieces: Sequence[bytes]) -> bytes:
    bits = functools.reduce(operator.xor, map(int.from_bytes, pieces))
    return bits.to_bytes(len(pieces[0]))
