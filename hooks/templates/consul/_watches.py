"""Follows reads of Consul. Equal reads with an equal token share one watch, and so one connection.

A reply stands until there is a newer one: no failure takes it back. A Consul that has been away, or
has lost its state, may lack things that will soon be back. So for a while the watch is *unsettled*,
and a template that would get less than it has does not believe it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import structlog
import trio

from corelet.concurrency import keep_running
from corelet.consul import ConsulClient, ConsulError, ConsulRefusedError, Indexed
from corelet.gotemplate import Answer, Query
from corelet.hooks.templates._settings import TemplateSettings
from corelet.hooks.templates.consul._queries import DATACENTERS, OWN_NODE, Read

SETTLE_S = 60.0  # Nomad's clients register their services again within 30 s.
MAX_BLOCKING = 150  # Consul takes 200 connections from one address. Further watches poll.

_MAX_SHORT_READS = 16
_MIN_INTERVAL_S = 0.1
_POLL_S = 5.0
_MAX_POLLS_PER_S = 20
_DATACENTERS_POLL_S = 15.0

log = structlog.get_logger()


@attrs.define(eq=False)
class Watch:
    """The last reply to one read."""

    read: Read = attrs.field(repr=False)
    token: str = attrs.field(repr=False)
    readers: set[Callable[[], None]] = attrs.Factory(set)  # Each is called after a change.
    reply: Indexed | None = None
    answers: dict[Query, tuple[Answer, int]] = attrs.Factory(dict)  # From `reply`, with sizes.
    why_failing: str = ""  # It names nothing.
    detail: str = ""  # Consul's own words, which may repeat the read.
    refusals: int = 0  # In a row.
    is_unsettled: bool = False
    is_new: bool = True  # It is too young to have seen an outage that has just ended.
    settles_at: float = math.inf  # When both of those end.
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)

    def announce(self) -> None:
        for on_change in tuple(self.readers):
            on_change()


class Watches:
    """Runs a watch for as long as it has a reader."""

    def __init__(self, client: ConsulClient, settings: TemplateSettings) -> None:
        self._client, self._settings = client, settings
        self._watches: dict[tuple[Read, str], Watch] = {}
        self._blocking = 0
        self._short_reads = trio.Semaphore(_MAX_SHORT_READS)
        self._start, self._to_start = trio.open_memory_channel[Watch](math.inf)

    def join(self, read: Read, token: str, reader: Callable[[], None]) -> Watch:
        if (read, token) not in self._watches:
            self._watches[read, token] = Watch(read, token)
            self._start.send_nowait(self._watches[read, token])
        self._watches[read, token].readers.add(reader)
        return self._watches[read, token]

    def leave(self, watch: Watch, reader: Callable[[], None]) -> None:
        watch.readers.discard(reader)
        if not watch.readers:
            del self._watches[watch.read, watch.token]
            watch.scope.cancel()

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            async for watch in self._to_start:
                nursery.start_soon(self._run, watch)

    async def _run(self, watch: Watch) -> None:
        with watch.scope:
            await keep_running("a template's watch of Consul", lambda: self._follow(watch))

    async def _follow(self, watch: Watch) -> None:
        failures = 0
        while True:
            try:
                reply = await self._next_reply(watch)
            except Exception as error:
                failures += 1
                _note_failure(watch, error)
                await self._settings.consul_retry.backoff.sleep(failures)
            else:
                failures = 0
                _note_reply(watch, reply, trio.current_time())
                await trio.sleep(_MIN_INTERVAL_S)

    async def _next_reply(self, watch: Watch) -> Indexed:
        if watch.reply is None or watch.why_failing:
            return await self._read_at_once(watch)
        if watch.read.path == DATACENTERS:
            await trio.sleep(_DATACENTERS_POLL_S)
            return await self._read_at_once(watch)
        if self._blocking >= MAX_BLOCKING:
            await trio.sleep(max(_POLL_S, (len(self._watches) - MAX_BLOCKING) / _MAX_POLLS_PER_S))
            return await self._read_at_once(watch)
        left_s = max(watch.settles_at - trio.current_time(), _MIN_INTERVAL_S)
        self._blocking += 1
        try:
            wait_s = min(self._settings.block_query_wait_s, left_s)
            return await self._read(watch, index=watch.reply.index, wait_s=wait_s)
        finally:
            self._blocking -= 1

    async def _read_at_once(self, watch: Watch) -> Indexed:
        async with self._short_reads:
            return await self._read(watch)

    async def _read(self, watch: Watch, **blocking: Any) -> Indexed:
        path, params, token = watch.read.path, dict(watch.read.params), watch.token
        if path == OWN_NODE:
            own = await self._client.call("GET", "/v1/agent/self", token=token)
            path += own["Config"]["NodeName"]
        params |= _staleness(self._settings.max_stale_s)
        return await self._client.read(path, token=token, params=params, **blocking)


def _staleness(max_stale_s: float) -> dict[str, str]:
    """With `max_stale`, the Consul agent asks the leader if the server is further behind."""
    if max_stale_s == math.inf:
        return {"stale": ""}
    return {"max_stale": f"{math.ceil(max_stale_s * 1000)}ms"} if max_stale_s else {}


def _note_reply(watch: Watch, reply: Indexed, now_s: float) -> None:
    earlier, before = watch.reply, _condition(watch)
    went_back = earlier is not None and reply.index < earlier.index
    if earlier is None or went_back or watch.why_failing:
        watch.is_unsettled |= went_back
        watch.settles_at = now_s + SETTLE_S
    elif now_s >= watch.settles_at:
        watch.is_unsettled, watch.is_new, watch.settles_at = False, False, math.inf
    watch.reply, watch.why_failing, watch.detail, watch.refusals = reply, "", "", 0
    is_changed = earlier is None or earlier.value != reply.value
    if is_changed or went_back:
        watch.answers = {}
    if is_changed or before != _condition(watch):
        watch.announce()


def _condition(watch: Watch) -> Sequence[object]:
    return watch.is_unsettled, watch.is_new, watch.why_failing


def _note_failure(watch: Watch, error: Exception) -> None:
    why, watch.detail = str(error), ""
    if isinstance(error, ConsulRefusedError):
        why, watch.detail = f"Consul answered with status {error.status}", error.reason
        watch.refusals += 400 <= error.status < 500 and error.status != 429
    elif not isinstance(error, ConsulError):  # Its text may quote a value.
        why = f"internal error: {type(error).__name__}"
        if why != watch.why_failing:
            log.error("a fault in a template's lookup", error=type(error).__name__)
    watch.why_failing, watch.is_unsettled = why, True
    watch.announce()
