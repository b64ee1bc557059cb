"""The limits of the API and the command line. Each figure is the one in docs/limits.md."""

import base64
import contextlib
import functools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
from starlette.websockets import WebSocketDisconnect
from wsproto import events

from corelet.agent._serving import _usual_socket
from corelet.api._http import json_response, read_json
from corelet.runtime.operations import OperationError
from corelet.runtime.operations._files import AllocFiles
from tests.agent.test_log import lines_of
from tests.api.calling import Route, WebSocketRoute, open_api, read_reply
from tests.api.server.calls import Api
from tests.limits.capped import case_id, check_limit, slow
from tests.scheduler.harness import Site, wire_job

KIB, MIB = 1 << 10, 1 << 20


def refusal(reply):
    return "" if reply.status == 200 else f"{reply.status} {reply.text}"


async def accept(request):
    await read_json(request)
    return json_response(None)


async def measure(websocket):
    await websocket.accept()
    with contextlib.suppress(WebSocketDisconnect):
        await websocket.send_json(len(await websocket.receive_text()))
        await websocket.receive_text()


ROUTES = [Route("/", accept, methods=["PUT"]), WebSocketRoute("/socket", measure)]


async def put(body, headers=None):
    async with open_api(ROUTES) as api, await api.connect() as stream:

        async def send():
            with contextlib.suppress(trio.BrokenResourceError):  # A refusal may come first.
                await stream.send_all(api.head("PUT", "/", {"Content-Length": len(body)}) + body)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            reply = await read_reply(stream)
            nursery.cancel_scope.cancel()
        return refusal(reply)


async def body(size):
    return await put(b"1".ljust(size))


async def nested_body(depth):
    return await put(b"[" * depth + b"]" * depth)


async def url_and_headers(size):
    async with open_api(ROUTES) as api:
        others = len(f"/Host{api.handle.address}Content-Length1Padding")
        return refusal(await api.call("PUT", "/", b"1", {"Padding": "x" * (size - others)}))


async def connections(count):
    async with open_api(ROUTES) as api, contextlib.AsyncExitStack() as held:
        for _ in range(count - 1):
            stream = await held.enter_async_context(await api.connect())
            await stream.send_all(api.head("PUT", "/", {"Content-Length": 1}) + b"1")
            assert (await read_reply(stream)).status == 200
        return refusal(await api.call("PUT", "/", b"1"))


async def websocket_message(size):
    async with open_api(ROUTES) as api, api.websocket("/socket") as socket:
        await socket.send_event(events.TextMessage("x" * size))
        answer = await socket.receive()
        return "" if answer == size else type(answer).__name__


def with_scheduler(attempt):
    @functools.wraps(attempt)
    async def run(size):
        async with Site().running() as site:
            return await attempt(size, site, Api(site.scheduler))

    return run


async def dispatch(site, api, query="", **fields):
    await site.run(Type="batch", ParameterizedJob={"Payload": "optional"})
    return refusal(await api.send("PUT", f"job/j/dispatch{query}", {"JobID": "j", **fields}))


@with_scheduler
async def payload(size, site, api):
    return await dispatch(site, api, Payload=base64.b64encode(bytes(size)).decode())


@with_scheduler
async def idempotency_token(size, site, api):
    return await dispatch(site, api, f"?idempotency_token={'x' * size}")


@with_scheduler
async def prefix_of_an_id(size, site, api):
    return await dispatch(site, api, IdPrefixTemplate="x" * size)


@with_scheduler
async def unfinished_children(count, site, api):
    await site.run(Type="batch", ParameterizedJob={"Payload": "optional"}, count=1, memory=10**6)
    for _ in range(count - 1):
        await api.put("job/j/dispatch", {"JobID": "j"})
    return refusal(await api.send("PUT", "job/j/dispatch", {"JobID": "j"}))


@with_scheduler
async def scaling_message(size, site, api):
    await site.run()
    request = {"Target": {"Group": "g"}, "Message": "x" * (size - len('["",{}]')), "Meta": {}}
    return refusal(await api.send("PUT", "job/j/scale", request))


@with_scheduler
async def source_of_a_job(size, site, api):
    submission = {"Source": "x" * size, "Format": "hcl2"}
    return (await api.put("jobs", {"Job": wire_job(), "Submission": submission}))["Warnings"]


@with_scheduler
async def items_of_a_variable(size, site, api):
    return refusal(await api.send("PUT", "var/a", {"Items": {"a": "x" * (size - 1)}}))


@with_scheduler
async def variables(count, site, api):
    for number in range(count - 1):
        await site.scheduler.variables.put("default", f"v{number}", {"a": "b"})
    return refusal(await api.send("PUT", "var/last", {"Items": {"a": "b"}}))


@with_scheduler
async def matches_of_a_search(count, site, api):
    for number in range(count):
        await site.run(f"j{number}", count=0)
    found = await api.put("search", {"Prefix": "j", "Context": "jobs"})
    assert len(found["Matches"]["jobs"]) == 20
    return "truncated" * found["Truncations"]["jobs"]


def in_files(look):
    try:
        look(AllocFiles(Path.cwd(), ()))
    except OperationError as error:
        return str(error)


def names_in_a_path(count):
    path = "/".join(["d"] * count)
    os.makedirs(path, exist_ok=True)
    return in_files(lambda files: files.stat(path))


def entries_of_a_directory(count):
    for number in range(len(os.listdir()), count):
        os.mknod(str(number))
    return in_files(lambda files: files.entries("/"))


def value_in_the_log(size):
    (line,) = lines_of(("info", "m", {"v": "x" * size}))
    return "" if "x" * size in line else line.replace("x", "")


def path_of_the_socket(size):
    return "" if _usual_socket(SimpleNamespace(socket=Path("/" + "x" * (size - 1)))) else "TCP only"


@pytest.mark.parametrize(
    ("attempt", "most", "words"),
    [
        (body, 8 * MIB, "413"),
        (nested_body, 100, "400"),
        (url_and_headers, 64 * KIB, "431"),
        slow(connections, 512, "429"),
        (websocket_message, MIB, "CloseConnection"),
        (payload, 16 * KIB, "16384"),
        (idempotency_token, 256, "256"),
        (prefix_of_an_id, 256, "256"),
        slow(unfinished_children, 10_000, "10000"),
        (scaling_message, 16 * KIB, "16384"),
        (source_of_a_job, MIB, "not kept"),
        (items_of_a_variable, 64 * KIB, "65536"),
        slow(variables, 10_000, "10000"),
        (matches_of_a_search, 20, "truncated"),
        (names_in_a_path, 256, "256"),
        slow(entries_of_a_directory, 100_000, "100000"),
        (value_in_the_log, 8192, "..."),
        (path_of_the_socket, 107, "TCP only"),
    ],
    ids=case_id,
)
def test_limit(attempt, most, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_limit(attempt, most, words)
