"""What `/v1/event/stream` sends."""

import attrs

from corelet.api.server._wire import allocs, deployments, evals, jobs, nodes
from corelet.api.server._wire.common import Wire
from corelet.model import Node
from corelet.scheduler import (
    AllocView,
    Deployment,
    Evaluation,
    Event,
    JobView,
    NodeView,
    SchedulerSettings,
)

TOPICS = ("Allocation", "Deployment", "Evaluation", "Job", "Node")


@attrs.frozen
class EventKeys:
    """What a reader picks events by."""

    topic: str
    key: str
    namespace: str = ""
    filter_keys: tuple[str, ...] = ()


def event_keys(one: Event) -> EventKeys:
    match one:
        case JobView(record=job):
            return EventKeys("Job", job.id, job.namespace)
        case AllocView(record=alloc, job=job):
            return EventKeys("Allocation", alloc.id, job.namespace, (job.id,))
        case Evaluation():
            return EventKeys("Evaluation", one.id, one.namespace, (one.job_id,))
        case Deployment():
            return EventKeys("Deployment", one.id, one.namespace, (one.job_id,))
        case NodeView():
            return EventKeys("Node", one.node.id)


def event(one: Event, index: int, node: Node, settings: SchedulerSettings) -> Wire:
    match one:
        case JobView():
            is_gone = one.record.is_purged or one.version.job.stop
            type_, payload = "JobDeregistered" if is_gone else "JobRegistered", jobs.job(one)
        case AllocView():
            type_ = "PlanResult" if one.record.create_index == index else "AllocationUpdated"
            payload = allocs.allocation(one, node, None)
        case Evaluation():
            type_, payload = "EvaluationUpdated", evals.evaluation(one, node)
        case Deployment():
            type_, payload = "DeploymentStatusUpdate", deployments.deployment(one)
        case NodeView():
            type_, payload = "NodeRegistration", nodes.node(one, settings)
    keys = event_keys(one)
    return {
        "Topic": keys.topic,
        "Type": type_,
        "Key": keys.key,
        "Namespace": keys.namespace,
        "FilterKeys": keys.filter_keys or None,
        "Index": index,
        "Payload": {keys.topic: payload},
    }
