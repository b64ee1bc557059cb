"""Writes transactions to the store, and restores the state from it."""

from collections.abc import Mapping
from typing import Any

import attrs
import structlog

from corelet.model import Allocation
from corelet.runtime import ALLOCS
from corelet.scheduler.state._records import (
    DEFAULT_NAMESPACE,
    AllocRecord,
    JobRecord,
    JobVersion,
    Namespace,
    version_key,
)
from corelet.scheduler.state._state import State, Table
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes._statuses import cleaned
from corelet.store import Kind, Store

# Statuses are shown before they are durable, so a crash can lose indexes that callers have seen.
_INDEXES_SKIPPED_AT_RESTART = 1000

log = structlog.get_logger()


@attrs.frozen
class _LastIndex:
    index: int


_INDEX_KIND = Kind("scheduler", _LastIndex)


def stage(store: Store, txn: Transaction) -> None:
    """Hand the store all of a transaction, or none of it."""
    store.stage(_INDEX_KIND, "index", _LastIndex(txn.index))
    try:
        for table, old, new in txn.changes():
            store.stage(table.kind, (new or old).key, new)
    except Exception:
        unstage(store, txn)
        raise


def unstage(store: Store, txn: Transaction) -> None:
    """Take back a transaction, or the store would write it once the disk has room."""
    for table, old, new in txn.changes():
        store.stage(table.kind, (new or old).key, old)


async def restore(store: Store, state: State) -> None:
    """Fill an empty state. A damaged record is rebuilt from the others where possible."""
    tables: list[Table[Any]] = [state.namespaces, state.versions, state.jobs]
    tables += [state.allocs, state.evals, state.deployments, state.node_pools, state.maintenance]
    saved = [await store.load(table.kind) for table in tables]
    repaired = [dict(rows) for rows in saved]
    namespaces, versions, jobs, allocs, evals, deployments, _, maintenance = repaired

    if any(version_key(alloc.uid, alloc.version) not in versions for alloc in allocs.values()):
        _recover_versions(versions, allocs, await store.load(ALLOCS))
    _recover_jobs(jobs, versions)
    for name in {DEFAULT_NAMESPACE.name, *(j.namespace for j in jobs.values() if not j.is_purged)}:
        rebuilt = DEFAULT_NAMESPACE if name == DEFAULT_NAMESPACE.name else Namespace(name=name)
        namespaces.setdefault(name, attrs.evolve(rebuilt, create_index=1, modify_index=1))
    for key, alloc in list(allocs.items()):
        if version_key(alloc.uid, alloc.version) not in versions:
            del allocs[key]
        elif (status := cleaned(alloc.status)) is not alloc.status:
            allocs[key] = attrs.evolve(alloc, status=status)
    for key in [key for key, evaluation in evals.items() if evaluation.uid not in jobs]:
        del evals[key]
    for key, deployment in list(deployments.items()):
        if deployment.uid not in jobs or jobs[deployment.uid].is_purged:
            del deployments[key]

    indexes = [last.index for last in (await store.load(_INDEX_KIND)).values()]
    indexes += [row.modify_index for rows in saved for row in rows.values()]
    if max(indexes, default=0) > state.index:
        state.index = max(indexes) + _INDEXES_SKIPPED_AT_RESTART
        state.node = attrs.evolve(state.node, modify_index=state.index)
    for row in maintenance.values():
        state.node = attrs.evolve(state.node, maintenance=row)
    for table, before, rows in zip(tables, saved, repaired, strict=True):
        table.index = state.index
        for row in sorted(rows.values(), key=lambda row: row.create_index):
            state.replace(table, None, row)
        for key in before.keys() | rows.keys():
            if before.get(key) is not rows.get(key):
                store.stage(table.kind, key, rows.get(key))
    by_end = sorted(state.finished_with_files, key=lambda key: state.allocs[key].ended_at_ns)
    state.finished_with_files = dict.fromkeys(by_end)
    state.dead = dict.fromkeys(sorted(state.dead, key=lambda uid: state.jobs[uid].modify_index))


def _recover_versions(
    versions: dict[str, JobVersion],
    allocs: Mapping[str, AllocRecord],
    running: Mapping[str, Allocation],
) -> None:
    """Rebuild lost versions from the runtime's own copy of each job that it runs."""
    for alloc in allocs.values():
        key = version_key(alloc.uid, alloc.version)
        if key not in versions and alloc.id in running:
            versions[key] = JobVersion(
                uid=alloc.uid,
                number=alloc.version,
                generation=0,  # If in doubt, finished work stays finished.
                job=running[alloc.id].job,
                create_index=alloc.modify_index,
                modify_index=alloc.modify_index,
                create_time_ns=alloc.create_time_ns,
            )


def _recover_jobs(jobs: dict[str, JobRecord], versions: Mapping[str, JobVersion]) -> None:
    for uid, job in jobs.items():
        if not job.is_purged and version_key(uid, job.version) not in versions:
            # An older version may be one that was stopped for good reason.
            log.error("lost a job with its damaged record; submit it again", job_id=job.id)
            jobs[uid] = attrs.evolve(job, is_purged=True, status="dead", queued={}, wake_at_ns=None)
    taken = {(job.namespace, job.id) for job in jobs.values() if not job.is_purged}
    for version in sorted(versions.values(), key=lambda version: -version.create_index):
        if version.uid not in jobs:
            name = version.job.namespace, version.job.id
            jobs[version.uid] = JobRecord(
                uid=version.uid,
                namespace=version.job.namespace,
                id=version.job.id,
                parent_id=version.job.parent_id,
                version=version.number,
                status="dead" if name in taken else "pending",
                is_purged=name in taken,
                create_index=version.create_index,
                modify_index=version.create_index,
            )
            taken.add(name)
