"""Jobs, their summaries and plans, and namespaces."""

from collections import Counter
from collections.abc import Iterable, Mapping

import attrs

from corelet.api.server._wire.common import Wire, indexes, timestamp
from corelet.api.server._wire.diffs import job_diff
from corelet.api.server._wire.evals import failed_groups
from corelet.api.server._wire.scaling import add_policy_records
from corelet.model import ClientStatus, Job, Node, job_to_wire
from corelet.scheduler import (
    AllocRecord,
    CommandResult,
    JobVersion,
    JobView,
    Namespace,
    ScalingEvent,
    Submission,
    VersionTag,
)


@attrs.frozen
class JobCounts:
    """What a job's summary counts."""

    allocs: Mapping[tuple[str, ClientStatus], int]  # By group and status.
    children: Mapping[str, int]  # By status.
    index: int


# Each action's counters in `Annotations`, and its name in a diff's `Updates`.
_PLANNED = {
    "ignore": (("Ignore",), "ignore"),
    "place": (("Place",), "create"),
    "await": (("Place",), "create"),
    "stop": (("Stop",), "destroy"),
    "update": (("InPlaceUpdate",), "in-place update"),
    "replace": (("DestructiveUpdate",), "create/destroy update"),
    "reschedule": (("Place", "RescheduleNow"), "create"),
    "reschedule-later": (("Ignore", "RescheduleLater"), "ignore"),
}
_ANNOTATIONS = (
    *("Canary", "DestructiveUpdate", "Disconnect", "Ignore", "InPlaceUpdate", "Migrate", "Place"),
    *("Preemptions", "Reconnect", "RescheduleLater", "RescheduleNow", "Stop"),
)


def job_in_full(view: JobView) -> Wire:
    wire, tag = job_to_wire(view.version.job), view.version.tag
    add_policy_records(wire, view)
    return (wire | _records(view)) | {
        "Version": view.version.number,
        "Stable": view.version.is_stable,
        "VersionTag": tag_to_wire(tag) if tag else None,
        "NomadTokenID": "",
        "DispatchIdempotencyToken": view.record.idempotency_token,
    }


def tag_to_wire(tag: VersionTag) -> Wire:
    return {"Name": tag.name, "Description": tag.description, "TaggedTime": tag.tag_time_ns}


def _records(view: JobView) -> Wire:
    return indexes(view.record) | {
        "Status": view.record.status,
        "StatusDescription": "",
        "JobModifyIndex": view.version.create_index,
        "SubmitTime": view.version.create_time_ns,
    }


def job_stub(view: JobView, summary: JobCounts, *, with_meta: bool) -> Wire:
    job = view.version.job
    stub = _records(view) | {
        "ID": job.id,
        "ParentID": job.parent_id,
        "Name": job.name,
        "Namespace": job.namespace,
        "Datacenters": job.datacenters,
        "NodePool": job.node_pool,
        "Multiregion": job.multiregion,
        "Type": job.type,
        "Priority": job.priority,
        "Periodic": job.periodic is not None,
        "ParameterizedJob": job.awaits_dispatch,
        "Stop": job.stop,
        "JobSummary": job_summary(view, summary),
    }
    return stub | {"Meta": job.meta} if with_meta and job.meta else stub


def job_actions(job: Job) -> list[Wire]:
    return [
        {
            "Name": action.name,
            "Command": action.command,
            "Args": action.args or None,
            "TaskName": task.name,
            "TaskGroupName": group.name,
        }
        for group in job.task_groups
        for task in group.tasks
        for action in task.actions
    ]


def job_summary(view: JobView, summary: JobCounts) -> Wire:
    counts = summary.allocs
    # A group that was removed from the job stays while its allocations are on record.
    groups = [*(group.name for group in view.version.job.task_groups), *(key[0] for key in counts)]

    def of(group: str) -> Wire:
        return {
            "Queued": view.record.queued.get(group, 0),
            "Starting": counts.get((group, "pending"), 0),
            "Running": counts.get((group, "running"), 0),
            "Complete": counts.get((group, "complete"), 0),
            "Failed": counts.get((group, "failed"), 0),
            "Lost": 0,
            "Unknown": 0,
        }

    return {
        "JobID": view.record.id,
        "Namespace": view.record.namespace,
        "Summary": {name: of(name) for name in dict.fromkeys(groups)},
        "Children": {
            status.title(): summary.children.get(status, 0)
            for status in ("pending", "running", "dead")
        },
        "CreateIndex": view.record.create_index,
        "ModifyIndex": summary.index,
    }


