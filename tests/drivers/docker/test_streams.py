"""What the engine sends cannot hold up the agent, and a fault in reading it is contained."""

import json
import types

import pytest
import trio
import trio.testing

from corelet.drivers import DriverError
from corelet.drivers.docker._credentials import ANONYMOUS
from corelet.drivers.docker._engine import MAX_MESSAGE_BYTES, Messages, _read_status
from corelet.drivers.docker._events import EngineEvents
from corelet.drivers.docker._frames import STDOUT, Frames, frame, stream_pair
from corelet.drivers.docker._pulls import Progress, Pulls
from corelet.drivers.docker._syntax import Image


def stream_of(data):
    """It stays open."""
    stream = trio.testing.MemoryReceiveStream()
    stream.put_data(data)
    return stream


def engine_that(*answers):
    """Each request gets the next of these: an error, or the messages of a stream."""
    answers = list(answers)

    async def open_(*_arguments, **_options):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return stream_of(b"".join(json.dumps(message).encode() + b"\n" for message in answer))

    return types.SimpleNamespace(open=open_, endpoint="unix://test")


@pytest.mark.parametrize(("reader", "item"), [(Messages, b"\n"), (Frames, frame(STDOUT, b""))])
async def test_what_has_arrived_already_is_read_with_checkpoints(reader, item):
    items = reader(stream_of(item * 2))
    await anext(items)
    with trio.testing.assert_checkpoints():
        await anext(items)


@pytest.mark.parametrize("pair", [stream_pair, trio.testing.memory_stream_pair])
@pytest.mark.parametrize("cut", range(22, 29))
async def test_no_byte_of_the_body_is_read_with_the_head(nursery, pair, cut):
    answer = b"HTTP/1.0 200 OK\r\nA: bcd\r\n\r\nbody\r\n\r\n"
    ours, engines = pair()

    async def answer_in_two():
        await engines.send_all(answer[:cut])
        await trio.testing.wait_all_tasks_blocked()
        await engines.send_all(answer[cut:])
        await engines.aclose()

    nursery.start_soon(answer_in_two)
    async with ours:
        assert await _read_status(ours) == 200
        assert b"".join([data async for data in ours]) == b"body\r\n\r\n"


async def test_a_frame_over_the_limit_ends_the_stream_unread(autojump_clock):
    largest = bytes(MAX_MESSAGE_BYTES)
    stream = stream_of(frame(STDOUT, largest) + frame(STDOUT, largest + b"x")[:100])
    with trio.fail_after(1):
        assert [len(payload) async for _, payload in Frames(stream)] == [len(largest)]


async def test_a_message_that_is_nested_too_deep_is_skipped():
    messages = Messages(stream_of(b"[" * 100_000 + b'\n{"a": 1}\n'))
    assert [await anext(messages), await anext(messages)] == [{}, {"a": 1}]


async def test_events_are_followed_again_after_a_fault(autojump_clock):
    died = {"Action": "die", "Actor": {"Attributes": {"corelet.run_id": "r", "exitCode": "3"}}}
    events = EngineEvents(engine_that(RuntimeError("planted"), [died]), "agent")
    with events.watch("r") as watch, trio.move_on_after(60):
        await events.follow()
    assert watch.exit_code == 3


async def test_an_engine_that_is_back_is_followed_within_a_second(autojump_clock):
    died = {"Action": "die", "Actor": {"Attributes": {"corelet.run_id": "r", "exitCode": "0"}}}
    events = EngineEvents(engine_that(*[DriverError("away")] * 20, [died]), "agent")
    with events.watch("r") as watch, trio.move_on_after(20):
        await events.follow()
    assert watch.exit_code == 0


async def test_a_fault_in_a_pull_goes_to_its_task_and_the_next_pull_works(autojump_clock):
    engine = engine_that(RuntimeError("planted"), [{"errorDetail": {"message": "x" * 10_000}}])
    async with trio.open_nursery() as nursery:
        pulls = Pulls(engine, nursery.start_soon, silence_s=60)
        for pattern in ("internal error: .*planted", "^cannot pull a:1: x{1983}$"):
            with pytest.raises(DriverError, match=pattern):
                await pulls.pull(Image("a", "1"), ANONYMOUS, print)


@pytest.mark.parametrize(
    ("statuses", "text"),
    [
        ("Downloading", "0 of 1 layers downloaded, 1.0 MB received"),
        ("Downloading,Download complete", "1 of 1 layers downloaded, 3.0 MB received, unpacking"),
        ("Download complete", "1 of 1 layers downloaded, unpacking"),
        ("Already exists", "1 of 1 layers downloaded, unpacking"),
    ],
)
def test_progress_needs_no_pull_complete_which_containerd_may_not_send(statuses, text):
    progress, detail = Progress(), {"current": 10**6, "total": 3 * 10**6}
    for status in ["Pulling fs layer", *statuses.split(",")]:
        progress.note({"status": status, "id": "layer", "progressDetail": detail})
    assert str(progress) == text
