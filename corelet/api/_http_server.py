"""Speaks HTTP/1.1 on one connection, with h11, and hands each request to an ASGI application.

The application runs in the connection's own task, and nothing is read until it asks.
"""

import urllib.parse

import h11
import trio
from starlette.types import ASGIApp, Scope

from corelet.api._connection import Connection
from corelet.api._exchange import Exchange


async def serve_http(app: ASGIApp, connection: Connection) -> None:
    """Answer requests until the caller leaves, stays idle or breaks the protocol."""
    protocol = h11.Connection(h11.SERVER, connection.limits.header_bytes)
    while True:
        exchange, request = Exchange(connection, protocol), None
        with trio.move_on_after(connection.limits.idle_s):
            request = await exchange.next_event()
        if not isinstance(request, h11.Request):
            return
        exchange.is_head = request.method == b"HEAD"
        scope = _scope_of(request, connection)
        if scope["type"] == "websocket":
            from corelet.api._websocket_server import serve_websocket  # Most agents never need it.

            await serve_websocket(app, scope, exchange)
            return
        await app(scope, exchange.receive, exchange.send)
        scope.clear()  # What it holds refers back to it, and would wait for the collector.
        if not (protocol.our_state is protocol.their_state is h11.DONE):
            return
        protocol.start_next_cycle()
        await trio.lowlevel.checkpoint()  # The next request may have been read already.


def _scope_of(request: h11.Request, connection: Connection) -> Scope:
    path, _, query = request.target.partition(b"?")
    headers, secure = list(request.headers), "s" if connection.has_tls else ""
    scope: Scope = {
        "http_version": request.http_version.decode(),
        "path": urllib.parse.unquote(path.decode("ascii")),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
        "headers": headers,
        "server": None if connection.is_unix else connection.socket.getsockname()[:2],
        "state": {"connection": connection},
    }
    if request.method == b"GET" and _asks_for_a_websocket(dict(headers)):
        extensions: Scope = {"websocket.http.response": {}}  # A refusal may have a body.
        return {**scope, "type": "websocket", "scheme": f"ws{secure}", "extensions": extensions}
    method = request.method.decode().upper()
    return {**scope, "type": "http", "scheme": f"http{secure}", "method": method}


def _asks_for_a_websocket(headers: dict[bytes, bytes]) -> bool:
    if headers.get(b"upgrade", b"").lower() != b"websocket":
        return False
    return b"upgrade" in map(bytes.strip, headers.get(b"connection", b"").lower().split(b","))
