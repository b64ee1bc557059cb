"""Garbage collection: drops the files and records that are no longer worth keeping.

A finished allocation first loses its files, and later its record. While its job exists, the
record of one that holds a slot is never dropped: it is the proof that the work was done.
Nor are the files of one that has a sticky disk which its slot may still need.
"""

from collections.abc import Iterable

import attrs

from corelet.scheduler._settings import SchedulerSettings
from corelet.scheduler.state._records import JobRecord
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes._deployments import last_stable
from corelet.scheduler.writes._sticky_disks import needed_disks


def collectable(txn: Transaction) -> list[str]:
    """The ids of the finished allocations whose files may go, in the order in which they ended."""
    ended = [txn.allocs[alloc_id] for alloc_id in txn.state.finished_with_files]
    needed: dict[str, set[str]] = {}  # By job. After an error, a job keeps all of its files.
    for uid in {alloc.uid for alloc in ended}:
        with txn.isolating(uid, "collecting"):
            needed[uid] = needed_disks(txn, uid)
    return [old.id for old in ended if old.uid in needed and old.id not in needed[old.uid]]


def collect_files(txn: Transaction, *, keep: int) -> None:
    """Drop the files of collectable allocations, except the `keep` that finished last."""
    if len(txn.state.finished_with_files) > keep:
        alloc_ids = collectable(txn)
        for alloc_id in alloc_ids[: max(len(alloc_ids) - keep, 0)]:
            txn.allocs.update(alloc_id, has_files=False)


def collect_oldest(txn: Transaction) -> None:
    for alloc_id in collectable(txn)[:1]:
        txn.allocs.update(alloc_id, has_files=False)


def collect_all(txn: Transaction, settings: SchedulerSettings) -> None:
    nothing = attrs.evolve(settings, gc_max_allocs=0, max_finished_allocs=0, max_dead_jobs=0)
    collect(txn, nothing, txn.state.jobs)


def collect(txn: Transaction, settings: SchedulerSettings, changed_jobs: Iterable[str]) -> None:
    changed = set(changed_jobs)
    collect_files(txn, keep=settings.gc_max_allocs)
    changed |= _trim_history(txn, settings)
    for uid in changed:
        if job := txn.jobs.get(uid):
            with txn.isolating(uid, "collecting"):
                _trim_job(txn, job, settings)


def _trim_history(txn: Transaction, settings: SchedulerSettings) -> set[str]:
    """Drop the oldest allocations and dead jobs. Gives the jobs that lost an allocation."""
    state, trimmed = txn.state, set()
    excess = len(state.allocs) - len(state.live) - settings.max_finished_allocs
    for alloc_id in state.allocs:
        if excess <= 0:
            break
        alloc = txn.allocs[alloc_id]
        if not (alloc.has_files or alloc.holds_slot):
            txn.allocs.delete(alloc_id)
            trimmed.add(alloc.uid)
            excess -= 1

    surplus = len(state.dead) - settings.max_dead_jobs
    for uid in state.dead:
        if surplus <= 0 and excess <= 0:
            break
        allocs = txn.allocs.of(uid)
        with txn.isolating(uid, "collecting"):
            if _is_done(txn, uid) and not any(alloc.has_files for alloc in allocs):
                _forget_job(txn, uid)
                surplus, excess = surplus - 1, excess - len(allocs)
    return trimmed


def _is_done(txn: Transaction, uid: str) -> bool:
    """Whether a dead job may go. A service stays until it is stopped, even if it has failed.

    A job with a tagged version stays until it is purged.
    """
    if txn.jobs[uid].is_purged:
        return True
    job = txn.current_version(uid).job
    return (job.stop or job.is_batch) and not any(old.tag for old in txn.versions.of(uid))


def _forget_job(txn: Transaction, uid: str) -> None:
    for table in (txn.allocs, txn.evals, txn.deployments, txn.versions, txn.jobs):
        for row in table.of(uid):
            table.delete(row.key)


def _trim_job(txn: Transaction, job: JobRecord, settings: SchedulerSettings) -> None:
    if job.is_purged:
        for alloc in txn.allocs.of(job.uid):
            if not alloc.is_live:
                txn.allocs.delete(alloc.id)
    versions = sorted(txn.versions.of(job.uid), key=lambda version: version.number)
    if job.is_purged or len(versions) > settings.max_versions:
        in_use = {alloc.version for alloc in txn.allocs.of(job.uid)}
        if not job.is_purged and (stable := last_stable(versions)):
            in_use.add(stable.number)
        for version in versions if job.is_purged else versions[: -settings.max_versions]:
            if version.number not in in_use and (job.is_purged or not version.tag):
                txn.versions.delete(version.key)
    for deployment in txn.deployments.of(job.uid)[: -settings.max_versions]:
        txn.deployments.delete(deployment.id)
    closed = [row for row in txn.evals.of(job.uid) if not row.is_open]
    closed.sort(key=lambda row: row.modify_index)
    for evaluation in closed[: -settings.max_evaluations]:
        txn.evals.delete(evaluation.id)
