"""Compares a job with its allocations, and gives the next step for each slot.

A group of count N has N slots. Allocations follow one another in a slot, and the next is placed
only when the last is over, so that its cores and ports are really free. Until they are promoted,
canaries have slots of their own beside those. A system job runs once on a node, so its canary
takes the slot of the allocation that it replaces.

A group's update is *held* while its deployment is paused, has failed or awaits promotion. Then
nothing more moves to the new version, and a slot that empties is filled with the one that it had.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal

import attrs

from corelet.model import Job, TaskGroup
from corelet.scheduler.decisions._rescheduling import reschedule_delay_ns
from corelet.scheduler.decisions._updates import needs_replacing
from corelet.scheduler.state._records import AllocRecord, Deployment, JobVersion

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
    """What is to happen in one slot."""

    action: Action
    group: str
    index: int
    alloc: AllocRecord | None = None  # The slot's last.
    due_at_ns: int = 0
    version: int = 0  # To place.
    is_canary: bool = False


def has_canary_slots(job: Job) -> bool:
    return job.type != "system"


def reconcile(
    current: JobVersion,
    versions: Mapping[int, JobVersion],
    allocs: Iterable[AllocRecord],
    deployment: Deployment | None,
    *,
    now_ns: int,
    suits_node: Callable[[TaskGroup], bool],
    force_reschedule: bool = False,
) -> Iterator[Step]:
    """Give a job's steps. `allocs` come oldest first, and `suits_node` checks constraints."""
    job = current.job
    groups = {} if job.stop or job.is_parent else {group.name: group for group in job.task_groups}
    slots = {(name, False): group.count for name, group in groups.items()}
    progress = deployment.groups if deployment and deployment.is_active else {}
    canaries = {name: group.canaries for name, group in progress.items() if group.awaits_promotion}
    if are_extra := has_canary_slots(job):
        slots |= {(name, True): count for name, count in canaries.items()}
    last: dict[tuple[str, bool, int], AllocRecord] = {}
    # A sticky group's canaries stop at promotion, and a replacement may need the room they have.
    canaries_stopping: set[str] = set()
    for alloc in allocs:
        is_member = deployment is not None and alloc.deployment_id == deployment.id
        if is_member and alloc.is_canary and alloc.is_live and not alloc.holds_slot:
            canaries_stopping.add(alloc.group)
        is_extra = alloc.is_canary and are_extra
        if alloc.index < slots.get((alloc.group, is_extra), 0):
            if not alloc.next_id:
                last[alloc.group, is_extra, alloc.index] = alloc
        elif alloc.holds_slot and (alloc.is_live or not job.stop):
            yield Step("stop" if alloc.is_live else "retire", alloc.group, alloc.index, alloc)

    @functools.cache
    def can_update(version: int, name: str) -> bool:
        return not needs_replacing(versions[version].job, job, name) and suits_node(groups[name])

    def choose(name: str, alloc: AllocRecord | None, is_held: bool) -> tuple[Action, int]:
        if alloc is None or (is_held and alloc.is_retired):
            return "ignore" if is_held else "place", 0
        if alloc.desired_status != "run":
            return "await" if alloc.is_live else "place", 0
        if alloc.is_live:
            if alloc.version == current.number:
                return "ignore", 0
            # Each version is tried on canaries of its own.
            if can_update(alloc.version, name) and not (alloc.is_canary and are_extra):
                return "ignore" if is_held and _has_failed(deployment) else "update", 0
            waits = name in canaries_stopping and groups[name].is_sticky
            return "ignore" if is_held or waits else "replace", 0
        if alloc.version < current.generation and not is_held:
            return "place", 0
        if job.is_batch and alloc.status.client_status == "complete":
            return "ignore", 0
        if force_reschedule:
            return "reschedule", 0
        delay_ns = reschedule_delay_ns(groups[name].reschedule_policy, alloc)
        is_given_up = alloc.version == current.number and alloc.is_healthy is False
        if delay_ns is None or (is_given_up and _has_failed(deployment)):
            return "ignore", 0
        due_at_ns = alloc.ended_at_ns + delay_ns
        return "reschedule" if due_at_ns <= now_ns else "reschedule-later", due_at_ns

    for (name, is_extra), count in slots.items():
        is_canary = is_extra if are_extra else name in canaries
        is_held = deployment is not None and deployment.holds(name, is_canary=is_canary)
        steps = []
        for index in range(count):
            holder = last.get((name, is_extra, index))
            action, due_at_ns = choose(name, holder, is_held)
            version = holder.version if holder and is_held else current.number
            is_trial = is_canary and (are_extra or version == current.number)
            steps.append(Step(action, name, index, holder, due_at_ns, version, is_trial))
        if deployment and name in deployment.groups and not is_extra:
            yield from _paced(steps, deployment.id, deployment.groups[name].policy.max_parallel)
        else:
            yield from steps


def _has_failed(deployment: Deployment | None) -> bool:
    return deployment is not None and deployment.status == "failed"


def _is_unhealthy(step: Step) -> bool:
    return step.alloc is not None and step.alloc.is_healthy is False


def _paced(steps: Sequence[Step], deployment_id: str, max_parallel: int) -> Iterator[Step]:
    """Put off replacements, so that at most `max_parallel` slots are not known to be healthy."""
    spare = max_parallel
    for step in steps:
        is_member = step.alloc is not None and step.alloc.deployment_id == deployment_id
        verdict = step.alloc.is_healthy if step.alloc and is_member else True
        if verdict is False:
            spare = 0
        elif verdict is None or step.action not in ("ignore", "replace"):
            spare -= 1
    # Replacing one that is unhealthy costs the job nothing, so those never wait.
    spare -= sum(step.action == "replace" and _is_unhealthy(step) for step in steps)
    for step in steps:
        if step.action == "replace" and not _is_unhealthy(step) and (spare := spare - 1) < 0:
            yield attrs.evolve(step, action="ignore")
        else:
            yield step
