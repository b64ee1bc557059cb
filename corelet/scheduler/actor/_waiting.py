"""Chooses which waiting jobs are worth another evaluation when an allocation has freed its room.

An evaluation also renews the job's explanation of who holds the room, so all are tried while they
are few. Of many, those are passed over that are sure not to fit.
"""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from corelet.model import TaskGroup, TaskResources, usage_of
from corelet.placement import MIN_PRIORITY_DELTA
from corelet.scheduler.state._state import State

ALL_TRIED_UP_TO = 20


class _Amounts(NamedTuple):
    cores: int
    cpu_mhz: int
    memory_mb: int
    disk_mb: int


class _Needs(NamedTuple):
    groups: tuple[_Amounts, ...]  # The least for each that waits, unless a constraint rules it out.
    evicts_up_to: int | None = None  # The highest priority whose room it may take.


_UNKNOWN = _Needs((_Amounts(0, 0, 0, 0),))


@attrs.define(eq=False)
class WaitingJobs:
    _state: State
    _needs: dict[str, _Needs] = attrs.Factory(dict)  # By job.

    def forget(self, uids: Iterable[str]) -> None:
        """Call it for each job whose record or evaluations have changed."""
        for uid in uids:
            self._needs.pop(uid, None)

    def may_fit(self) -> set[str]:
        state = self._state
        if len(state.waiting) <= ALL_TRIED_UP_TO:
            return state.waiting
        for uid in state.waiting - self._needs.keys():
            self._needs[uid] = _needs_of(state, uid)
        priorities = {needs.evicts_up_to for needs in self._needs.values()}
        room = {priority: _room(state, priority) for priority in priorities}
        return {
            uid
            for uid, (groups, priority) in self._needs.items()
            for least in groups
            if all(map(operator.le, least, room[priority]))
        }


def _needs_of(state: State, uid: str) -> _Needs:
    job = state.view_job(state.jobs[uid]).version.job
    unplaced = {
        group: failed.refusal.kind
        for evaluation in state.evals.of(uid)
        if evaluation.status == "blocked"
        for group, failed in evaluation.unplaced.items()
    }
    # An update may count on the job's own room.
    if state.allocs.of(uid) or unplaced.keys() != state.jobs[uid].queued.keys():
        return _UNKNOWN
    groups = (group for group in job.task_groups if unplaced.get(group.name) == "exhausted")
    evicts = job.type in state.preemption.types
    return _Needs(tuple(map(_least, groups)), job.priority - MIN_PRIORITY_DELTA if evicts else None)


def _least(group: TaskGroup) -> _Amounts:
    resources = {
        task.name: TaskResources(
            cores=task.resources.cores,
            cpu_mhz=task.resources.cpu,
            memory_mb=task.resources.memory_mb,
        )
        for task in group.tasks
    }
    usage = usage_of(group, resources)
    return _Amounts(usage.cores, usage.cpu_mhz, usage.memory_mb, usage.disk_mb)


def _room(state: State, evicts_up_to: int | None) -> _Amounts:
    """What is free. A job that evicts also counts on those that are stopping."""
    node = state.node.node
    usages = [
        alloc.usage
        for alloc in state.live.values()
        if evicts_up_to is None
        or (alloc.job.priority > evicts_up_to and state.allocs[alloc.id].desired_status == "run")
    ]
    keeps_a_cpu = node.must_leave_a_cpu or any(usage.has_shared_task for usage in usages)
    left = (
        len(node.cpus) - keeps_a_cpu - sum(usage.cores for usage in usages),
        node.cpu_mhz - node.reserved_cpu_mhz - sum(usage.cpu_mhz for usage in usages),
        node.memory_mb - node.reserved_memory_mb - sum(usage.memory_mb for usage in usages),
        node.disk_mb - node.reserved_disk_mb - sum(usage.disk_mb for usage in usages),
    )
    return _Amounts(*(max(amount, 0) for amount in left))
