"""What the agent says of itself: /v1/agent/."""

from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from corelet.api._guard import ApiRoute
from corelet.api._http import json_response
from corelet.api._rules import AGENT_READ, NODE_READ, PUBLIC
from corelet.model import Node
from corelet.runtime.operations import Operations


def agent_routes(
    operations: Operations,
    *,
    why_unhealthy: Callable[[], object] = lambda: None,
    is_server: bool = True,
) -> list[BaseRoute]:
    """Make the routes. `why_unhealthy` gives the reason while the agent cannot take work."""

    async def self_(request: Request) -> Response:
        node = operations.node
        config = {
            "Region": node.region,
            "Datacenter": node.datacenter,
            "NodeName": node.name,
            "Version": {"Version": _nomad_version(node)},
            "Client": {"Enabled": True},
            "Server": {"Enabled": is_server},
            "UI": {"Enabled": False, "ShowCLIHints": False},
        }
        client = {"node_id": node.id, "num_allocations": str(len(operations.allocations()))}
        if not is_server:
            return json_response({"config": config, "member": {}, "stats": {"client": client}})
        stats = {"client": client, "nomad": {"server": "true", "leader": "true"}}
        return json_response({"config": config, "member": _member(node, request), "stats": stats})

    async def members(request: Request) -> Response:
        node = operations.node
        own = {"ServerName": node.name, "ServerRegion": node.region, "ServerDC": node.datacenter}
        return json_response(own | {"Members": [_member(node, request)]})

    async def health(request: Request) -> Response:
        why = why_unhealthy()
        verdict = {"ok": not why, "message": str(why or "ok")}
        response = json_response({"client": verdict} | ({"server": verdict} if is_server else {}))
        response.status_code = 500 if why else 200
        return response

    return [
        ApiRoute("/v1/agent/self", self_, needs=AGENT_READ),
        *([ApiRoute("/v1/agent/members", members, needs=NODE_READ)] if is_server else []),
        ApiRoute("/v1/agent/health", health, needs=PUBLIC),  # As in Nomad, for load balancers.
    ]


def _member(node: Node, request: Request) -> dict[str, Any]:
    address, port = request.scope.get("server") or ("127.0.0.1", 0)
    tags = {"role": "nomad", "id": node.id, "region": node.region, "dc": node.datacenter}
    return {
        "Name": f"{node.name}.{node.region}",
        "Addr": address,
        "Port": port,
        "Status": "alive",
        # The nomad CLI knows the leader by its address and this port.
        "Tags": tags | {"build": _nomad_version(node), "port": str(port)},
    }


def _nomad_version(node: Node) -> str:
    return node.attributes.get("nomad.version", "")
