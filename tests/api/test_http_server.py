"""HTTP/1.1 and websockets as they are on the wire, below the routes."""

import pytest
import trio
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from wsproto import events

from corelet.api import ApiLimits
from corelet.api._http import until_disconnect
from tests.api.calling import Route, WebSocketRoute, open_api, read_reply

LARGE = bytes(range(128)) * 100_000


class App:
    def __init__(self):
        self.began, self.go, self.ended = trio.Event(), trio.Event(), trio.Event()
        self.routes = [
            Route("/echo", self.echo, methods=["GET", "PUT"]),
            Route("/large", self.large),
            Route("/empty", self.empty),
            Route("/parts", self.parts),
            Route("/wait", self.wait),
            WebSocketRoute("/socket", self.socket),
            WebSocketRoute("/deaf", self.deaf),
        ]

    async def echo(self, request):
        return PlainTextResponse(await request.body() or request.url.query)

    async def large(self, request):
        return Response(LARGE)

    async def empty(self, request):
        return Response(status_code=204)

    async def parts(self, request):
        return StreamingResponse(iter([b"one", b"", b"two"]))

    async def wait(self, request):
        try:
            async with until_disconnect(request):
                self.began.set()
                await self.go.wait()
        finally:
            self.ended.set()
        return PlainTextResponse("waited")

    async def socket(self, websocket):
        await websocket.accept()
        try:
            while (message := await websocket.receive())["type"] == "websocket.receive":
                await websocket.send_json(message.get("text") or list(message["bytes"]))
        finally:
            self.ended.set()

    async def deaf(self, websocket):
        await websocket.accept()
        try:
            await trio.sleep_forever()
        finally:
            self.ended.set()


@pytest.fixture
def app():
    return App()


@pytest.fixture
async def api(app):
    async with open_api(app.routes, limits=ApiLimits(message_bytes=10, header_bytes=500)) as api:
        yield api


async def all_replies(api, sent):
    async with await api.connect() as stream:
        await stream.send_all(sent)
        return b"".join([data async for data in stream])


async def test_requests_that_are_sent_together_are_answered_in_order(api):
    sent = api.head("PUT", "/echo", {"Content-Length": 3}) + b"one" + api.head("GET", "/empty")
    sent += api.head("HEAD", "/echo?unsent") + api.head("GET", "/echo?two", {"Connection": "close"})
    replies = (await all_replies(api, sent)).split(b"HTTP/1.1 ")[1:]
    assert [(reply[:3], reply.partition(b"\r\n\r\n")[2]) for reply in replies] == [
        (b"200", b"one"),
        (b"204", b""),
        (b"200", b""),
        (b"200", b"two"),
    ]
    assert b"content-length: 6\r\n" in replies[2] and b"\r\ndate: " in replies[2]


async def test_a_request_that_comes_during_a_wait_is_kept(api, app):
    async with await api.connect() as stream:
        await stream.send_all(api.head("GET", "/wait"))
        await app.began.wait()
        await stream.send_all(api.head("GET", "/echo?next", {"Connection": "close"}))
        await trio.testing.wait_all_tasks_blocked()
        app.go.set()
        replies = b"".join([data async for data in stream])
    assert b"\r\n\r\nwaitedHTTP/1.1 200" in replies and replies.endswith(b"\r\n\r\nnext")


async def test_a_caller_that_leaves_after_a_second_request_ends_the_first(api, app):
    async with await api.connect() as stream:
        await stream.send_all(api.head("GET", "/wait") + api.head("GET", "/echo"))
        await app.began.wait()
    await app.ended.wait()


async def test_a_body_in_chunks_is_asked_for_and_read(api):
    headers = {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
    async with await api.connect() as stream:
        await stream.send_all(api.head("PUT", "/echo", headers))
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 100")
        await stream.send_all(b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
        assert (await read_reply(stream)).text == "abc"


async def test_a_reply_larger_than_the_sockets_buffers_comes_whole(api):
    assert (await api.get("/large")).text.encode() == LARGE


async def test_a_stream_is_in_chunks_or_for_an_old_caller_ends_with_the_connection(api):
    assert (await api.get("/parts")).text == "onetwo"
    old = api.head("GET", "/parts").replace(b"HTTP/1.1", b"HTTP/1.0")
    assert (await all_replies(api, old)).endswith(b"\r\n\r\nonetwo")


async def test_an_offer_of_http2_is_answered_in_http1(api):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    async with await api.connect() as stream:
        for text in "one", "two":
            await stream.send_all(api.head("GET", f"/echo?{text}", offer))
            assert (await read_reply(stream)).text == text


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"GET /echo HTTP/1.1\r\n\r\n", 400),
        (b"GET /\xff HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (b"GET /echo HTTP/1.1\r\nPadding: " + b"x" * 500, 431),
        (b"PUT /echo HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: gzip\r\n\r\n", 501),
        (b"PUT /echo HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nz\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
    ],
)
async def test_what_is_not_http1_is_refused_and_loses_the_connection(api, sent, status):
    assert (await all_replies(api, sent)).startswith(b"HTTP/1.1 %d" % status)


@pytest.mark.parametrize("wrong", [{"Sec-WebSocket-Version": 12}, {"Sec-WebSocket-Key": ""}])
async def test_a_wrong_handshake_is_refused(api, wrong):
    assert (await api.refused_upgrade("/socket", wrong)).status == 400


async def test_a_websocket_joins_fragments_and_answers_a_ping_and_a_close(api, app):
    async with api.websocket("/socket") as socket:
        await socket.send_event(events.TextMessage("12345", message_finished=False))
        await socket.send_event(events.Ping(b"there?"))
        assert await socket.receive() == events.Pong(b"there?")
        await socket.send_event(events.TextMessage("67890"))
        await socket.send_event(events.BytesMessage(b"\1\2"))
        assert [await socket.receive(), await socket.receive()] == ["1234567890", [1, 2]]
        await socket.send_event(events.CloseConnection(1000))
        assert (await socket.receive()).code == 1000
        await app.ended.wait()


async def test_a_message_that_is_too_long_closes_the_websocket(api, app):
    async with api.websocket("/socket") as socket:
        await socket.send_event(events.TextMessage("12345678901"))
        assert (await socket.receive()).code == 1009
        await app.ended.wait()


async def test_a_route_hears_that_its_caller_has_hung_up(api, app):
    async with api.websocket("/socket"):
        pass
    await app.ended.wait()


async def test_pings_find_a_caller_that_left_with_its_input_unread(api, app, mock_clock):
    async with api.websocket("/deaf") as socket:
        for number in range(20):
            await socket.send(number)
    for _ in range(3):
        await trio.testing.wait_all_tasks_blocked(0.02)
        mock_clock.jump(10)
    await app.ended.wait()
