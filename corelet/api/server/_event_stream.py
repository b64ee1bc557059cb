"""`/v1/event/stream`. A reader is a position in the scheduler's log of events.

Services are not in that log. Their reader is told how the catalogue has changed since it looked.
"""

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

import msgspec
import trio
from starlette.responses import Response, StreamingResponse

from corelet.api._http import ApiError
from corelet.api._rules import NODE_READ, READ_JOB, READ_SERVICES
from corelet.api.server._routing import READ, ApiCall, Endpoint, WaitUntil, bad_parameter
from corelet.api.server._wire.common import Wire
from corelet.api.server._wire.events import TOPICS, EventKeys, event_keys, event_to_wire
from corelet.model import Registration

HEARTBEAT_S = 10
_NEEDS = dict.fromkeys(TOPICS, READ_JOB) | {"Node": NODE_READ, "Service": READ_SERVICES}
_EVENTS_PER_LINE = 100  # So that a reader which stalls holds little.
_FELL_BEHIND = b'{"Error":"cannot go on: this reader fell too far behind. Subscribe again."}\n'

_Encoder = Callable[[], Wire]  # It runs in a thread.


async def _stream(call: ApiCall) -> Response:
    topics = _read_topics(call.request.query_params.getlist("topic") or ["*"])
    for topic in {topic for topic, _ in topics} - {"*"}:
        call.demand(call.namespace, _NEEDS[topic])
    reader = _Reader(call, topics, call.number("index"))
    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(reader.lines(), media_type="application/json", headers=headers)


def _read_topics(texts: Iterable[str]) -> set[tuple[str, str]]:
    topics = set()
    for text in texts:
        topic, _, key = text.partition(":")
        if topic != "*" and topic not in _NEEDS:
            raise bad_parameter("topic", text, f"write * or one of {', '.join(_NEEDS)}")
        topics.add((topic, key or "*"))
    return topics


class _Reader:
    """One caller's stream, from `index` on, or with 0 from now on."""

    def __init__(self, call: ApiCall, topics: set[tuple[str, str]], index: int) -> None:
        self._call, self._topics = call, topics
        self._log, self._catalogue = call.scheduler.events, call.scheduler.catalogue
        names = {topic for topic, _ in topics}
        self._follows_log = names != {"Service"}
        self._follows_services = not names.isdisjoint({"*", "Service"})
        # An index that is no longer kept means the oldest that is.
        self._after = max(index - 1, self._log.dropped_index) if index else call.state.index
        # One who resumes may have missed any service, and so is told of them all.
        is_current = self._follows_services and not index
        self._services = {one.id: one for one in self._catalogue} if is_current else {}
        self._services_index = self._catalogue.index if is_current else 0

    async def lines(self) -> AsyncIterator[bytes]:
        heartbeat_at = trio.current_time()
        while self._after >= self._log.dropped_index or not self._follows_log:
            try:
                await self._call.guard.check_again()
            except ApiError as error:
                yield msgspec.json.encode({"Error": error.message}) + b"\n"
                return
            if trio.current_time() >= heartbeat_at:
                yield b"{}\n"
                heartbeat_at = trio.current_time() + HEARTBEAT_S
            elif self._has_batch() or self._has_service_news():
                index, encoders = self._take_batch() if self._has_batch() else self._take_services()
                for start in range(0, len(encoders), _EVENTS_PER_LINE):
                    some = encoders[start : start + _EVENTS_PER_LINE]
                    yield await trio.to_thread.run_sync(_encode, index, some)
            else:
                with trio.move_on_at(heartbeat_at):
                    await self._wait_for_news()
        yield _FELL_BEHIND

    def _has_batch(self) -> bool:
        return self._follows_log and self._log.first_after(self._after) is not None

    def _has_service_news(self) -> bool:
        return self._follows_services and self._catalogue.index != self._services_index

    async def _wait_for_news(self) -> None:
        async def wait(wait_until: WaitUntil, condition: Callable[[], object]) -> None:
            await wait_until(condition)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait, self._call.scheduler.wait_until, self._has_batch)
            nursery.start_soon(wait, self._catalogue.wait_until, self._has_service_news)

    def _take_batch(self) -> tuple[int, list[_Encoder]]:
        batch, call = self._log.first_after(self._after), self._call
        assert batch
        self._after = batch.index
        return batch.index, [
            functools.partial(event_to_wire, event, batch.index, call.node, call.scheduler.settings)
            for event in batch.events
            if self._is_wanted(event_keys(event))
        ]

    def _take_services(self) -> tuple[int, list[_Encoder]]:
        old, self._services = self._services, {one.id: one for one in self._catalogue}
        self._services_index = self._catalogue.index
        # The catalogue counts for itself, and the indexes in one stream must never fall.
        index = self._after if self._follows_log else self._services_index
        changes = [
            *(
                ("ServiceDeregistration", one)
                for one in old.values()
                if one.id not in self._services
            ),
            *(
                ("ServiceRegistration", one)
                for one in self._services.values()
                if old.get(one.id) != one
            ),
        ]
        return index, [
            functools.partial(_service_event, type_, service, index)
            for type_, service in changes
            if self._is_wanted(_service_keys(service))
        ]

    def _is_wanted(self, keys: EventKeys) -> bool:
        call = self._call
        return call.sees(keys.namespace or call.namespace, _NEEDS[keys.topic]) and any(
            (topic, key) in self._topics
            for topic in ("*", keys.topic)
            for key in ("*", keys.key, *keys.filter_keys)
        )


def _encode(index: int, encoders: Sequence[_Encoder]) -> bytes:
    return msgspec.json.encode({"Index": index, "Events": [make() for make in encoders]}) + b"\n"


def _service_keys(service: Registration) -> EventKeys:
    return EventKeys("Service", service.id, service.namespace, (service.job_id, service.name))


def _service_event(type_: str, service: Registration, index: int) -> Wire:
    keys = _service_keys(service)
    return {
        "Topic": keys.topic,
        "Type": type_,
        "Key": keys.key,
        "Namespace": keys.namespace,
        "FilterKeys": keys.filter_keys,
        "Index": index,
        "Payload": {keys.topic: service.to_wire()},
    }


ENDPOINTS = (Endpoint("/event/stream", READ, _stream, ("topic",), needs=READ_SERVICES | NODE_READ),)
