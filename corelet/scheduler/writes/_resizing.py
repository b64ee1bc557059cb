"""Writes the new size of an allocation that is updated in place."""

import attrs

from corelet.model import Job
from corelet.placement import Refusal, changes_size, larger_of, resize
from corelet.scheduler.state._records import AllocRecord, allocated_to
from corelet.scheduler.state._state import as_granted
from corelet.scheduler.state._transaction import Transaction


def resize_in_place(txn: Transaction, record: AllocRecord, job: Job) -> Refusal | None:
    """Give the allocation the sizes in `job`, or say why they do not fit and write nothing."""
    old = record.with_job(txn.version_of(record).job)
    if not changes_size(old, job):
        return None
    others = [alloc for alloc in txn.live_allocs() if alloc.id != old.id]
    # Until the node is done, the cpus in the status may be those of any earlier size.
    new = resize(
        old if record.is_resizing else as_granted(old, record.status), job, txn.node, others
    )
    if isinstance(new, Refusal):
        return new
    held = txn.state.live.get(old.id, old).resources
    allocated = attrs.evolve(allocated_to(new), resizes=old.resizes + 1)
    txn.allocs.update(old.id, allocated=allocated, former_resources=held)
    txn.placed.append(attrs.evolve(new, resources=larger_of(new.resources, held)))
    return None
