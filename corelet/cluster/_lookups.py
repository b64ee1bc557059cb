"""Services and variables for templates, which are read from the servers with each task's identity.

The first lookup of a thing starts a blocking query, which lasts as long as the allocation. An
answer stands until there is a newer one: no failure takes it back.

Answers are held in memory only. What reaches the disk is what a template makes of them: its file,
and in the encrypted records, digests and the values of an `env = true` template.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import structlog
import trio

from corelet.cluster.allocs._control_plane import ClusterControlPlane
from corelet.cluster.rpc import (
    CALL_BACKOFF,
    CALL_ERRORS,
    LONG_POLL_NS,
    LONG_POLL_TIMEOUT_S,
    RpcClient,
    RpcError,
    RpcErrorKind,
)
from corelet.concurrency import Changes
from corelet.gotemplate import Answer, Query, RefusedTooOftenError, ServiceSource, VariableSource
from corelet.hooks import AllocHook, AllocSetup, NoAnswerYetError
from corelet.hooks.templates import Retry
from corelet.model import Allocation, Registration, Variable, quote

Wire = Mapping[str, Any]

MAX_WATCHES = 4000  # For one task: twice what one template may look up.
_MIN_INTERVAL_S = 0.1
_DEFAULT_RETRY = Retry(attempts=0, backoff=CALL_BACKOFF)

log = structlog.get_logger()


@attrs.frozen
class _Question:
    method: str
    namespace: str
    key: str = ""
    value: str = ""


@attrs.define(eq=False)
class _Watch:
    question: _Question
    source: "ClusterDataSource"
    answer: Wire | None = None
    cache: dict[Query, Answer] = attrs.Factory(dict)  # Of what has been made from `answer`.
    why_missing: str = ""
    refusals: int = 0  # In a row.
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)


@attrs.define(eq=False)
class ClusterDataSource(ServiceSource, VariableSource):
    """Answers one task's lookups from its watches, or raises `NoAnswerYetError`."""

    alloc_id: str
    task: str
    _namespace: str
    _start: Callable[[_Watch], None]
    retry: Retry
    watches: dict[_Question, _Watch] = attrs.Factory(dict)
    changes: Changes = attrs.Factory(Changes)

    @property
    def has_variables(self) -> bool:
        return True

    def cache(self, name: str | None) -> dict[Query, Answer]:
        return self._watch_of(self._about_service(name)).cache

    def service_tags(self) -> dict[str, list[str]]:
        found = self._ask(self._about_service(None))
        stubs = [stub for space in found.get("Services") or () for stub in space["Services"] or ()]
        return dict(sorted((stub["ServiceName"], sorted(stub["Tags"] or ())) for stub in stubs))

    def instances(self, name: str) -> list[Registration]:
        found = self._ask(self._about_service(name)).get("Services") or ()
        return sorted(map(_registration, found), key=lambda service: service.id)

    def variable(self, namespace: str, path: str) -> Variable | None:
        found = self._ask(_Question("Variables.Read", namespace, "Path", path)).get("Data")
        return _variable(found) if found else None

    def variables(self, namespace: str, prefix: str) -> list[Variable]:
        found = self._ask(_Question("Variables.List", namespace, "Prefix", prefix)).get("Data")
        return [_variable(wire) for wire in found or ()]

    async def watch(self, on_change: Callable[[], None]) -> None:
        await self.changes.wait_until(on_change)  # It gives None, so this never returns.

    def _about_service(self, name: str | None) -> _Question:
        if name is None:
            return _Question("ServiceRegistration.List", self._namespace)
        return _Question("ServiceRegistration.GetService", self._namespace, "ServiceName", name)

    def _ask(self, question: _Question) -> Wire:
        watch = self._watch_of(question)
        if watch.answer is not None:
            return watch.answer
        if self.retry.is_used_up(watch.refusals):
            raise RefusedTooOftenError(f"{watch.why_missing} {self.retry.gave_up()}")
        raise NoAnswerYetError(watch.why_missing)

    def _watch_of(self, question: _Question) -> _Watch:
        watch = self.watches.pop(question, None)
        if watch is None:
            self._start(watch := _Watch(question, self))
        self.watches[question] = watch
        if len(self.watches) > MAX_WATCHES:  # The first is the one unused for the longest.
            self.watches.pop(next(iter(self.watches))).scope.cancel()
        return watch


