"""Records the statuses that the runtime reports."""

from collections.abc import Iterable

import attrs

from corelet.model import AllocStatus, TaskEvent
from corelet.scheduler.state._transaction import Transaction
from corelet.terminal import well_formed


@attrs.frozen
class ChangedJobs:
    """The jobs of which an allocation has ended, been judged or resized, or taken a disk."""

    ended: set[str] = attrs.Factory(set)
    judged: set[str] = attrs.Factory(set)
    moved_disk: set[str] = attrs.Factory(set)
    resized: set[str] = attrs.Factory(set)


def take_statuses(txn: Transaction, statuses: Iterable[AllocStatus]) -> ChangedJobs:
    changed = ChangedJobs()
    for status in statuses:
        if status.alloc_id not in txn.state.live:
            continue
        old = txn.allocs[status.alloc_id]
        ended_at_ns = txn.now_ns if status.is_terminal else 0
        txn.allocs.update(old.id, status=cleaned(status), ended_at_ns=ended_at_ns)
        if status.is_terminal:
            changed.ended.add(old.uid)
        elif status.health != old.status.health:
            changed.judged.add(old.uid)
        if status.resizes_done != old.status.resizes_done:
            changed.resized.add(old.uid)
        if old.disk_from and status.took_over_disk and not old.status.took_over_disk:
            changed.moved_disk.add(old.uid)
    return changed


def cleaned(status: AllocStatus) -> AllocStatus:
    """Give the status with well-formed text, or the same object if it had no other."""
    tasks = {
        name: attrs.evolve(state, events=tuple(map(_cleaned_event, state.events)))
        for name, state in status.tasks.items()
    }
    return status if tasks == status.tasks else attrs.evolve(status, tasks=tasks)


def _cleaned_event(event: TaskEvent) -> TaskEvent:
    texts = (event.message, *event.details, *event.details.values())
    if all(well_formed(text) == text for text in texts):
        return event
    details = {well_formed(key): well_formed(text) for key, text in event.details.items()}
    return attrs.evolve(event, message=well_formed(event.message), details=details)
