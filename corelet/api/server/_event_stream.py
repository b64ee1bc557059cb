"""`/v1/event/stream`. A reader is only a position in the scheduler's log of events."""

import functools
from collections.abc import AsyncIterator, Iterable, Sequence

import msgspec
import trio
from starlette.responses import Response, StreamingResponse

from corelet.api._http import ApiError
from corelet.api._rules import NODE_READ, READ_JOB, READ_SERVICES
from corelet.api.server._routing import READ, ApiCall, Endpoint, bad_parameter
from corelet.api.server._wire.events import TOPICS, event_keys, event_to_wire
from corelet.scheduler import Event

HEARTBEAT_S = 10
_NEEDS = dict.fromkeys(TOPICS, READ_JOB) | {"Node": NODE_READ, "Service": READ_SERVICES}
_EVENTS_PER_LINE = 100  # So that a reader which stalls holds little.
_FELL_BEHIND = b'{"Error":"cannot go on: this reader fell too far behind. Subscribe again."}\n'


async def _stream(call: ApiCall) -> Response:
    topics = _read_topics(call.request.query_params.getlist("topic") or ["*"])
    for topic in {topic for topic, _ in topics} - {"*"}:
        call.demand(call.namespace, _NEEDS[topic])
    index = call.number("index")
    # An index that is no longer kept means the oldest that is, and none means from now on.
    after = max(index - 1, call.scheduler.events.dropped_index) if index else call.state.index
    return StreamingResponse(
        _lines(call, topics, after),
        media_type="application/json",
        headers={"Cache-Control": "no-cache"},
    )


def _read_topics(texts: Iterable[str]) -> set[tuple[str, str]]:
    topics = set()
    for text in texts:
        topic, _, key = text.partition(":")
        if topic != "*" and topic not in TOPICS:
            raise bad_parameter("topic", text, f"write * or one of {', '.join(TOPICS)}")
        topics.add((topic, key or "*"))
    return topics


async def _lines(call: ApiCall, topics: set[tuple[str, str]], after: int) -> AsyncIterator[bytes]:
    scheduler, log = call.scheduler, call.scheduler.events

    def is_wanted(event: Event) -> bool:
        keys = event_keys(event)
        rule = _NEEDS[keys.topic]
        is_seen = call.sees(keys.namespace or call.namespace, rule)
        return is_seen and any(
            (topic, key) in topics
            for topic in ("*", keys.topic)
            for key in ("*", keys.key, *keys.filter_keys)
        )

    def encode(index: int, events: Sequence[Event]) -> bytes:
        wires = [event_to_wire(event, index, node, scheduler.settings) for event in events]
        return msgspec.json.encode({"Index": index, "Events": wires}) + b"\n"

    heartbeat_at = trio.current_time()
    while after >= log.dropped_index:
        try:
            await call.guard.check_again()
        except ApiError as error:
            yield msgspec.json.encode({"Error": error.message}) + b"\n"
            return
        if trio.current_time() >= heartbeat_at:
            yield b"{}\n"
            heartbeat_at = trio.current_time() + HEARTBEAT_S
        elif (batch := log.first_after(after)) is None:
            with trio.move_on_at(heartbeat_at):
                await scheduler.wait_until(functools.partial(log.first_after, after))
        else:
            after, node = batch.index, call.node
            wanted = [event for event in batch.events if is_wanted(event)]
            for start in range(0, len(wanted), _EVENTS_PER_LINE):
                events = wanted[start : start + _EVENTS_PER_LINE]
                yield await trio.to_thread.run_sync(encode, after, events)
    yield _FELL_BEHIND


ENDPOINTS = (Endpoint("/event/stream", READ, _stream, ("topic",), needs=READ_SERVICES | NODE_READ),)
