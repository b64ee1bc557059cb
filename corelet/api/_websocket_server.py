"""Speaks the websocket protocol on one connection, with wsproto, for an ASGI application."""

from typing import Any

import h11
import trio
from starlette.types import ASGIApp, Message, Scope
from wsproto import ConnectionType, events
from wsproto.connection import Connection as Protocol
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import generate_accept_token

from corelet.api._exchange import Exchange

_PING_EVERY_S = 10  # Finds a caller that left while its input was waiting to be read.
_MESSAGES_AHEAD = 10


async def serve_websocket(app: ASGIApp, scope: Scope, exchange: Exchange) -> None:
    headers = dict(scope["headers"])
    key, version = headers.get(b"sec-websocket-key"), headers.get(b"sec-websocket-version")
    is_valid = version == b"13" and scope["http_version"] == "1.1"
    if not (key and is_valid and isinstance(await exchange.next_event(), h11.EndOfMessage)):
        await exchange.refuse(400)
        return
    async with trio.open_nursery() as nursery:
        websocket = _WebSocket(exchange, key, nursery)
        await app(scope, websocket.receive, websocket.send)
        nursery.cancel_scope.cancel()


class _WebSocket:
    def __init__(self, exchange: Exchange, key: bytes, nursery: trio.Nursery) -> None:
        self._exchange, self._connection = exchange, exchange.connection
        self._key, self._nursery = key, nursery
        self._protocol, self._sending = Protocol(ConnectionType.SERVER), trio.Lock()
        self._is_accepted = False
        self._deliver, self._inbox = trio.open_memory_channel[Message](_MESSAGES_AHEAD)
        self._deliver.send_nowait({"type": "websocket.connect"})

    async def receive(self) -> Message:
        try:
            return await self._inbox.receive()
        except trio.EndOfChannel:
            return {"type": "websocket.disconnect", "code": CloseReason.ABNORMAL_CLOSURE}

    async def send(self, message: Message) -> None:
        match message["type"]:
            case "websocket.accept":
                await self._accept()
            case "websocket.send":
                text = message.get("text")
                await self._send(events.Message(message["bytes"] if text is None else text))
            case "websocket.close" if not self._is_accepted:
                await self._exchange.refuse(403)
            case "websocket.close":
                await self._close(message["code"], message["reason"])
            case "websocket.http.response.start":
                await self._exchange.start_reply(message["status"], message["headers"])
            case "websocket.http.response.body":
                is_last = not message.get("more_body")
                await self._exchange.send_body(message.get("body", b""), is_last=is_last)

    async def _close(self, code: int, reason: str | None) -> None:
        async with self._sending:
            if self._protocol.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING):
                data = self._protocol.send(events.CloseConnection(code, reason))
                await self._connection.write(data)

    async def _accept(self) -> None:
        headers = [(b"upgrade", b"WebSocket"), (b"connection", b"Upgrade")]
        headers.append((b"sec-websocket-accept", generate_accept_token(self._key)))
        await self._exchange.inform(101, headers)
        self._is_accepted = True
        self._nursery.start_soon(self._read)
        self._nursery.start_soon(self._keep_pinging)

    async def _send(self, event: events.Event) -> None:
        async with self._sending:
            if self._protocol.state is ConnectionState.OPEN:
                await self._connection.write(self._protocol.send(event))

    async def _keep_pinging(self) -> None:
        while True:
            await self._send(events.Ping())
            await trio.sleep(_PING_EVERY_S)

    async def _read(self) -> None:
        with self._deliver:
            if closing := await self._deliver_messages():
                await self._close(closing.code, closing.reason)
                self._connection.end()

    async def _deliver_messages(self) -> events.CloseConnection | None:
        """Give how to close the websocket, or None if the caller has hung up."""
        parts: list[Any] = []
        size = 0
        self._protocol.receive_data(self._exchange.protocol.trailing_data[0])
        while True:
            for event in self._protocol.events():
                match event:
                    case events.CloseConnection():
                        return event
                    case events.Ping():
                        await self._send(event.response())
                    case events.Message():
                        size += len(event.data)
                        if size > self._connection.limits.message_bytes:
                            return events.CloseConnection(CloseReason.MESSAGE_TOO_BIG)
                        if event.data:
                            parts.append(event.data)
                        if event.message_finished:
                            await self._deliver.send(_received(event, parts))
                            parts, size = [], 0
            if not (data := await self._connection.read()):
                return None
            self._protocol.receive_data(data)


def _received(last: events.Message[Any], parts: list[Any]) -> Message:
    if isinstance(last, events.TextMessage):
        return {"type": "websocket.receive", "text": "".join(parts)}
    return {"type": "websocket.receive", "bytes": b"".join(parts)}
