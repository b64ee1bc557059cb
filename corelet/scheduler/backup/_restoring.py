"""Writes a snapshot's jobs, namespaces and pools into a transaction, in place of the present ones.

A job that is here already keeps its allocations and its own history. If the snapshot's differs,
that becomes its next version, as after a revert.
"""

from typing import Any

import attrs

from corelet.errors import ConflictError
from corelet.model import AllocatedResources, AllocStatus, TaskResources, quote
from corelet.scheduler.backup._contents import Contents, FinishedSlot, SavedJob
from corelet.scheduler.state._node_records import BUILT_IN_POOLS
from corelet.scheduler.state._records import AllocRecord, JobRecord, version_key
from corelet.scheduler.state._state import JobView
from corelet.scheduler.state._transaction import TableTransaction, Transaction
from corelet.scheduler.writes._evaluate import evaluate_jobs
from corelet.scheduler.writes._requests import kind_of, stop_job
from corelet.scheduler.writes._versions import add_version


def write_contents(txn: Transaction, contents: Contents) -> None:
    _replace_rows(txn.namespaces, contents.namespaces, kept=())
    _replace_rows(txn.node_pools, contents.node_pools, kept=(*BUILT_IN_POOLS, txn.node.node_pool))
    wanted, uids = {(saved.job.namespace, saved.job.id): saved for saved in contents.jobs}, []
    for view in txn.state.list_jobs():
        name = view.record.namespace, view.record.id
        if (saved := wanted.get(name)) and _can_update(view, saved):
            del wanted[name]
            _update(txn, view, saved)
            uids.append(view.record.uid)
        else:
            stop_job(txn, *name, purge=True, no_delay=False)
    uids += [_add(txn, saved) for saved in wanted.values()]
    evaluate_jobs(txn, uids)
    if faulted := txn.faulted.intersection(uids):
        raise ConflictError(
            f"cannot restore the job {quote(txn.jobs[faulted.pop()].id)}, so nothing has changed. "
            "The agent's log has the details."
        )


def _replace_rows(
    table: TableTransaction[Any], rows: tuple[Any, ...], kept: tuple[str, ...]
) -> None:
    for name in table.base.keys() - {row.name for row in rows} - set(kept):
        table.delete(name)
    for row in rows:
        if table.get(row.name):
            table.update(row.name, description=row.description, meta=row.meta)
        else:
            table.add(row)


def _can_update(view: JobView, saved: SavedJob) -> bool:
    """Whether a new version will do. One would repeat the work that the snapshot has finished."""
    job = view.version.job
    is_alike = (kind_of(job), job.parent_id) == (kind_of(saved.job), saved.job.parent_id)
    return job == saved.job or (is_alike and not saved.finished)


def _update(txn: Transaction, view: JobView, saved: SavedJob) -> None:
    uid = view.record.uid
    add_version(txn, uid, saved.job, saved.versions[-1].submission)
    names = {version.tag.name for version in txn.versions.of(uid) if version.tag}
    for old in saved.versions:
        own = txn.versions.get(version_key(uid, old.number))
        if old.tag and old.tag.name not in names and own and own.job == old.job and not own.tag:
            txn.versions.update(own.key, tag=old.tag)


def _add(txn: Transaction, saved: SavedJob) -> str:
    job = saved.job
    record = JobRecord(
        uid=txn.new_id(),
        namespace=job.namespace,
        id=job.id,
        version=saved.versions[-1].number,
        parent_id=job.parent_id,
        is_parent_checked=bool(job.parent_id),
        idempotency_token=saved.idempotency_token,
        scaling_events=saved.scaling_events,
    )
    uid = txn.jobs.add(record).uid
    for version in saved.versions:
        added = txn.versions.add(attrs.evolve(version, uid=uid))
        txn.versions.update(added.key, create_time_ns=version.create_time_ns)
    for slot in saved.finished:
        txn.allocs.add(_finished(txn, uid, slot))
    return uid


def _finished(txn: Transaction, uid: str, slot: FinishedSlot) -> AllocRecord:
    job, alloc_id = txn.versions[version_key(uid, slot.version)].job, txn.new_id()
    group = next(group for group in job.task_groups if group.name == slot.group)
    resources = {task.name: TaskResources(cpu_mhz=0, memory_mb=0) for task in group.tasks}
    return AllocRecord(
        uid=uid,
        id=alloc_id,
        version=slot.version,
        group=slot.group,
        index=slot.index,
        allocated=AllocatedResources(resources=resources),
        status=AllocStatus(
            alloc_id=alloc_id, client_status="complete" if slot.status == "complete" else "failed"
        ),
        desired_description="alloc had finished when the snapshot was saved",
        reschedules=slot.reschedules,
        ended_at_ns=slot.ended_at_ns,
        has_files=False,
    )
