"""What must happen for a job's allocations to be what the job asks for.

A group of count N has N slots. Allocations follow one another in a slot, and the next is placed
only when the last is over, so that its cores and ports are really free.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

import attrs

from corelet.model import TaskGroup
from corelet.scheduler._records import AllocRecord, JobVersion
from corelet.scheduler._rescheduling import reschedule_delay_ns
from corelet.scheduler._updates import needs_replacing

Action = Literal[
    "ignore",
    "place",
    "stop",
    "update",  # In place.
    "replace",  # Stop it now. Its slot is filled when it is over.
    "await",  # The slot's last allocation is still stopping.
    "reschedule",
    "reschedule-later",
    "retire",  # It is over, and its slot is gone.
]


@attrs.frozen
class Step:
    action: Action
    group: str
    index: int
    alloc: AllocRecord | None = None  # The slot's last.
    due_at_ns: int = 0


def reconcile(
    current: JobVersion,
    versions: Mapping[int, JobVersion],
    allocs: Iterable[AllocRecord],
    *,
    now_ns: int,
    suits_node: Callable[[TaskGroup], bool],
    force_reschedule: bool = False,
) -> Iterator[Step]:
    """`allocs` come oldest first. `suits_node` says whether a group's constraints hold."""
    job = current.job
    groups = {} if job.stop else {group.name: group for group in job.task_groups}
    last: dict[tuple[str, int], AllocRecord] = {}
    for alloc in allocs:
        if alloc.group in groups and alloc.index < groups[alloc.group].count:
            if not alloc.next_id:
                last[alloc.group, alloc.index] = alloc
        elif alloc.holds_slot and (alloc.is_live or not job.stop):
            yield Step("stop" if alloc.is_live else "retire", alloc.group, alloc.index, alloc)

    @functools.cache
    def can_update(version: int, name: str) -> bool:
        return not needs_replacing(versions[version].job, job, name) and suits_node(groups[name])

    def choose(group: TaskGroup, alloc: AllocRecord | None) -> tuple[Action, int]:
        if alloc is None:
            return "place", 0
        if alloc.desired_status != "run":
            return "await" if alloc.is_live else "place", 0
        if alloc.is_live:
            if alloc.version == current.number:
                return "ignore", 0
            return "update" if can_update(alloc.version, group.name) else "replace", 0
        if alloc.version < current.generation:
            return "place", 0
        if job.type == "batch" and alloc.status.client_status == "complete":
            return "ignore", 0
        if force_reschedule:
            return "reschedule", 0
        delay_ns = reschedule_delay_ns(group.reschedule_policy, alloc)
        if delay_ns is None:
            return "ignore", 0
        due_at_ns = alloc.ended_at_ns + delay_ns
        return "reschedule" if due_at_ns <= now_ns else "reschedule-later", due_at_ns

    for group in groups.values():
        for index in range(group.count):
            holder = last.get((group.name, index))
            action, due_at_ns = choose(group, holder)
            yield Step(action, group.name, index, holder, due_at_ns)
