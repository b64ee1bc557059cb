"""Checks of a whole job: Nomad's, and those that keep names and variables safe to use."""

import re
from collections.abc import Sequence

from corelet.durations import format_duration
from corelet.model._job import Job, TaskGroup
from corelet.model._problem import Problem, quote, wire_name
from corelet.model._resources import Resources
from corelet.model._task import Action, Task
from corelet.model.validate._alignment import check_alignment, check_meta
from corelet.model.validate._checking import (
    Problems,
    at_most,
    check_each,
    check_signal,
    check_unique_names,
    in_range,
    under,
)
from corelet.model.validate._credentials import check_credentials
from corelet.model.validate._network import check_bandwidth, check_ports
from corelet.model.validate._policies import (
    DISTINCT_OPERANDS,
    check_affinity,
    check_constraint,
    check_launches,
    check_policies,
    check_spread,
    check_task_scaling,
)
from corelet.model.validate._services import check_services
from corelet.model.validate._templates import check_templates
from corelet.model.validate._texts import (
    MAX_NAME_BYTES,
    check_name_length,
    check_task_texts,
    check_text,
    check_variables,
)
from corelet.model.validate._volumes import check_volumes

MAX_COUNT = 10_000  # Allocations of one job, over all its groups.
MAX_GROUPS = 1_000
MAX_TASKS = 1_000  # In one group.
MAX_TASK_NAME_BYTES = 200  # A file name has 255, and a log's adds a suffix.
MAX_ACTIONS = 100  # In one task.
_ACTION_NAME = re.compile(r"\S{1,128}", re.ASCII)
_SIMPLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


def validate(job: Job) -> list[Problem]:
    return [*_check_job(job), *check_alignment(job)]


def _check_job(job: Job) -> Problems:
    if " " in job.id:
        yield Problem(("ID",), f"cannot use the job ID {quote(job.id)}: remove its spaces")
    if "\n" in job.id:  # No route could name the job, not even to stop it.
        yield Problem(("ID",), f"cannot use the job ID {quote(job.id)}: remove its line breaks")
    # A child's ID is its parent's with a suffix.
    most = MAX_NAME_BYTES * (3 if job.parent_id or job.dispatched else 1)
    yield from check_name_length(job, "id", "name", "parent_id", "region", most=most)
    yield from check_text(job, "id", "name", "parent_id", "region")
    for field in ("namespace", "node_pool"):
        if not _SIMPLE_NAME.fullmatch(name := getattr(job, field)):
            yield Problem(
                (wire_name(field),),
                f"cannot use the {field} {quote(name)}: use up to 128 letters, digits and dashes",
            )
    yield from in_range(job, "priority", 1, 100)
    if "" in job.datacenters:
        yield Problem(("Datacenters",), 'cannot use a blank datacenter: name one, or write "*"')
    if job.type in ("service", "system"):
        for field in ("periodic", "parameterized_job"):
            if getattr(job, field):
                message = f"cannot make a {job.type} job {field.removesuffix('_job')}"
                yield Problem((wire_name(field),), f'{message}: set type = "batch"')
    yield from check_launches(job)
    yield from _check_common(job)
    yield from check_each(check_spread, job.spreads, "Spreads")
    yield from _check_members(job.task_groups, "TaskGroups", "group", MAX_GROUPS)
    yield from check_each(lambda group: _check_group(group, job), job.task_groups, "TaskGroups")
    counts = [group.count for group in job.task_groups]
    if sum(counts) > MAX_COUNT:
        yield Problem(
            ("TaskGroups", counts.index(max(counts)), "Count"),
            f"cannot run {sum(counts)} allocations of one job: lower count to {MAX_COUNT} in all",
        )


def _check_common(block: Job | TaskGroup | Task) -> Problems:
    yield from under(check_variables(block.meta, "NOMAD_META_"), "Meta")
    yield from under(check_meta(block.meta), "Meta")
    yield from check_each(check_constraint, block.constraints, "Constraints")
    yield from check_each(check_affinity, block.affinities, "Affinities")


def _check_members(members: Sequence[TaskGroup | Task], key: str, noun: str, most: int) -> Problems:
    if not members:
        yield Problem((key,), f"cannot run with no {noun}: add a {noun} block")
    if len(members) > most:
        yield Problem((key, most), f"cannot have {len(members)} {noun}s: keep to {most}")
    yield from check_unique_names(members, key, f"{noun}s")


