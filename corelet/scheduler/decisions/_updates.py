"""Decides which changes to a job replace its allocations, and which apply in place."""

import attrs

from corelet.model import Consul, Job, Task, TaskGroup, resizes_live

# Every other field replaces the allocation, so a field that is added later is safe by default.
_BOTH = ("constraints", "affinities", "services", "restart_policy", "shutdown_delay_ns")
_IN_PLACE_FOR_GROUP = {
    *_BOTH,
    "count",
    "reschedule_policy",
    "update",
    "migrate",
    "spreads",
    "scaling",
}
_IN_PLACE_FOR_TASK = {*_BOTH, "kill_timeout_ns", "kill_signal", "scaling_policies", "actions"}


def needs_replacing(old: Job, new: Job, group_name: str) -> bool:
    return _replacing_fields(old, group_name) != _replacing_fields(new, group_name)


def task_needs_replacing(old: Task, new: Task, *, is_live: bool) -> bool:
    """`is_live` says that the task resizes live."""
    return _task_fields(old, is_live) != _task_fields(new, is_live)


def with_counts(job: Job, counts: dict[str, int]) -> Job:
    groups = (attrs.evolve(old, count=counts.get(old.name, old.count)) for old in job.task_groups)
    return attrs.evolve(job, task_groups=tuple(groups))


def counts_of(job: Job) -> dict[str, int]:
    return {group.name: group.count for group in job.task_groups}


def _replacing_fields(job: Job, group_name: str) -> object:
    group = next(group for group in job.task_groups if group.name == group_name)
    tasks = {
        task.name: _task_fields(task, resizes_live(job, group, task))
        | {"meta": {**job.meta, **group.meta, **task.meta}}
        for task in group.tasks
    }
    return _fields(group, _IN_PLACE_FOR_GROUP | {"meta"}) | {"tasks": tasks}


def _task_fields(task: Task, is_live: bool) -> dict[str, object]:
    fields = _fields(task, _IN_PLACE_FOR_TASK)
    if is_live:  # Any size will do, but no task moves between `share` and `reserve`.
        cores = min(task.resources.cores, 1)
        sizeless = attrs.evolve(task.resources, cores=cores, cpu=0, memory_mb=0, memory_max_mb=0)
        fields["resources"] = sizeless
    return fields


def _fields(block: Task | TaskGroup, left_out: set[str]) -> dict[str, object]:
    fields = attrs.asdict(block, recurse=False, filter=lambda field, _: field.name not in left_out)
    # An empty `consul` block asks for nothing new, Consul has only one namespace, and Vault's
    # policies have had no effect since tasks log in by their identity.
    fields["consul"] = attrs.evolve(block.consul or Consul(), namespace="")
    if isinstance(block, Task) and block.vault:
        fields["vault"] = attrs.evolve(block.vault, policies=())
    return fields
