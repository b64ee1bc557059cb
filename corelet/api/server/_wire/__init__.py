"""Our values in Nomad's JSON shapes. Nothing here knows of requests, or changes anything."""

from corelet.api.server._wire.allocs import alloc_stub, allocation, allocations, own_stub
from corelet.api.server._wire.deployments import deployment
from corelet.api.server._wire.diffs import job_diff
from corelet.api.server._wire.evals import evaluation, related_evaluation
from corelet.api.server._wire.events import TOPICS, event, event_keys
from corelet.api.server._wire.jobs import (
    Tally,
    job,
    job_stub,
    job_summary,
    namespace,
    plan,
    scale_status,
    submission,
)
from corelet.api.server._wire.nodes import node, node_stub

__all__ = [
    "TOPICS",
    "Tally",
    "alloc_stub",
    "allocation",
    "allocations",
    "deployment",
    "evaluation",
    "event",
    "event_keys",
    "job",
    "job_diff",
    "job_stub",
    "job_summary",
    "namespace",
    "node",
    "node_stub",
    "own_stub",
    "plan",
    "related_evaluation",
    "scale_status",
    "submission",
]
