"""What a joined node sends on to a server. Here the server is a second listener of ours."""

import contextlib
import socket
from types import SimpleNamespace

import trio
import trio.testing
from starlette.responses import JSONResponse, StreamingResponse
from starlette.websockets import WebSocket

from corelet.api.joined import Proxy, joined_routes
from corelet.api.joined._websocket import carry_messages
from tests.api.calling import Route, WebSocketRoute, open_api

OPERATOR = "the operator's"


async def echo(request):
    seen = {
        "target": request.scope["raw_path"].decode() + "?" + request.url.query,
        "headers": dict(request.headers),
        "body": (await request.body()).decode(),
    }
    return JSONResponse(seen, 201, {"X-Nomad-Index": "7", "Set-Cookie": "a=b"})


@contextlib.asynccontextmanager
async def open_node(*routes, before=()):
    everything = Route("/{rest:path}", echo, methods=["GET", "PUT"])
    async with open_api([*routes, everything]) as server:
        proxy = Proxy(lambda: [*before, server.handle.url], lambda: None, server_name="unused")
        operations = SimpleNamespace(node=SimpleNamespace(id="here"))
        async with open_api(joined_routes([], operations, proxy), operator_token=OPERATOR) as node:
            yield node


async def test_the_request_goes_as_it_came_with_only_the_callers_token():
    async with open_node() as node:
        headers = {"X-Nomad-Token": "mine", "Cookie": "a=b", "X-Forwarded-For": "elsewhere"}
        reply = await node.call("PUT", "/v1/job/a%2Fb?x=%20&y", b"text", headers)
        as_operator = await node.get("/v1/jobs", {"Authorization": f"Bearer {OPERATOR}"})
    seen = reply.json()
    assert (seen["target"], seen["body"]) == ("/v1/job/a%2Fb?x=%20&y", "text")
    assert seen["headers"].keys() == {"host", "content-length", "x-nomad-token"}
    assert (reply.status, reply.headers["x-nomad-index"]) == (201, "7")
    assert "set-cookie" not in reply.headers
    assert reply.headers["content-security-policy"] == "sandbox"
    assert as_operator.json()["headers"].keys() == {"host"}


async def test_a_route_about_an_agent_means_this_one():
    async with open_node() as node:
        for path in "/v1/agent/join", "/v1/%61gent/keyring/list", "/v1/corelet/x", "/elsewhere":
            assert (await node.get(path)).status == 404
        for query, sent in ("", "node_id=here&"), ("server_id=leader", "server_id=leader"):
            reply = await node.get(f"/v1/agent/monitor?{query}")
            assert reply.json()["target"] == f"/v1/agent/monitor?{sent}"


async def test_a_server_that_refuses_connections_is_passed_over():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with open_node(before=[f"http://127.0.0.1:{deaf.getsockname()[1]}"]) as node:
            assert (await node.call("PUT", "/v1/jobs")).status == 201


async def serve(nursery, handler):
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, handler, [listener])
    return f"http://127.0.0.1:{listener.socket.getsockname()[1]}"


async def test_after_a_caller_gives_up_on_a_silent_server_the_next_is_tried(nursery):
    asked, left = trio.Event(), trio.Event()

    async def say_nothing(stream):
        async for _ in stream:
            asked.set()
        left.set()

    async with open_node(before=[await serve(nursery, say_nothing)]) as node:
        async with await node.connect() as caller:
            await caller.send_all(node.head("GET", "/v1/jobs"))
            await asked.wait()
        await left.wait()
        assert (await node.get("/v1/jobs")).status == 201


async def test_a_write_that_may_have_arrived_is_not_sent_again(nursery):
    async def hang_up(stream):
        await stream.receive_some()

    url = await serve(nursery, hang_up)
    async with open_node(before=[url]) as one, open_node(before=[url]) as other:
        write, read = await one.call("PUT", "/v1/jobs"), await other.get("/v1/jobs")
    assert (write.status, read.status) == (502, 201)
    assert "cannot tell whether the server took the request" in write.text


async def test_a_stream_ends_at_the_server_when_its_reader_leaves():
    has_ended = trio.Event()

    async def lines():
        try:
            yield b"first\n"
            await trio.sleep_forever()
        finally:
            has_ended.set()

    async def stream(request):
        return StreamingResponse(lines())

    async with open_node(Route("/v1/event/stream", stream)) as node:
        async with await node.connect() as caller:
            await caller.send_all(node.head("GET", "/v1/event/stream"))
            received = b""
            while b"first" not in received:
                received += await caller.receive_some()
        await has_ended.wait()


async def test_a_websocket_carries_messages_and_the_reason_for_its_end():
    async def answer_once(websocket):
        await websocket.accept()
        await websocket.send_json({"got": await websocket.receive_json()})
        await websocket.close(4003, "that is all")
        await websocket.receive()

    async with open_node(WebSocketRoute("/v1/job/a/action", answer_once)) as node:
        async with node.websocket("/v1/job/a/action") as caller:
            await caller.send("hello")
            assert await caller.receive() == {"got": "hello"}
            ending = await caller.receive()
        refusal = await node.refused_upgrade("/v1/job/a/other")
    assert (ending.code, ending.reason) == (4003, "that is all")
    assert (refusal.status, refusal.text[:28]) == (404, "cannot serve /v1/job/a/other")


async def test_a_caller_may_leave_in_the_moment_that_the_server_closes():
    incoming = iter([{"type": "websocket.connect"}, {"type": "websocket.disconnect"}])
    sent = []

    async def receive():
        return next(incoming)

    async def send(message):
        sent.append(message["type"])

    async def read_a_close(size):
        with trio.CancelScope(shield=True):  # The bytes came before the cancellation.
            await trio.testing.wait_all_tasks_blocked()
        return b"\x88\x02\x03\xe8"

    caller = WebSocket({"type": "websocket"}, receive, send)
    await carry_messages(caller, SimpleNamespace(read=read_a_close))
    assert sent == ["websocket.accept"]
