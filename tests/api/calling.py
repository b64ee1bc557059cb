"""A small HTTP and websocket client on trio, for a real listener on loopback."""

import contextlib
import functools
import json

import attrs
import h11
import trio
import wsproto
from wsproto import events

from corelet.api import ApiSettings, serve_api
from corelet.api._guard import ApiRoute, ApiWebSocketRoute
from corelet.api._rules import ANY_CALLER

# For the tests of what comes before a route's own rule.
Route = functools.partial(ApiRoute, needs=ANY_CALLER)
WebSocketRoute = functools.partial(ApiWebSocketRoute, needs=ANY_CALLER)


@attrs.frozen
class Reply:
    status: int
    headers: dict
    text: str

    def json(self):
        return json.loads(self.text)


@attrs.frozen
class Api:
    handle: object
    socket_path: object

    async def connect(self, *, unix=False):
        if unix:
            return await trio.open_unix_socket(self.socket_path)
        return await trio.open_tcp_stream(self.handle.host, self.handle.port)

    def head(self, method, path, headers=None):
        headers = {"Host": self.handle.address} | (headers or {})
        lines = [
            f"{method} {path} HTTP/1.1",
            *(f"{key}: {value}" for key, value in headers.items()),
        ]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    async def call(self, method, path, body=b"", headers=None, *, unix=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with await self.connect(unix=unix) as stream:
            head = self.head(method, path, {"Content-Length": len(body)} | (headers or {}))
            await stream.send_all(head + body)
            return await read_reply(stream)

    async def get(self, path, headers=None, *, unix=False):
        return await self.call("GET", path, headers=headers, unix=unix)

    async def refused_upgrade(self, path, headers=None):
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": 13}
        upgrade["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
        async with await self.connect() as stream:
            await stream.send_all(self.head("GET", path, upgrade | (headers or {})))
            return await read_reply(stream)

    @contextlib.asynccontextmanager
    async def websocket(self, path):
        async with await self.connect() as stream:
            socket = WebSocket(stream)
            await socket.send_event(events.Request(host=self.handle.address, target=path))
            assert isinstance(await socket.receive(), events.AcceptConnection)
            yield socket


class WebSocket:
    def __init__(self, stream):
        self._stream, self._protocol = stream, wsproto.WSConnection(wsproto.ConnectionType.CLIENT)

    async def send_event(self, event):
        await self._stream.send_all(self._protocol.send(event))

    async def send(self, message):
        await self.send_event(events.TextMessage(json.dumps(message)))

    async def receive(self):
        """A text message's JSON, or any other event but a ping."""
        while True:
            match next(self._protocol.events(), None):
                case None:
                    self._protocol.receive_data(await self._stream.receive_some() or None)
                case events.TextMessage(data=text):
                    return json.loads(text)
                case event if not isinstance(event, events.Ping):
                    return event


async def read_reply(stream):
    parser, body = h11.Connection(h11.CLIENT), b""
    parser.send(h11.Request(method="GET", target="/", headers=[("Host", "unused")]))
    while True:
        match parser.next_event():
            case h11.NEED_DATA:
                parser.receive_data(await stream.receive_some())
            case h11.Response() as head:
                headers = {name.decode(): value.decode() for name, value in head.headers}
            case h11.Data(data=data):
                body += data
            case h11.EndOfMessage():
                return Reply(head.status_code, headers, body.decode())


@contextlib.asynccontextmanager
async def open_api(routes, **settings):
    settings = ApiSettings(**{"port": 0} | settings)
    async with trio.open_nursery() as nursery:
        yield Api(await nursery.start(serve_api, routes, settings), settings.socket_path)
        nursery.cancel_scope.cancel()
