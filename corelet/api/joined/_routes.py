"""Which requests a joined node answers itself, and which it passes on."""

import functools
import re
from collections.abc import Sequence
from urllib.parse import urlencode

import attrs
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from corelet.acl import Permissions
from corelet.api._gate import no_such_route
from corelet.api._guard import ApiRoute, Credentials, Guard
from corelet.api._http import decode_json, denied, json_response
from corelet.api._rules import ANY_CALLER, NODE_READ, PUBLIC
from corelet.api.joined._proxy import Proxy
from corelet.api.server import own_stub
from corelet.runtime.operations import OperationError, Operations

_ABOUT_AN_ALLOCATION = ("/v1/client/allocation/", "/v1/client/fs/")
# With no node named, these mean the agent that was called.
_ABOUT_A_NODE = (
    "/v1/agent/host",
    "/v1/agent/monitor",
    "/v1/agent/pprof/",
    "/v1/client/gc",
    "/v1/client/identity",
    "/v1/client/metadata",
)
_TOKEN_HEADERS = (b"x-nomad-token", b"authorization")


def joined_routes(
    own: Sequence[BaseRoute], operations: Operations, proxy: Proxy
) -> list[BaseRoute]:
    """Serve the node's `own` routes, and forward the rest. It takes every path, so put it last."""
    node = _JoinedRoutes(operations, proxy)
    routes = [*own, ApiRoute("/v1/corelet/allocations", node.list_allocations, needs=NODE_READ)]
    for route in routes:
        assert isinstance(route, Route | WebSocketRoute)
        if getattr(route, "needs", None) is not PUBLIC:  # Nothing of a stranger's is forwarded.
            route.app = functools.partial(node.serve, route.path, route.app)
    return [*routes, _Forwarding("", node.forward)]


class _Forwarding(Mount):
    needs = ANY_CALLER  # The servers decide.


@attrs.frozen
class _JoinedRoutes:
    _operations: Operations
    _proxy: Proxy

    async def serve(
        self, path: str, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        is_forwarded = self._is_for_the_servers(path, HTTPConnection(scope))
        await (self.forward if is_forwarded else app)(scope, receive, send)

    def _is_for_the_servers(self, path: str, request: HTTPConnection) -> bool:
        query = request.query_params
        if path == "/v1/client/stats":
            return (query.get("node_id") or self._node_id) != self._node_id
        if not path.startswith(_ABOUT_AN_ALLOCATION):
            return False
        try:
            self._operations.allocation(request.path_params["id"])
        except OperationError:
            return True
        # Our own exec route supports neither of these, but an exec through a server does.
        return bool(query.get("action") or query.get("ws_handshake"))

    @property
    def _node_id(self) -> str:
        return self._operations.node.id

    async def list_allocations(self, request: Request) -> Response:
        permissions = Guard.of(request).permissions
        return json_response(
            [
                own_stub(alloc, status)
                for alloc, status in self._operations.allocations()
                if permissions.allows_namespace(alloc.job.namespace, "read-job")
            ]
        )

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, request = scope["path"], HTTPConnection(scope)
        credentials: Credentials = scope["credentials"]
        if (known := credentials.known) and known.workload and not _is_a_workloads(known, request):
            raise denied(
                "while the servers have no ACLs, a workload identity may only read services and "
                "its own variables"
            )
        body = await Request(scope, receive).body() if scope["type"] == "http" else b""
        if path.startswith(_ABOUT_A_NODE):
            if not _names_an_agent(request, body):
                own = urlencode({"node_id": self._node_id}).encode()
                scope = {**scope, "query_string": own + b"&" + scope["query_string"]}
        elif not _is_of_the_cluster(path):
            await no_such_route(scope, receive, send)
        if credentials.is_operator:
            rest = [header for header in scope["headers"] if header[0] not in _TOKEN_HEADERS]
            scope = {**scope, "headers": rest}
        await self._proxy.forward(scope, body, receive, send)


def _is_of_the_cluster(path: str) -> bool:
    """Whether a server may answer. Most of /v1/agent/ would act on it, and not on this agent."""
    if path == "/v1/agent/members" or path.startswith("/.well-known/"):
        return True
    return path.startswith("/v1/") and not path.startswith(("/v1/agent/", "/v1/corelet/"))


def _is_a_workloads(held: Permissions, request: HTTPConnection) -> bool:
    """Whether any workload may make this request. Servers with no ACLs would allow every one."""
    path, query = request.scope["path"], request.query_params
    # A server reads a path and a query in its own way, so only plain ones are passed on.
    if request.scope.get("method") != "GET" or b";" in request.scope["query_string"]:
        return False
    if path == "/v1/event/stream":
        return {topic.partition(":")[0] for topic in query.getlist("topic")} == {"Service"}
    if path.startswith("/v1/var/"):
        namespaces = [name or "default" for name in query.getlist("namespace") or [""]]
        variable = path.removeprefix("/v1/var/")
        return all(held.allows_variable(name, variable, "read") for name in namespaces)
    return re.fullmatch(r"/v1/(services|service/\w[\w.-]*)", path) is not None


def _names_an_agent(request: HTTPConnection, body: bytes) -> bool:
    fields = decode_json(body, "the request's body") if body.strip() else None
    in_body = isinstance(fields, dict) and fields.get("NodeID")
    query = request.query_params
    return bool(in_body or query.get("node_id") or query.get("server_id"))