class Lookups(AllocHook):
    """Makes each task's data source, runs its watches, and ends them with the allocation."""

    def __init__(self, rpc: RpcClient, plane: ClusterControlPlane) -> None:
        self._rpc, self._plane = rpc, plane
        self._sources: dict[tuple[str, str], ClusterDataSource] = {}
        self._start, self._new_watches = trio.open_memory_channel[_Watch](math.inf)

    def data_source_of(
        self, alloc: Allocation, task: str, retry: Retry | None = None
    ) -> ClusterDataSource:
        if (alloc.id, task) not in self._sources:
            start, retry = self._start.send_nowait, retry or _DEFAULT_RETRY
            source = ClusterDataSource(alloc.id, task, alloc.job.namespace, start, retry)
            self._sources[alloc.id, task] = source
        return self._sources[alloc.id, task]

    async def postrun(self, setup: AllocSetup) -> None:
        for task in setup.alloc.group.tasks:
            if source := self._sources.pop((setup.alloc.id, task.name), None):
                for watch in source.watches.values():
                    watch.scope.cancel()

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            async for watch in self._new_watches:
                nursery.start_soon(self._follow, watch)

    async def _follow(self, watch: _Watch) -> None:
        failures, index, backoff = 0, 0, watch.source.retry.backoff
        with watch.scope:
            while True:
                try:
                    answer = await self._query(watch, index)
                    watch.answer, index, failures = answer, max(answer.get("Index") or 0, 1), 0
                    watch.cache, watch.refusals = {}, 0
                except Exception as error:
                    why_missing = _describe(watch.question, error)
                    if why_missing != watch.why_missing and not isinstance(error, CALL_ERRORS):
                        # Only its type is logged, since the error's text may quote a secret.
                        alloc, kind = watch.source.alloc_id, type(error).__name__
                        log.error("a fault in a template's lookup", alloc=alloc, error=kind)
                    watch.why_missing, index, failures = why_missing, 0, failures + 1
                    if isinstance(error, RpcError) and error.kind is RpcErrorKind.DENIED:
                        watch.refusals += 1
                watch.source.changes.announce()
                await trio.sleep(backoff.delay_s(failures) if failures else _MIN_INTERVAL_S)

    async def _query(self, watch: _Watch, index: int) -> Wire:
        # No stale read is allowed: a value that went back would restart the task for nothing.
        question, source = watch.question, watch.source
        request = {"Namespace": question.namespace, "MinQueryIndex": index}
        request["MaxQueryTime"] = LONG_POLL_NS
        if question.key:
            request[question.key] = question.value
        token = self._plane.saved(source.alloc_id).tokens.get(source.task, "")
        timeout_s = LONG_POLL_TIMEOUT_S if index else 15
        return await self._rpc.call(question.method, request, token=token, timeout_s=timeout_s)


def _describe(question: _Question, error: Exception) -> str:
    what = "the variable" if question.method.startswith("Variables") else "the service"
    what = f"{what} {quote(question.value)}" if question.value else f"the list of {what[4:]}s"
    if not isinstance(error, CALL_ERRORS):
        return f"Missing: {what}, after an internal error: {type(error).__name__}."
    if not isinstance(error, RpcError):
        return f"Missing: {what}, since no server answers."
    if error.kind is RpcErrorKind.DENIED:
        return f"Missing: {what}, which this task may not read. Give its job an ACL policy for it."
    return f"Missing: {what}. The servers answered: {error.text}"


def _registration(wire: Wire) -> Registration:
    return Registration(
        id=wire["ID"],
        name=wire["ServiceName"],
        namespace=wire["Namespace"],
        node_id=wire["NodeID"],
        datacenter=wire["Datacenter"],
        job_id=wire["JobID"],
        alloc_id=wire["AllocID"],
        tags=tuple(wire["Tags"] or ()),
        address=wire["Address"],
        port=wire["Port"],
    )


def _variable(wire: Wire) -> Variable:
    return Variable(
        namespace=wire["Namespace"],
        path=wire["Path"],
        items=wire.get("Items") or {},
        create_index=wire["CreateIndex"],
        modify_index=wire["ModifyIndex"],
        create_time_ns=wire["CreateTime"],
        modify_time_ns=wire["ModifyTime"],
    )
