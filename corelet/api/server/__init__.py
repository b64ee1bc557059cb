"""The routes that a Nomad server has, served by the embedded scheduler."""

from starlette.routing import BaseRoute

from corelet.api.server import (
    _allocations,
    _cluster,
    _deployments,
    _event_stream,
    _job_reads,
    _job_writes,
    _services,
    _variables,
)
from corelet.api.server._acl import acl_routes
from corelet.api.server._wire.allocs import own_stub
from corelet.scheduler import Scheduler


def server_routes(scheduler: Scheduler) -> list[BaseRoute]:
    parts = (
        _services,
        _variables,
        _job_reads,
        _job_writes,
        _deployments,
        _allocations,
        _cluster,
        _event_stream,
    )
    return [endpoint.bind(scheduler) for part in parts for endpoint in part.ENDPOINTS]
