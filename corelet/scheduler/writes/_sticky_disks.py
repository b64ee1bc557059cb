"""Finds the allocations that hold a slot's sticky disk, for its successor and for collection.

A slot has one disk. It passes from each allocation to the next, and a canary's slot has none.
One that is over before it has taken the disk leaves it where it was, so its successor looks there
too.
"""

from corelet.scheduler.decisions._reconcile import has_canary_slots
from corelet.scheduler.decisions._updates import counts_of
from corelet.scheduler.state._records import AllocRecord
from corelet.scheduler.state._transaction import Transaction


def disk_holders(txn: Transaction, last: AllocRecord) -> tuple[str, ...]:
    """The ids of those that may have the disk of the slot in which `last` is last, newest first."""
    ids = [last.id]
    if not last.status.took_over_disk:
        ids += last.with_job(txn.version_of(last).job).disk_sources
    return tuple(id_ for id_ in ids if (alloc := txn.allocs.get(id_)) and alloc.has_files)


def needed_disks(txn: Transaction, uid: str) -> set[str]:
    """The ids of the job's allocations whose files a slot may still need."""
    record = txn.jobs[uid]
    # A job that was launched or dispatched runs once, and its parent makes a new one each time.
    if record.is_purged or (record.parent_id and record.status == "dead"):
        return set()
    # An update that drops `sticky` may yet be reverted, so an allocation's own version counts too.
    groups = ((old.number, group) for old in txn.versions.of(uid) for group in old.job.task_groups)
    sticky = {(number, group.name) for number, group in groups if group.is_sticky}
    job = txn.current_version(uid).job
    counts, needed = counts_of(job), set[str]()
    for alloc in txn.allocs.of(uid) if sticky else ():
        is_extra = alloc.is_canary and has_canary_slots(job)
        has_slot = not is_extra and alloc.index < counts.get(alloc.group, 0)
        versions = {(alloc.version, alloc.group), (record.version, alloc.group)}
        if has_slot and not alloc.next_id and versions & sticky:
            needed.update(disk_holders(txn, alloc))
    return needed
