"""One HTTP request and its reply, between h11's events and ASGI's messages."""

import time
from collections.abc import Iterable

import h11
import trio
from starlette.types import Message

from corelet.api._connection import Connection

_WITHOUT_BODY = (204, 304)


class Exchange:
    def __init__(self, connection: Connection, protocol: h11.Connection) -> None:
        self.connection, self.protocol = connection, protocol
        self.is_head = False
        self._has_body = True
        self._head = b""  # Of a reply whose length is known: it goes in one write with the body.

    async def next_event(self) -> object:
        """Give h11's next event. A request that it cannot read is refused, and gives None."""
        try:
            while (event := self.protocol.next_event()) is h11.NEED_DATA:
                if self.protocol.they_are_waiting_for_100_continue:
                    await self.inform(100, [])
                self.protocol.receive_data(await self.connection.read())
        except h11.RemoteProtocolError as error:
            await self.refuse(error.error_status_hint)
            return None
        return event

    async def receive(self) -> Message:
        if self.protocol.their_state is h11.SEND_BODY:
            match await self.next_event():
                case h11.Data(data=data):
                    return {"type": "http.request", "body": bytes(data), "more_body": True}
                case h11.EndOfMessage():
                    return {"type": "http.request", "body": b"", "more_body": False}
        else:
            await self._wait_caller_gone()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self.start_reply(message["status"], message.get("headers", ()))
        else:
            await self.send_body(message.get("body", b""), is_last=not message.get("more_body"))

    async def inform(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        reply = h11.InformationalResponse(status_code=status, headers=headers)
        await self.connection.write(self.protocol.send(reply))

    async def refuse(self, status: int) -> None:
        if self.protocol.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            await self.start_reply(status, [(b"content-length", b"0"), (b"connection", b"close")])
            await self.send_body(b"", is_last=True)

    async def start_reply(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        fields = [(name, value.strip()) for name, value in headers]
        fields.append((b"date", time.strftime("%a, %d %b %Y %T GMT", time.gmtime()).encode()))
        self._has_body = not (self.is_head or status in _WITHOUT_BODY)
        head = self.protocol.send(h11.Response(status_code=status, headers=fields))
        if any(name == b"content-length" for name, _ in fields):
            self._head = head
        else:
            await self.connection.write(head)

    async def send_body(self, body: bytes, *, is_last: bool) -> None:
        data, self._head = self._head, b""
        if body and self._has_body:
            data += self.protocol.send(h11.Data(body))
        if is_last:
            data += self.protocol.send(h11.EndOfMessage())
        if data:
            await self.connection.write(data)

    async def _wait_caller_gone(self) -> None:
        """What it sends meanwhile is its next request, of which only so much is kept."""
        while len(self.protocol.trailing_data[0]) <= self.connection.limits.header_bytes:
            if not (data := await self.connection.read()):
                return
            self.protocol.receive_data(data)
        await trio.sleep_forever()
