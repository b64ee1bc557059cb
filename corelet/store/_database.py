"""Values to and from the tables. `encode` runs on the event loop, and the rest in one thread.

A record that cannot be read is one of two things. If it fails authentication, or was written with
our own schema, it is damaged, and is set aside. If it is authentic and has another schema, another
release wrote it, and to go on without it would lose data.
"""

import contextlib
import json
import sqlite3
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import attrs
import structlog

from corelet.model import Job, PlainWithJobIds, from_plain, to_plain
from corelet.store._schema import schema_id
from corelet.store._tables import Record, Tables
from corelet.store._wal import transaction

T = TypeVar("T")

Kinds = Callable[[str], type | None]  # The class of a kind's values, or None for an unknown kind.

# Unlike faster codecs, this one keeps the bytes of a non-UTF-8 environment.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)

log = structlog.get_logger()


class StoreError(Exception):
    """The state cannot be read or written."""


class _DamagedError(Exception):
    """A record is damaged. The message is saved in clear, so it quotes nothing of it."""


@attrs.frozen
class Change:
    schema: str
    text: bytes
    jobs: Mapping[str, Job]  # By id.


class Database:
    """Encodes and decodes values, and keeps one copy of each job."""

    def __init__(self, path: Path, tables: Tables) -> None:
        self.path, self._tables = path, tables
        self._plain = PlainWithJobIds(self._id_of, self._job_of)
        self._jobs = weakref.WeakValueDictionary[str, Job]()  # So that readers share one copy.
        self._job_ids: dict[int, str] = {}  # By identity, for as long as each job lives.
        self._jobs_met: dict[str, Job] = {}  # In the value that is being encoded.
        self._to_mend: dict[str, bytes | None] = {}  # The text of each damaged job, unless lost.

    @property
    def connection(self) -> sqlite3.Connection:
        return self._tables.connection

    def encode(self, value: object) -> Change:
        try:
            text = to_json(self._plain.to_plain(value))
            return Change(schema_id(type(value)), text, self._jobs_met)
        finally:
            self._jobs_met = {}

    def write(self, changes: Mapping[tuple[str, str], Change | None]) -> None:
        if not changes:
            return
        tables, used_before = self._tables, set[str]()
        with transaction(self.connection):
            for (kind, key), change in changes.items():
                if change is None:
                    used_before |= tables.delete(kind, key)
                    continue
                for job_id, job in change.jobs.items():
                    if not tables.has_job(job_id):
                        tables.put_job(job_id, to_json(to_plain(job)))
                used_before |= tables.put(kind, key, change.schema, change.text, change.jobs)
            tables.drop_unused_jobs(used_before)

    def load(self, kind: str, cls: type[T]) -> dict[str, T]:
        values, damaged = {}, {}
        try:
            for record in self._tables.records(kind):
                try:
                    values[record.key] = self._decode(kind, record, cls)
                except _DamagedError as error:
                    damaged[record.key] = str(error)
                    reason = str(error.__cause__ or error)
                    log.error(
                        "set aside a damaged record", kind=kind, key=record.key, reason=reason
                    )
        except sqlite3.Error as error:
            raise unreadable(self.path, error) from error
        if damaged or self._to_mend:
            self._mend(kind, damaged)
        return values

    def check_readable(self, kinds: Kinds) -> None:
        """Raises `StoreError` if `load` would, or if a kind is unknown. Writes nothing."""
        for kind in self._tables.kinds():
            if (cls := kinds(kind)) is None:
                if any(record.text is not None for record in self._tables.records(kind)):
                    raise from_newer_release(self.path, f"it has records of the kind {kind!a}")
                continue
            for record in self._tables.records(kind, other_than=("", schema_id(cls))):
                with contextlib.suppress(_DamagedError):
                    self._decode(kind, record, cls)

    def _decode(self, kind: str, record: Record, cls: type[T]) -> T:
        if record.text is None:
            raise _DamagedError("it fails authentication")
        try:
            return self._plain.from_plain(cls, json.loads(record.text))
        except (ValueError, RecursionError) as error:
            for job_id in self._tables.jobs_of(kind, record.key):
                if self._tables.job(job_id)[0] is None:
                    raise _DamagedError("its job is damaged") from None
            if record.schema in ("", schema_id(cls)):
                raise _DamagedError("it does not fit its schema") from error
            what = f"its {kind} record {record.key!a}: {error}"
            raise from_newer_release(self.path, what) from error

    def _mend(self, kind: str, damaged: Mapping[str, str]) -> None:
        # With no room for this, the damage stays, and is reported again at the next start.
        with contextlib.suppress(sqlite3.Error), transaction(self.connection):
            for job_id, text in self._to_mend.items():
                if text is None:
                    self._tables.set_job_aside(job_id, "too few pieces are sound")
                else:
                    log.warning("mended a damaged copy of a job", id=job_id)
                    self._tables.put_job(job_id, text)
            for key, reason in damaged.items():
                self._tables.set_aside(kind, key, reason)
        self._to_mend.clear()

    def _id_of(self, job: Job) -> str:
        if (job_id := self._job_ids.get(id(job))) is None:
            job_id = self._tables.key.digest(to_json(to_plain(job)))
            self._remember(job, job_id)
        self._jobs_met[job_id] = job
        return job_id

    def _job_of(self, job_id: str) -> Job:
        if (job := self._jobs.get(job_id)) is None:
            text, is_sound = self._tables.job(job_id)
            if not is_sound:
                self._to_mend[job_id] = text
            if text is None:
                raise ValueError("its job is damaged")
            job = self._jobs[job_id] = from_plain(Job, json.loads(text))
            self._remember(job, job_id)
        return job

    def _remember(self, job: Job, job_id: str) -> None:
        self._job_ids[id(job)] = job_id
        weakref.finalize(job, self._job_ids.pop, id(job), None)


def to_json(plain: object) -> bytes:
    return _ENCODER.encode(plain).encode()


def from_newer_release(path: Path, evidence: str) -> StoreError:
    return StoreError(
        f"cannot open {path}: a newer corelet wrote it ({evidence}). Nothing was changed. "
        "Run that version, or use a new data directory."
    )


def unreadable(path: Path, error: Exception) -> StoreError:
    return StoreError(
        f"cannot open the state in {path}: {error}. Check the disk and the file's permissions; "
        "if the file is damaged, put back a copy, or move it away to start with no jobs."
    )
