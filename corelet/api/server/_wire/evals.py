"""Evaluations, and the metrics of a placement."""

from collections.abc import Mapping

from corelet.api.server._wire.common import Wire, indexes_and_times, timestamp
from corelet.model import Node
from corelet.scheduler import Evaluation, Unplaced


def evaluation(one: Evaluation, node: Node) -> Wire:
    wire = related_evaluation(one) | {
        "JobModifyIndex": one.job_modify_index,
        "SnapshotIndex": one.modify_index,
        "FailedTGAllocs": failed_groups(one.unplaced, node),
        "QueuedAllocations": one.queued,
    }
    return {key: value for key, value in wire.items() if value}  # As Nomad does.


def related_evaluation(one: Evaluation) -> Wire:
    return indexes_and_times(one) | {
        "ID": one.id,
        "Namespace": one.namespace,
        "JobID": one.job_id,
        "Type": one.job_type,
        "Priority": one.priority,
        "TriggeredBy": one.trigger,
        "Status": one.status,
        "StatusDescription": _description(one),
        "PreviousEval": one.previous_id,
        "NextEval": one.next_id,
        "BlockedEval": one.blocked_id,
        "WaitUntil": timestamp(one.wait_until_time_ns),
        "NodeID": "",
        "DeploymentID": one.deployment_id,
    }


def _description(one: Evaluation) -> str:
    if one.status == "canceled":
        return "a later evaluation of the job took over"
    if one.status == "pending":
        if one.trigger == "alloc-reschedule":
            return "created for delayed rescheduling"
        return "waiting for the allocations that it replaces to stop"
    return " ".join(failed.refusal.message for failed in one.unplaced.values())


def failed_groups(unplaced: Mapping[str, Unplaced], node: Node) -> Wire | None:
    return {group: _failure(one, node) for group, one in unplaced.items()} or None


def metrics(node: Node) -> Wire:
    empty = "ClassExhausted ClassFiltered ConstraintFiltered DimensionExhausted QuotaExhausted "
    empty += "ResourcesExhausted ScoreMetaData Scores"
    return dict.fromkeys(empty.split()) | {
        "AllocationTime": 0,
        "CoalescedFailures": 0,
        "NodePool": node.node_pool,
        "NodesAvailable": {node.datacenter: 1},
        "NodesEvaluated": 1,
        "NodesExhausted": 0,
        "NodesFiltered": 0,
        "NodesInPool": 1,
    }


def _failure(unplaced: Unplaced, node: Node) -> Wire:
    refusal = unplaced.refusal
    total, reasons = {
        "constraint": ("NodesFiltered", "ConstraintFiltered"),
        "exhausted": ("NodesExhausted", "DimensionExhausted"),
    }[refusal.kind]
    # These keys are the only free text that the nomad CLI shows of a failed placement.
    found = {total: 1, reasons: {refusal.label: 1, refusal.message: 1}}
    return metrics(node) | found | {"CoalescedFailures": unplaced.count - 1}
