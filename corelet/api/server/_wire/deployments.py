"""Deployments."""

from corelet.api.server._wire.common import Wire, indexes_and_times, timestamp
from corelet.scheduler import Deployment, GroupProgress


def deployment(one: Deployment) -> Wire:
    return indexes_and_times(one) | {
        "ID": one.id,
        "Namespace": one.namespace,
        "JobID": one.job_id,
        "JobVersion": one.version,
        "JobModifyIndex": one.job_modify_index,
        "JobSpecModifyIndex": one.job_modify_index,
        "JobCreateIndex": one.job_create_index,
        "IsMultiregion": False,
        "Status": one.status,
        "StatusDescription": one.ending or _description(one),
        "TaskGroups": {name: _group(group) for name, group in one.groups.items()},
    }


def _description(one: Deployment) -> str:
    waiting = [group for group in one.groups.values() if group.awaits_promotion]
    if one.status == "paused" or not waiting:
        return f"Deployment is {one.status}"
    if all(group.policy.auto_promote for group in waiting):
        return "Deployment is running pending automatic promotion"
    return "Deployment is running but requires manual promotion"


def _group(group: GroupProgress) -> Wire:
    return {
        "AutoRevert": group.policy.auto_revert,
        "AutoPromote": group.policy.auto_promote,
        "ProgressDeadline": group.policy.progress_deadline_ns,
        "RequireProgressBy": timestamp(group.due_at_ns or 0),
        "Promoted": group.is_promoted,
        "PlacedCanaries": group.canary_ids or None,
        "DesiredCanaries": group.canaries,
        "DesiredTotal": group.total,
        "PlacedAllocs": group.placed,
        "HealthyAllocs": group.healthy,
        "UnhealthyAllocs": group.unhealthy,
    }
