"""What every request passes through: the access rules, the limits, and errors made into replies."""

from collections.abc import Sequence
from typing import Literal

import structlog
import trio
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse
from starlette.routing import BaseRoute, Router
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from corelet.acl import Permissions
from corelet.api._access import Access, given_token, needs_a_token
from corelet.api._connection import Connection
from corelet.api._guard import ApiRoute, Credentials
from corelet.api._http import ApiError, body_too_large, denied, unwrap_single_error
from corelet.api._rules import PUBLIC, Rule
from corelet.api.ui import PAGE_PATHS
from corelet.descriptors import why_out_of_descriptors

_BOOTSTRAP = "/v1/acl/bootstrap"
_SNAPSHOT = "/v1/operator/snapshot"
_CALLER_LEFT = (ClientDisconnect, WebSocketDisconnect)

log = structlog.get_logger()


class Gate:
    """The ASGI application, which checks each request before a route sees it."""

    def __init__(self, routes: Sequence[BaseRoute], access: Access) -> None:
        for route in routes:
            if not isinstance(getattr(route, "needs", None), Rule):
                raise TypeError(f"{route} has no rule: make it an ApiRoute, with `needs`")
        self._router = Router(routes, redirect_slashes=False, default=no_such_route)
        public = (one for one in routes if isinstance(one, ApiRoute) and one.needs is PUBLIC)
        self._public = [route.path_regex for route in public if route.path not in PAGE_PATHS]
        self._access, self._turnstile = access, trio.Lock()
        self._limits = access.settings.limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        try:
            limit_bytes = self._limits.body_bytes
            if await self._admit(scope, connection) == "anonymous":
                limit_bytes, send = self._limits.anonymous_body_bytes, _closing(send)
            elif (
                scope["path"] == _SNAPSHOT
                and (await scope["credentials"].permissions()).is_unlimited
            ):
                limit_bytes = self._limits.snapshot_bytes
            if scope["type"] == "http":
                receive = await self._read_ahead(Headers(scope=scope), receive, limit_bytes)
        except ApiError as error:
            log.debug("refused a request", path=scope["path"][:200], reason=error.message)
            await _last_reply(error, scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            if await self._route(scope, receive, send) and scope["type"] == "http":
                return
        connection.end()

    async def _admit(self, scope: Scope, connection: Connection) -> Literal["anonymous"] | None:
        """Check the caller, or raise. An anonymous one gets one small request, in a short time."""
        if not scope["http_version"].startswith("1"):
            raise ApiError(505, "cannot speak HTTP/2: use HTTP/1.1")
        size = len(scope["raw_path"]) + len(scope["query_string"])
        size += sum(len(name) + len(value) for name, value in scope["headers"])
        if size > (limit := self._limits.header_bytes):
            raise ApiError(431, f"cannot read the request: its headers are over {limit} bytes")
        access, headers = self._access, Headers(scope=scope)
        is_page = _is_for_page_file(scope, headers)
        scope["credentials"] = Credentials.fixed(Permissions())
        is_read = scope.get("method") in ("GET", "HEAD")
        if is_read and any(pattern.fullmatch(scope["path"]) for pattern in self._public):
            return "anonymous"
        is_link = is_page and headers.get("sec-fetch-mode") == "navigate"
        access.check_site(headers, is_tls=scope["scheme"] in ("https", "wss"), is_link=is_link)
        local_address = "" if connection.is_unix else scope["server"][0]
        if is_page:
            access.check_host(headers, local_address=local_address, takes_own_names=True)
            return None  # The connection is not admitted, so it is soon closed.
        token, demands_token = given_token(headers), self._demands_token(scope, connection)
        if connection.is_task_api and not token:
            raise denied("the task API demands a token, such as the task's identity")
        credentials = await access.by_token(token, demands_token=demands_token)
        if not connection.is_task_api:
            is_proven = bool(token and credentials)
            access.check_host(headers, local_address=local_address, takes_own_names=is_proven)
        if credentials is None and demands_token:
            if not access.settings.tokens.takes_logins:
                raise needs_a_token()
            return "anonymous"
        scope["credentials"] = credentials or await access.by_connection(token, connection)
        connection.admit()
        return None

    def _demands_token(self, scope: Scope, connection: Connection) -> bool:
        """Whether it is not enough to be local, or to have a certificate."""
        settings = self._access.settings
        if connection.is_task_api or settings.token is None:
            return connection.is_task_api
        if settings.tokens.takes_logins:  # Then being local counts for nothing with the servers.
            return True
        if given_token(Headers(scope=scope)):
            return True
        return not (connection.is_unix or (scope["path"] == _BOOTSTRAP and settings.is_new_host()))

    async def _read_ahead(self, headers: Headers, receive: Receive, limit_bytes: int) -> Receive:
        """Take the whole body now, so that no route acts on a request that is then refused."""
        limits, body = self._limits, bytearray()
        if int(headers.get("content-length", "0")) > limit_bytes:
            raise body_too_large(limit_bytes)
        with trio.move_on_after(limits.body_s) as deadline:
            while (message := await receive())["type"] == "http.request":
                body += message["body"]
                if len(body) > limit_bytes:
                    raise body_too_large(limit_bytes)
                if not message["more_body"]:
                    break
            else:
                raise ClientDisconnect
        if deadline.cancelled_caught:
            raise ApiError(408, f"cannot read the request: its body took over {limits.body_s} s")
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Run the route, and tell whether the caller got a whole reply."""
        has_begun = False

        async def send_and_track(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        scope["app"] = self._router  # With this set, the router raises its 405 for us to word.
        scope["turnstile"] = self._turnstile  # See `until_disconnect`.
        try:
            with unwrap_single_error():
                await self._router(scope, receive, send_and_track)
            return True
        except _CALLER_LEFT:
            return False
        except HTTPException as error:
            reply = _reply(error, scope)  # A kept error would be in a cycle with its frames.
        except Exception as error:
            if why := why_out_of_descriptors(error):
                reply = _reply(ApiError(503, f"cannot answer: {why}"), scope)
            else:
                log.exception("a fault in the API", path=scope["path"][:200])
                why = "internal error: the agent's log has the details"
                reply = _reply(ApiError(500, why), scope)
        except BaseExceptionGroup as group:
            # The caller's leaving both cancels a route and fails its read, at times together.
            raise group.split(_CALLER_LEFT)[1] or group from None
        if not has_begun:
            await reply(scope, receive, send)
        return not has_begun


def _closing(send: Send) -> Send:
    async def send_as_last(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        await send(message)

    return send_as_last


def _is_for_page_file(scope: Scope, headers: Headers) -> bool:
    """Whether it needs no token: a browser can send one only once it has the page."""
    has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
    return scope.get("method") == "GET" and scope["path"] in PAGE_PATHS and not has_body


async def no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise ApiError(404, f"cannot serve {_path(scope)}: corelet has no such route")


def _reply(error: HTTPException, scope: Scope) -> PlainTextResponse:
    message, headers = error.detail, dict(error.headers or {})
    if "Allow" in headers:
        message = f"cannot {scope['method'][:20]} {_path(scope)}: use {headers['Allow']}"
    headers["X-Content-Type-Options"] = "nosniff"
    return PlainTextResponse(message.encode(errors="replace"), error.status_code, headers)


async def _last_reply(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    reply = _reply(error, scope)
    reply.headers["Connection"] = "close"
    await reply(scope, receive, send)


def _path(scope: Scope) -> str:
    """Give the path as it was sent, which has no control character in it."""
    return str(scope["raw_path"][:200].decode("ascii"))