def _check_group(group: TaskGroup, job: Job) -> Problems:
    yield from check_name_length(group, "name")
    yield from check_text(group, "name")
    yield from in_range(group, "count", 0, 1 if job.type in ("system", "sysbatch") else None)
    if group.scaling and group.count >= 0:
        yield from in_range(group, "count", group.scaling.min, group.scaling.max)
    yield from in_range(group, "shutdown_delay_ns", 0)
    yield from under(in_range(group.ephemeral_disk, "size_mb", 10), "EphemeralDisk")
    yield from _check_common(group)
    yield from check_each(check_spread, group.spreads, "Spreads")
    yield from check_policies(group, job)
    yield from check_ports(group)
    yield from check_volumes(group)
    yield from check_services(None, group)
    yield from check_credentials(group)
    yield from check_each(check_bandwidth, group.networks, "Networks")

    # Nomad supplies the task of a Connect gateway.
    if group.tasks or not any(service.connect for service in group.services):
        yield from _check_members(group.tasks, "Tasks", "task", MAX_TASKS)
    if group.tasks and all(task.lifecycle for task in group.tasks):
        yield Problem(
            ("Tasks", 0, "Lifecycle"),
            f"cannot run group {quote(group.name)} with no main task: add one with no lifecycle",
        )
    for index in [index for index, task in enumerate(group.tasks) if task.leader][1:]:
        yield Problem(("Tasks", index, "Leader"), "cannot have two leaders in a group: keep one")
    yield from check_each(lambda task: _check_task(task, group), group.tasks, "Tasks")


def _check_task(task: Task, group: TaskGroup) -> Problems:
    if why := _why_not_a_directory(task.name):
        yield Problem(("Name",), f"cannot name a task {quote(task.name)}: {why}")
    yield from check_text(task, "user")
    yield from check_task_texts(task)
    yield from under(check_variables(task.env), "Env")
    yield from _check_common(task)
    yield from check_services(task, group)
    yield from check_templates(task)
    yield from check_credentials(task)
    yield from check_task_scaling(task)
    yield from at_most(MAX_ACTIONS, len(task.actions), "Actions")
    yield from check_unique_names(task.actions, "Actions")
    yield from check_each(_check_action, task.actions, "Actions")
    for index, constraint in enumerate(task.constraints):
        if constraint.operand in DISTINCT_OPERANDS:
            message = f"cannot use {constraint.operand} in a task: move it to the group"
            yield Problem(("Constraints", index, "Operand"), message)

    if task.kill_signal:
        yield from check_signal(task, "kill_signal")
    yield from in_range(task, "kill_timeout_ns", 0)
    yield from in_range(task, "shutdown_delay_ns", 0)
    if group.update and 0 < group.update.progress_deadline_ns < task.kill_timeout_ns:
        yield Problem(
            ("KillTimeout",),
            "cannot wait longer for a task to stop than an update's progress_deadline: "
            f"lower kill_timeout to {format_duration(group.update.progress_deadline_ns)}",
        )
    if task.restart_policy != group.restart_policy:
        # Nomad holds only a group's policy to its interval, and jobs rely on that.
        for field in ("attempts", "delay_ns", "interval_ns"):
            yield from under(in_range(task.restart_policy, field, 0), "RestartPolicy")
    yield from under(_check_resources(task.resources), "Resources")

    logs, disk_mb = task.log_config, group.ephemeral_disk.size_mb
    yield from under(in_range(logs, "max_files", 1), "LogConfig")
    yield from under(in_range(logs, "max_file_size_mb", 1), "LogConfig")
    if (logs_mb := logs.max_files * logs.max_file_size_mb) >= disk_mb:
        yield Problem(
            ("LogConfig",),
            f"cannot keep {logs_mb} MB of logs on an ephemeral disk of {disk_mb} MB: "
            f"lower max_files or max_file_size, or raise the disk's size above {logs_mb}",
        )


def _check_action(action: Action) -> Problems:
    if not _ACTION_NAME.fullmatch(action.name):
        fix = "use up to 128 characters, with no spaces"
        yield Problem(("Name",), f"cannot name an action {quote(action.name)}: {fix}")
    if not action.command:
        yield Problem(("Command",), f"cannot run the action {quote(action.name)}: set command")


def _why_not_a_directory(name: str) -> str | None:
    if name in (".", "..", "alloc"):
        return "its directory would not be its own; choose another name"
    if "/" in name or "\\" in name:
        return "the name becomes a directory; remove its slashes and backslashes"
    if len(name.encode()) > MAX_TASK_NAME_BYTES:
        return f"the name becomes part of file names; shorten it to {MAX_TASK_NAME_BYTES} bytes"
    return None


def _check_resources(resources: Resources) -> Problems:
    yield from check_each(check_bandwidth, resources.networks, "Networks")
    yield from in_range(resources, "cores", 0)
    if resources.cores > 0 and resources.cpu:
        yield Problem(("CPU",), "cannot ask for both cpu and cores: remove one of them")
    elif resources.cores == 0:
        yield from in_range(resources, "cpu", 1)
    yield from in_range(resources, "memory_mb", 10)
    if resources.memory_max_mb not in (0, -1):
        yield from in_range(resources, "memory_max_mb", resources.memory_mb)
    yield from in_range(resources, "secrets_mb", 0, max(resources.memory_mb, 0))
