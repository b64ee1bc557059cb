"""Adds a job, or its next version, to a transaction."""

import attrs

from corelet.model import Job
from corelet.scheduler.decisions._updates import counts_of, with_counts
from corelet.scheduler.state._records import JobRecord, JobVersion, Submission
from corelet.scheduler.state._transaction import Transaction


def add_job(txn: Transaction, job: Job, submission: Submission | None, number: int = 0) -> str:
    """Add a job with its first version, which has that `number`, and give its uid."""
    record = JobRecord(
        uid=txn.new_id(),
        namespace=job.namespace,
        id=job.id,
        version=number,
        parent_id=job.parent_id,
        is_parent_checked=bool(job.parent_id),
    )
    uid = txn.jobs.add(record).uid
    first = JobVersion(uid=uid, number=number, generation=number, job=job, submission=submission)
    txn.versions.add(first)
    return uid


def add_version(txn: Transaction, uid: str, job: Job, submission: Submission | None) -> None:
    """Make `job` the current version, unless it equals that already."""
    if job != txn.current_version(uid).job:
        derive_version(txn, uid, job, submission, is_stable=False)


def derive_version(
    txn: Transaction, uid: str, job: Job, submission: Submission | None, *, is_stable: bool
) -> None:
    """Make `job` the current version. If it derives from a stable one, it is stable too."""
    old = txn.current_version(uid)
    number = old.number + 1
    generation = old.generation if with_counts(job, counts_of(old.job)) == old.job else number
    new = JobVersion(uid=uid, number=number, generation=generation, job=job, submission=submission)
    txn.versions.add(attrs.evolve(new, is_stable=is_stable))
    txn.jobs.update(uid, version=number)
