"""The routes that a Nomad server has, served by the embedded scheduler."""

from starlette.routing import BaseRoute

from corelet.api.server import (
    _allocations,
    _cluster,
    _deployments,
    _event_stream,
    _job_reads,
    _job_writes,
    _maintenance,
    _node_pools,
    _scaling,
    _services,
    _variables,
    _version_tags,
)
from corelet.api.server._acl import acl_routes
from corelet.api.server._snapshots import snapshot_routes
from corelet.api.server._wire.allocs import own_stub
from corelet.scheduler import Scheduler


def server_routes(scheduler: Scheduler) -> list[BaseRoute]:
    parts = (
        _services,
        _variables,
        _version_tags,
        _node_pools,
        _maintenance,
        _scaling,
        _job_reads,
        _job_writes,
        _deployments,
        _allocations,
        _cluster,
        _event_stream,
    )
    return [endpoint.bind(scheduler) for part in parts for endpoint in part.ENDPOINTS]
