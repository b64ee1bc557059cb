"""Chooses which waiting jobs are worth another evaluation when an allocation has freed its room.

An evaluation also renews the job's explanation of who holds the room, so all are tried while they
are few. Of many, those are passed over that are sure not to fit.
"""

from collections.abc import Iterable
from typing import NamedTuple

import attrs

from corelet.model import TaskGroup, TaskResources, usage_of
from corelet.scheduler.state._state import State

ALL_TRIED_UP_TO = 20


class _Amounts(NamedTuple):
    cores: int
    cpu_mhz: int
    memory_mb: int
    disk_mb: int


_NOTHING = _Amounts(0, 0, 0, 0)


@attrs.define(eq=False)
class WaitingJobs:
    _state: State
    # By job, the least that each of its waiting groups needs. None that a constraint rules out.
    _needs: dict[str, tuple[_Amounts, ...]] = attrs.Factory(dict)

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
        free = _free(state)
        fitting = {
            needs
            for needs in set(self._needs.values())
            if any(all(map(int.__le__, need, free)) for need in needs)
        }
        return {uid for uid, needs in self._needs.items() if needs in fitting} if fitting else set()


def _needs_of(state: State, uid: str) -> tuple[_Amounts, ...]:
    job = state.view_job(state.jobs[uid]).version.job
    unplaced = {
        group: failed.refusal.kind
        for evaluation in state.evals.of(uid)
        if evaluation.status == "blocked"
        for group, failed in evaluation.unplaced.items()
    }
    # An update may count on the job's own room, and a job that evicts on anybody's.
    is_simple = not (state.allocs.of(uid) or job.type in state.preemption.types)
    if not is_simple or unplaced.keys() != state.jobs[uid].queued.keys():
        return (_NOTHING,)
    return tuple(
        _least(group) for group in job.task_groups if unplaced.get(group.name) == "exhausted"
    )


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


def _free(state: State) -> _Amounts:
    node, usages = state.node.node, [alloc.usage for alloc in state.live.values()]
    keeps_a_cpu = node.must_leave_a_cpu or any(usage.has_shared_task for usage in usages)
    left = (
        len(node.cpus) - keeps_a_cpu - sum(usage.cores for usage in usages),
        node.cpu_mhz - node.reserved_cpu_mhz - sum(usage.cpu_mhz for usage in usages),
        node.memory_mb - node.reserved_memory_mb - sum(usage.memory_mb for usage in usages),
        node.disk_mb - node.reserved_disk_mb - sum(usage.disk_mb for usage in usages),
    )
    return _Amounts(*(max(amount, 0) for amount in left))
