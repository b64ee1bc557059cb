"""The routes under /v1/client/: the node's operations, as Nomad's HTTP API has them."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from corelet.api._exec_route import serve_exec
from corelet.api._guard import ApiRoute, ApiWebSocketRoute
from corelet.api._http import ApiError, flag, json_response, read_json, until_disconnect
from corelet.api._leniency import is_zero
from corelet.api._rules import NODE_READ, Rule, Subject, in_namespace
from corelet.model import quote
from corelet.runtime.operations import (
    Frames,
    OperationError,
    Operations,
    Position,
    alloc_usage_to_wire,
    file_to_wire,
    frame_to_json,
    host_usage_to_wire,
)

T = TypeVar("T", bound=str)

_STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
_ORIGINS: tuple[Literal["start", "end"], ...] = ("start", "end")
_WRITES = ["PUT", "POST"]
_READ_LOGS = in_namespace("read-logs", "read-fs", of="alloc")
_READ_FS = in_namespace("read-fs", of="alloc")
_READ_JOB = in_namespace("read-job", of="alloc")
_LIFECYCLE = in_namespace("alloc-lifecycle", of="alloc")
_EXEC = in_namespace("alloc-exec", of="alloc")


def client_routes(operations: Operations) -> list[BaseRoute]:
    def find(_: Subject, alloc_id: str) -> str | None:
        try:
            return operations.allocation(alloc_id).job.namespace
        except OperationError:
            return None

    def route(
        path: str,
        handler: Callable[[Operations, Request], Awaitable[Response]],
        needs: Rule,
        methods: list[str] | None = None,
    ) -> ApiRoute:
        async def endpoint(request: Request) -> Response:
            with _refusals():
                return await handler(operations, request)

        return ApiRoute(
            f"/v1/client/{path}", endpoint, needs=needs, methods=methods, find_namespace=find
        )

    async def exec_(websocket: WebSocket) -> None:
        with _refusals():
            await serve_exec(operations, websocket, websocket.path_params["id"])

    return [
        route("stats", _host_stats, NODE_READ),
        route("fs/logs/{id}", _logs, _READ_LOGS),
        route("fs/ls/{id}", _ls, _READ_FS),
        route("fs/stat/{id}", _stat, _READ_FS),
        route("fs/cat/{id}", _read, _READ_FS),
        route("fs/readat/{id}", _read, _READ_FS),
        route("fs/stream/{id}", _stream, _READ_FS),
        route("allocation/{id}/stats", _alloc_stats, _READ_JOB),
        route("allocation/{id}/checks", _checks, _READ_JOB),
        route("allocation/{id}/signal", _signal, _LIFECYCLE, _WRITES),
        route("allocation/{id}/restart", _restart, _LIFECYCLE, _WRITES),
        route("allocation/{id}/exec", _exec_without_upgrade, _EXEC),
        ApiWebSocketRoute(
            "/v1/client/allocation/{id}/exec", exec_, needs=_EXEC, find_namespace=find
        ),
    ]


async def _host_stats(operations: Operations, request: Request) -> Response:
    node_id = request.query_params.get("node_id")
    if node_id and node_id != operations.node.id:
        raise ApiError(404, f"cannot find node {quote(node_id)}: this is {operations.node.id}")
    return json_response(host_usage_to_wire(await operations.host_usage()))


async def _alloc_stats(operations: Operations, request: Request) -> Response:
    tasks = (await operations.usage([_id(request)]))[_id(request)]
    if only := request.query_params.get("task"):
        tasks = {name: usage for name, usage in tasks.items() if name == only}
    return json_response(alloc_usage_to_wire(tasks))


async def _checks(operations: Operations, request: Request) -> Response:
    return json_response(operations.checks(_id(request)))


async def _signal(operations: Operations, request: Request) -> Response:
    body = await _fields(request, Task="", Signal="")
    await operations.signal(_id(request), body["Task"], body["Signal"])
    return json_response({})


async def _restart(operations: Operations, request: Request) -> Response:
    body = await _fields(request, TaskName="", AllTasks=False)
    await operations.restart(_id(request), body["TaskName"], all_tasks=body["AllTasks"])
    return json_response({})


async def _exec_without_upgrade(operations: Operations, request: Request) -> Response:
    raise ApiError(400, "cannot run a command over plain HTTP: open a websocket")


async def _ls(operations: Operations, request: Request) -> Response:
    entries = await operations.list_files(_id(request), request.query_params.get("path", "/"))
    return json_response([file_to_wire(entry) for entry in entries])


async def _stat(operations: Operations, request: Request) -> Response:
    info = await operations.stat_file(_id(request), _required(request, "path"))
    return json_response(file_to_wire(info))


async def _read(operations: Operations, request: Request) -> Response:
    path = _required(request, "path")
    # The nomad CLI writes -1 for no limit.
    limit_bytes = 0 if request.query_params.get("limit") == "-1" else _count(request, "limit")
    source = operations.read_file(_id(request), path, _position(request), limit_bytes=limit_bytes)
    return _Streamed(source, is_plain=True)


async def _stream(operations: Operations, request: Request) -> Response:
    follow = flag(request, "follow") or not request.query_params.get("follow")
    path = _required(request, "path")
    source = operations.read_file(_id(request), path, _position(request), follow=follow)
    return _Streamed(source, is_plain=False)


async def _logs(operations: Operations, request: Request) -> Response:
    task, stream = _required(request, "task"), _one_of(_STREAMS, "type", _required(request, "type"))
    follow = flag(request, "follow")
    source = operations.logs(_id(request), task, stream, _position(request), follow=follow)
    return _Streamed(source, is_plain=flag(request, "plain"))


class _Streamed(Response):
    """A reply that opens its source before it starts, so that a refusal has its own status."""

    def __init__(self, source: AbstractAsyncContextManager[Frames], *, is_plain: bool) -> None:
        self._source, self._is_plain = source, is_plain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = b"text/plain; charset=utf-8" if self._is_plain else b"application/json"
        # A task's file must never be taken for a page of this origin.
        headers = [(b"content-type", kind), (b"x-content-type-options", b"nosniff")]
        with _refusals():
            async with until_disconnect(Request(scope, receive)), self._source as frames:
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                if scope["method"] != "HEAD":
                    async for frame in frames:
                        data = frame.data if self._is_plain else frame_to_json(frame)
                        await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except OperationError as error:
        raise ApiError(error.http_status, str(error)) from None


def _id(request: Request) -> str:
    return str(request.path_params["id"])


def _required(request: Request, name: str) -> str:
    if not (value := request.query_params.get(name)):
        raise ApiError(400, f"cannot serve the request: give the parameter {name}")
    return value


def _one_of(choices: tuple[T, ...], name: str, given: str) -> T:
    if given not in choices:
        fix = " or ".join(choices)
        raise ApiError(400, f"cannot read the parameter {name}={quote(given)}: write {fix}")
    return choices[choices.index(given)]


def _count(request: Request, name: str) -> int:
    text = request.query_params.get(name) or "0"
    if not (text.isascii() and text.isdecimal() and len(text) <= 19):
        raise ApiError(400, f"cannot read the parameter {name}={quote(text)}: write a byte count")
    return int(text)


def _position(request: Request) -> Position:
    origin = _one_of(_ORIGINS, "origin", request.query_params.get("origin") or "start")
    return Position(origin, _count(request, "offset"))


async def _fields(request: Request, **defaults: str | bool) -> dict[str, Any]:
    """Read the body's fields. An unknown one that is set is refused, as no task means all."""
    body = await read_json(request)
    if not isinstance(body, dict | None):
        raise ApiError(400, "cannot read the request's body: write a JSON object")
    names = {name.lower(): name for name in defaults}  # Nomad ignores the case of keys.
    fields = dict(defaults)
    for key, value in (body or {}).items():
        name = names.get(key.lower())
        if name is None and is_zero(value):
            continue
        if name is None:
            raise ApiError(400, f"cannot read the field {quote(key)}: use {' or '.join(defaults)}")
        if value is not None:
            if type(value) is not type(defaults[name]):
                fix = "a string" if isinstance(defaults[name], str) else "true or false"
                raise ApiError(400, f"cannot read the field {name}: write {fix}")
            fields[name] = value
    return fields
