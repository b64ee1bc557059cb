"""The node's routes that only a lone host has, and the one that only a joined node has."""

from starlette.routing import BaseRoute

from corelet.api.node._action import action_route
from corelet.api.node._migration import migration_routes
from corelet.api.node._monitor import FollowLog, monitor_route
from corelet.runtime.operations import Operations


def lone_routes(operations: Operations, follow_log: FollowLog) -> list[BaseRoute]:
    """Make the routes that a joined node passes on to its servers."""
    return [action_route(operations), monitor_route(operations, follow_log)]
