"""The gRPC client, against a server in memory."""

import base64
import contextlib
import struct

import pytest
import trio
import trio.testing

from corelet.runtime.plugins.grpc import (
    Channel,
    ChannelClosedError,
    GrpcError,
    Method,
    build_messages,
)
from corelet.runtime.plugins.grpc._channel import MAX_MESSAGE_BYTES
from tests.runtime.plugins.grpc_server import Server

messages = build_messages(
    {
        "Blob": "1 data bytes",
        "Mixed": "1 flag ?bool, 2 number ?int64, 3 by_name {Blob}, 4 words *string",
        "Status": "3 details *Any",
        "Any": "1 type string, 2 value bytes",
    }
)
Blob = messages.Blob
ECHO, OTHER = (Method(f"/test.Service/{name}", Blob, Blob) for name in ("Echo", "Other"))


@contextlib.asynccontextmanager
async def connected(other):
    """`other` serves OTHER."""

    async def handle(path, call):
        if path == OTHER.path:
            return await other(call)
        await call.send(await call.receive(Blob))
        return None

    ours, theirs = trio.testing.memory_stream_pair()
    async with trio.open_nursery() as nursery:
        channel = Channel(ours)
        channel.theirs = theirs
        nursery.start_soon(Server(theirs, handle).serve)
        nursery.start_soon(channel.serve)
        yield channel
        nursery.cancel_scope.cancel()


def test_a_choice_knows_false_from_absent():
    mixed = messages.Mixed(flag=False, by_name={"a": Blob(data=b"x")}, words=["w"])
    again = messages.Mixed.FromString(mixed.SerializeToString())
    assert (again.WhichOneof("choice"), again.by_name["a"].data) == ("flag", b"x")
    assert messages.Mixed().WhichOneof("choice") is None


async def test_a_message_of_the_largest_size_passes_both_windows():
    data = bytes(MAX_MESSAGE_BYTES - 5)
    async with connected(None) as channel:
        assert (await channel.call(ECHO, data=data)).data == data


async def test_a_stream_that_is_not_read_is_held_back_and_holds_up_no_other_call():
    sent, ended = [], trio.Event()

    async def flood(call):
        try:
            while True:
                await call.send(Blob(data=bytes(10_000)))
                sent.append(1)
        finally:
            ended.set()

    async with connected(flood) as channel:
        with channel.open(OTHER) as call:
            await call.send(is_last=True)
            await trio.testing.wait_all_tasks_blocked()
            assert 0 < len(sent) < 10
            assert (await channel.call(ECHO, data=b"x")).data == b"x"
            assert [len((await call.receive()).data) for _ in range(30)] == [10_000] * 30
        await ended.wait()  # Leaving the block cancels it on the server.


async def test_a_status_has_its_message_and_details():
    status = messages.Status(details=[{"type": "host/a.b.Detail", "value": b"\x08\x01"}])
    details = base64.b64encode(status.SerializeToString()).rstrip(b"=")

    async def fail(call):
        return {"grpc-status": "9", "grpc-message": "no%0Aluck", "grpc-status-details-bin": details}

    async with connected(fail) as channel:
        with pytest.raises(GrpcError, match="no\nluck") as caught:
            await channel.call(OTHER)
    assert (caught.value.code, caught.value.details) == (9, {"Detail": b"\x08\x01"})


@pytest.mark.parametrize(
    ("data", "trailers", "words"),
    [
        (b"", None, "exactly one reply"),
        (bytes(10), None, "exactly one reply"),
        (struct.pack(">BI", 0, 9) + b"\n", None, "cut short"),
        (struct.pack(">BI", 0, 2) + b"\xff\xff", None, "cannot be decoded"),
        (struct.pack(">BI", 0, MAX_MESSAGE_BYTES + 1), None, "over 4 MB"),
        (struct.pack(">BI", 1, 0), None, "compressed"),
        (bytes(5), {"grpc-status": "fine"}, "no gRPC status"),
    ],
)
async def test_nonsense_fails_only_its_own_call(data, trailers, words):
    async def babble(call):
        await call.send_raw(data)
        return trailers

    async with connected(babble) as channel:
        with pytest.raises(GrpcError, match=words):
            await channel.call(OTHER)
        assert (await channel.call(ECHO, data=b"x")).data == b"x"


async def test_the_end_of_the_connection_fails_open_calls_and_later_ones():
    async def hang_up(call):
        await channel.theirs.aclose()

    async with connected(hang_up) as channel:
        for method in OTHER, ECHO:
            with pytest.raises(ChannelClosedError, match="closed the connection"):
                await channel.call(method)
