"""Saves and restores a snapshot while the agent runs.

Every value is frozen, so a snapshot is taken between two awaits, and is of one moment. A restore
hands the store every change between two awaits, so they are one commit, and nobody sees any of them
before that is durable.
"""

import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import trio

from corelet.errors import ConflictError
from corelet.model import InvalidError, from_plain, quote, to_plain, validate
from corelet.scheduler.actor._scheduler import Scheduler
from corelet.scheduler.backup._archive import read_archive, write_archive
from corelet.scheduler.backup._contents import Contents, contents_of
from corelet.scheduler.backup._restoring import write_contents
from corelet.scheduler.state._records import Preemption
from corelet.scheduler.state._state import PREEMPTION
from corelet.store import Kind, Store

Records = Mapping[Kind[Any], Mapping[str, Any]]  # As they are in the store.

_JOBS_NAMED = 10


class Part(Protocol):
    """An owner of saved records that a snapshot holds."""

    def records(self) -> Records:
        """Give a copy of all its records, with an entry for each of its kinds."""

    def prepare(self, given: Records) -> Records:
        """Give what it would keep of a snapshot's records, or raise `ConflictError`."""

    def adopt(self, records: Records) -> None:
        """Go by these from now on. They are what `prepare` gave, and are durable."""


class Backup:
    """Both methods raise `ConflictError` to refuse."""

    def __init__(self, scheduler: Scheduler, store: Store, others: Sequence[Part] = ()) -> None:
        self._scheduler, self._store = scheduler, store
        own: list[Part] = [scheduler.variables, scheduler.node_meta, _Settings(scheduler)]
        self._parts = (*own, *others)

    async def save(self) -> bytes:
        state, now_ns = self._scheduler.state, time.time_ns()
        contents, name, records = contents_of(state), state.node.node.name, self._records()

        def encode() -> bytes:
            plain = {
                kind.name: {key: to_plain(value) for key, value in rows.items()}
                for kind, rows in records.items()
            }
            whole = attrs.evolve(contents, records=plain)
            return write_archive(whole, node_name=name, time_ns=now_ns)

        return await trio.to_thread.run_sync(encode)

    async def restore(self, data: bytes) -> None:
        _, contents = await trio.to_thread.run_sync(read_archive, data)
        given = await trio.to_thread.run_sync(_decode, contents, list(self._records()))
        await self._check_jobs(contents)
        await self._scheduler.rewrite(
            functools.partial(write_contents, contents=contents),
            functools.partial(self._commit_with, given),
        )

    def _records(self) -> Records:
        return {kind: rows for part in self._parts for kind, rows in part.records().items()}

    async def _check_jobs(self, contents: Contents) -> None:
        """Refuse a snapshot with a job that would start here, and that this host would refuse."""
        refusals = []
        for saved in contents.jobs:
            job = saved.job
            here = self._scheduler.state.find_job(job.namespace, job.id)
            if job.stop or (saved.is_dead and job.is_batch) or (here and here.version.job == job):
                continue
            try:
                if problems := await trio.to_thread.run_sync(validate, job):
                    raise InvalidError(problems)
                await self._scheduler.check_host(attrs.evolve(job, dispatched=False, payload=""))
            except InvalidError as error:
                refusals.append(f"{quote(job.id)}: {error.problems[0].message}")
        if refusals:
            raise ConflictError(
                f"cannot restore the snapshot, as this agent would refuse {len(refusals)} of its "
                "jobs. Configure it as the other was.\n" + "\n".join(refusals[:_JOBS_NAMED])
            )

    async def _commit_with(self, given: Records, commit: Callable[[], Awaitable[None]]) -> None:
        async with self._scheduler.variables.write_lock:
            prepared = [part.prepare(given) for part in self._parts]
            new = {kind: rows for records in prepared for kind, rows in records.items()}
            try:
                self._stage(self._records(), new)
                await commit()
            except Exception:
                self._stage(new, self._records())
                raise
            self._stage(self._records(), new)  # Others may have written during the commit.
            for part, records in zip(self._parts, prepared, strict=True):
                part.adopt(records)

    def _stage(self, old: Records, new: Records) -> None:
        for kind, rows in new.items():
            for key in old[kind].keys() | rows.keys():
                if old[kind].get(key) != rows.get(key):
                    self._store.stage(kind, key, rows.get(key))


def _decode(contents: Contents, kinds: Sequence[Kind[Any]]) -> Records:
    fix = "that this release does not know. Use a newer corelet."
    if unknown := contents.records.keys() - {kind.name for kind in kinds}:
        raise ConflictError(f"cannot restore records of the kind {quote(min(unknown))}, one {fix}")
    records = {}
    for kind in kinds:
        rows = contents.records.get(kind.name, {})
        try:
            records[kind] = {key: from_plain(kind.cls, plain) for key, plain in rows.items()}
        except ValueError:  # Its text may quote a secret.
            raise ConflictError(f"cannot restore a {kind.name} record in a form {fix}") from None
    return records


@attrs.frozen
class _Settings:
    """The scheduler's settings, if the API has changed them from the configuration's."""

    _scheduler: Scheduler

    def records(self) -> Records:
        preemption = self._scheduler.state.preemption
        return {PREEMPTION: {PREEMPTION.name: preemption} if preemption.modify_index > 1 else {}}

    def prepare(self, given: Records) -> Records:
        return {PREEMPTION: given[PREEMPTION]}

    def adopt(self, records: Records) -> None:
        default = Preemption(types=self._scheduler.settings.preempting)
        self._scheduler.state.preemption = records[PREEMPTION].get(PREEMPTION.name, default)