def scale_status(view: JobView, summary: JobCounts, allocs: Iterable[AllocRecord]) -> Wire:
    groups, counts = {}, summary.allocs
    verdicts = Counter((alloc.group, alloc.is_healthy) for alloc in allocs if alloc.is_live)
    for group in view.version.job.task_groups:
        running = counts.get((group.name, "running"), 0)
        events = [event for event in view.record.scaling_events if event.group == group.name]
        groups[group.name] = {
            "Desired": group.count,
            "Placed": running + counts.get((group.name, "pending"), 0),
            "Running": running,
            "Healthy": verdicts[group.name, True],
            "Unhealthy": verdicts[group.name, False],
            "Events": [_scaling_event(event) for event in events] or None,
        }
    return {
        "JobID": view.record.id,
        "Namespace": view.record.namespace,
        "JobCreateIndex": view.record.create_index,
        "JobModifyIndex": view.record.modify_index,
        "JobStopped": view.version.job.stop,
        "TaskGroups": groups,
    }


def _scaling_event(event: ScalingEvent) -> Wire:
    return {
        "Count": event.count,
        "PreviousCount": event.previous_count,
        "Message": event.message,
        "Error": event.is_error,
        "Meta": event.meta or None,
        "EvalID": event.eval_id or None,
        "Time": event.create_time_ns,
    }


def submission_to_wire(version: JobVersion, source: Submission) -> Wire:
    return {
        "JobID": version.job.id,
        "Namespace": version.job.namespace,
        "Version": version.number,
        "JobModifyIndex": version.create_index,
        "Source": source.source,
        "Format": source.format,
        "Variables": source.variables,
        "VariableFlags": source.variable_flags or None,
    }


def plan_to_wire(result: CommandResult, node: Node, *, with_diff: bool) -> Wire:
    annotations: dict[str, dict[str, int]] = {}
    updates: dict[str, Counter[str]] = {}
    for step in result.outcome.steps:
        if step.action in _PLANNED:
            counters, name = _PLANNED[step.action]
            if step.is_canary and step.action in ("place", "await", "replace"):
                counters, name = ("Canary",), "canary"
            for counter in counters:
                annotations.setdefault(step.group, dict.fromkeys(_ANNOTATIONS, 0))[counter] += 1
            updates.setdefault(step.group, Counter())[name] += 1
    victims = [
        {
            "ID": alloc.id,
            "Name": alloc.name,
            "Namespace": alloc.job.namespace,
            "JobID": alloc.job.id,
            "JobType": alloc.job.type,
            "TaskGroup": alloc.group_name,
            "NodeID": node.id,
        }
        for alloc in result.outcome.victims
    ]
    before = result.before.version if result.before else None
    old_job, old_index = (before.job, before.create_index) if before else (None, 0)
    return {
        "Annotations": {"DesiredTGUpdates": annotations, "PreemptedAllocs": victims or None},
        "Diff": job_diff(old_job, result.job, updates) if with_diff else None,
        "FailedTGAllocs": failed_groups(result.outcome.unplaced, node),
        "CreatedEvals": None,
        "NextPeriodicLaunch": timestamp(result.launch_time_ns or 0),
        "JobModifyIndex": old_index,
        "Index": old_index,
        "Warnings": "",
    }


def namespace_to_wire(namespace: Namespace) -> Wire:
    return indexes(namespace) | {
        "Name": namespace.name,
        "Description": namespace.description,
        "Meta": namespace.meta or None,
        "Quota": "",
        "Capabilities": None,
        "ConsulConfiguration": None,
        "NodePoolConfiguration": None,
        "VaultConfiguration": None,
    }
