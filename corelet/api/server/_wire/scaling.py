"""Scaling policies, which are read from jobs for an autoscaler."""

import uuid
from collections.abc import Iterator

import attrs

from corelet.api.server._wire.common import Wire
from corelet.model import ScalingPolicy
from corelet.scheduler import JobView


@attrs.frozen
class PolicyView:
    """A `scaling` block, and where it is."""

    job: JobView
    policy: ScalingPolicy
    group: str
    task: str = ""

    @property
    def id(self) -> str:
        """The same in every version of the job, and another once the job has been purged."""
        place = (self.job.record.uid, self.group, self.task, self.policy.type)
        return str(uuid.uuid5(uuid.NAMESPACE_OID, "\0".join(place)))


def policies_of(job: JobView) -> Iterator[PolicyView]:
    for group in job.version.job.task_groups:
        if group.scaling:
            yield PolicyView(job, group.scaling, group.name)
        for task in group.tasks:
            yield from (
                PolicyView(job, own, group.name, task.name) for own in task.scaling_policies
            )


def policy_stub(view: PolicyView) -> Wire:
    is_enabled = view.policy.enabled and not view.job.version.job.stop
    return _records(view) | {"Type": view.policy.type, "Enabled": is_enabled}


def policy_in_full(view: PolicyView) -> Wire:
    policy = view.policy
    return policy_stub(view) | {
        "Min": policy.min,
        "Max": policy.max,
        "Policy": policy.policy or None,
    }


def add_policy_records(wire: Wire, job: JobView) -> None:
    """Give each `scaling` block in a job's JSON its id and its target."""
    blocks = (
        block
        for group in wire["TaskGroups"]
        for own in ([group["Scaling"]], *(task["ScalingPolicies"] for task in group["Tasks"] or ()))
        for block in filter(None, own or ())
    )
    for block, view in zip(blocks, policies_of(job), strict=True):
        block.update(_records(view))


def _records(view: PolicyView) -> Wire:
    record = view.job.record
    target = {"Namespace": record.namespace, "Job": record.id, "Group": view.group}
    return {
        "ID": view.id,
        "Target": target | ({"Task": view.task} if view.task else {}),
        "CreateIndex": record.create_index,
        "ModifyIndex": view.job.version.create_index,
    }
