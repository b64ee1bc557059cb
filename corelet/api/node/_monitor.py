"""`monitor`: the agent's log as a stream. A reader that is slow loses lines, and is told so."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send

from corelet.api._guard import ApiRoute, Guard
from corelet.api._http import ApiError, flag, until_disconnect
from corelet.api._rules import AGENT_READ
from corelet.concurrency import Wakeup
from corelet.model import quote
from corelet.runtime.operations import Frame, Operations, frame_to_json

# Takes the least level, whether to write JSON, and what to call with each line, in any thread.
FollowLog = Callable[[str, bool, Callable[[str], None]], AbstractContextManager[None]]

MAX_WAITING_CHARACTERS = 256 << 10  # For each reader.
HEARTBEAT_S = 10
_LEVELS = ("trace", "debug", "info", "warn", "error")


def monitor_route(operations: Operations, follow: FollowLog) -> BaseRoute:
    async def monitor(request: Request) -> Response:
        query, node = request.query_params, operations.node
        if (level := (query.get("log_level") or "info").lower()) not in _LEVELS:
            fix = f"write one of {', '.join(_LEVELS)}"
            raise ApiError(400, f"cannot read the parameter log_level={quote(level)}: {fix}")
        if flag(request, "log_include_location"):
            raise ApiError(400, "cannot use log_include_location: the log has no source locations")
        names = ("", node.id, "leader", node.name, f"{node.name}.{node.region}")
        for key in ("node_id", "server_id"):
            if query.get(key, "") not in names:
                raise ApiError(404, f"cannot find the agent {quote(query[key])}: this is {node.id}")
        lines = _Lines(as_json=(as_json := flag(request, "log_json")))
        return _LogStream(follow(level, as_json, lines.add), lines, flag(request, "plain"))

    return ApiRoute("/v1/agent/monitor", monitor, needs=AGENT_READ)


class _Lines:
    """The lines that one reader has yet to be sent."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._lock = threading.RLock()  # A finalizer may log at any moment.
        self._waiting: list[str] = []
        self._size = self._dropped = 0
        self._trio, self.added = trio.lowlevel.current_trio_token(), Wakeup()

    def add(self, line: str) -> None:
        with self._lock:
            if self._size > MAX_WAITING_CHARACTERS:
                self._dropped += 1
                return
            self._waiting.append(f"{line}\n")
            self._size += len(line)
        with contextlib.suppress(trio.RunFinishedError):
            self._trio.run_sync_soon(self._wake, idempotent=True)

    def _wake(self) -> None:
        self.added.set()

    def take(self) -> bytes:
        with self._lock:
            lines, dropped = self._waiting, self._dropped
            self._waiting, self._size, self._dropped = [], 0, 0
        if dropped:
            note = f"dropped {dropped} lines, as this reader was too slow"
            as_json = f'{{"@level": "warn", "@message": "{note}"}}\n'
            lines.append(as_json if self._as_json else f"[WARN]  {note}\n")
        return "".join(lines).encode(errors="replace")


class _LogStream(Response):
    def __init__(
        self, following: AbstractContextManager[None], lines: _Lines, is_plain: bool
    ) -> None:
        self._following, self._lines, self._is_plain = following, lines, is_plain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        kind = b"text/plain; charset=utf-8" if self._is_plain else b"application/json"
        headers = [(b"content-type", kind), (b"x-content-type-options", b"nosniff")]
        with self._following:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async with until_disconnect(request):
                while scope["method"] != "HEAD":
                    data = self._lines.take()
                    body = data if self._is_plain else frame_to_json(Frame(data=data))
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    with trio.move_on_after(HEARTBEAT_S):
                        await self._lines.added.wait()
                    await Guard.of(request).check_again()
        await send({"type": "http.response.body"})
