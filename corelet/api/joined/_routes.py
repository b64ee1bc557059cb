"""Which requests a joined node answers itself, what their tokens need, and which it passes on."""

import functools
from collections.abc import Sequence
from urllib.parse import urlencode

import attrs
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from corelet.api._access import denied, given_token
from corelet.api._gate import no_such_route
from corelet.api._http import ApiError, decode_json, json_response
from corelet.api.joined._proxy import Proxy
from corelet.api.joined._tokens import Tokens
from corelet.api.server import own_stub
from corelet.cluster.calls import authorise
from corelet.runtime.operations import OperationError, Operations

# An allocation's route needs what the same call needs when it comes through a server.
_AS_CALL = {
    "/v1/client/allocation/{id}/checks": "Allocations.Checks",
    "/v1/client/allocation/{id}/exec": "Allocations.Exec",
    "/v1/client/allocation/{id}/restart": "Allocations.Restart",
    "/v1/client/allocation/{id}/signal": "Allocations.Signal",
    "/v1/client/allocation/{id}/stats": "Allocations.Stats",
    "/v1/client/fs/cat/{id}": "FileSystem.Stream",
    "/v1/client/fs/logs/{id}": "FileSystem.Logs",
    "/v1/client/fs/ls/{id}": "FileSystem.List",
    "/v1/client/fs/readat/{id}": "FileSystem.Stream",
    "/v1/client/fs/stat/{id}": "FileSystem.Stat",
    "/v1/client/fs/stream/{id}": "FileSystem.Stream",
}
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
    own: Sequence[BaseRoute], operations: Operations, tokens: Tokens, proxy: Proxy
) -> list[BaseRoute]:
    """Guard the node's `own` routes, and forward the rest. It takes every path, so put it last."""
    node = _JoinedRoutes(operations, tokens, proxy)
    routes = [*own, Route("/v1/corelet/allocations", node.list_allocations)]
    for route in routes:
        assert isinstance(route, Route | WebSocketRoute)
        route.app = functools.partial(node.guard, route.path, route.app)
    return [*routes, Mount("", node.forward)]


@attrs.frozen
class _JoinedRoutes:
    _operations: Operations
    _tokens: Tokens
    _proxy: Proxy

    async def guard(
        self, path: str, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        request = HTTPConnection(scope)
        if self._is_for_the_servers(path, request):
            await self.forward(scope, receive, send)
            return
        if path in _AS_CALL:
            await self._check_call(_AS_CALL[path], request)
        elif path not in ("/v1/agent/health", "/.well-known/jwks.json"):  # Open as in Nomad.
            permissions = await self._tokens.permissions(request.headers)
            rule = "agent" if path.startswith("/v1/agent/") else "node"
            allows = permissions.allows_agent if rule == "agent" else permissions.allows_node
            if not allows("read"):
                raise denied(f'the token needs {rule} {{ policy = "read" }}')
        await app(scope, receive, send)

    def _is_for_the_servers(self, path: str, request: HTTPConnection) -> bool:
        query = request.query_params
        if path == "/v1/client/stats":
            return (query.get("node_id") or self._node_id) != self._node_id
        if path not in _AS_CALL:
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

    async def _check_call(self, method: str, request: HTTPConnection) -> None:
        if self._tokens.is_operator(request.headers):
            return
        await self._tokens.permissions(request.headers)  # For its wording of a refusal.
        try:
            await authorise(
                self._tokens.acl,
                self._operations,
                method,
                given_token(request.headers),
                alloc_id=request.path_params["id"],
                task=request.query_params.get("task", ""),
            )
        except OperationError as error:
            raise ApiError(error.http_status, str(error)) from None

    async def list_allocations(self, request: Request) -> Response:
        permissions = await self._tokens.permissions(request.headers)
        return json_response(
            [
                own_stub(alloc, status)
                for alloc, status in self._operations.allocations()
                if permissions.allows_namespace(alloc.job.namespace, "read-job")
            ]
        )

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, request = scope["path"], HTTPConnection(scope)
        body = await Request(scope, receive).body() if scope["type"] == "http" else b""
        if path.startswith(_ABOUT_A_NODE):
            if not _names_an_agent(request, body):
                own = urlencode({"node_id": self._node_id}).encode()
                scope = {**scope, "query_string": own + b"&" + scope["query_string"]}
        elif not _is_of_the_cluster(path):
            await no_such_route(scope, receive, send)
        if self._tokens.is_operator(request.headers):
            rest = [header for header in scope["headers"] if header[0] not in _TOKEN_HEADERS]
            scope = {**scope, "headers": rest}
        await self._proxy.forward(scope, body, receive, send)


def _is_of_the_cluster(path: str) -> bool:
    """Whether a server may answer. Most of /v1/agent/ would act on it, and not on this agent."""
    if path == "/v1/agent/members" or path.startswith("/.well-known/"):
        return True
    return path.startswith("/v1/") and not path.startswith(("/v1/agent/", "/v1/corelet/"))


def _names_an_agent(request: HTTPConnection, body: bytes) -> bool:
    fields = decode_json(body, "the request's body") if body.strip() else None
    in_body = isinstance(fields, dict) and fields.get("NodeID")
    query = request.query_params
    return bool(in_body or query.get("node_id") or query.get("server_id"))
