"""Gives each task a source of secrets, which lasts as long as its allocation."""

import functools
import json
import math
import time
from collections.abc import Awaitable, Callable, Set

import attrs
import trio

from corelet.concurrency import Changes, keep_running
from corelet.gotemplate import Answer, Query, QuerySource, RenderError
from corelet.hooks._interface import AllocHook, AllocSetup
from corelet.hooks.templates._inputs import digest
from corelet.hooks.templates._settings import TemplateSettings
from corelet.hooks.templates.vault._held import ISSUED, HeldSecret, Holder, Issued
from corelet.model import Allocation
from corelet.store import Store
from corelet.vault import Sessions

MAX_SECRETS = 1000  # For one task.

_Work = Callable[[], Awaitable[None]]


@attrs.define(eq=False)
class _TaskSecrets(QuerySource):
    """The templates of a task share one secret for each query, so a key matches its certificate."""

    _key: str
    _holder: Holder
    _changes: Changes
    _start: Callable[[HeldSecret], None]
    held: dict[Query, HeldSecret] = attrs.Factory(dict)

    def answer(self, query: Query) -> Answer:
        if query not in self.held and len(self.held) >= MAX_SECRETS:
            raise RenderError(f"the task's templates read over {MAX_SECRETS} secrets")
        return (self.held.get(query) or self.hold(query)).answer()

    def hold(self, query: Query) -> HeldSecret:
        key = f"{self._key}/{digest(json.dumps(query).encode())}"
        self.held[query] = HeldSecret(key, query, self._holder)
        self._start(self.held[query])
        return self.held[query]

    async def watch(self, on_change: Callable[[], None]) -> None:
        await self._changes.wait_until(on_change)  # It gives None, so this never returns.

    def keep_only(self, queries: Set[Query]) -> None:
        """A lease that is dropped runs out by itself, as the task may use it a little longer."""
        for query in self.held.keys() - queries:
            secret = self.held.pop(query)
            secret.scope.cancel()
            self._holder.store.stage(ISSUED, secret.key, None)

    def trouble(self) -> str:
        whys = (secret.why_failing for secret in self.held.values() if secret.is_held)
        why = next(filter(None, whys), "")
        return why and f"cannot keep a secret up to date: {why}. Its files stay as they are."

    def follow_new_token(self) -> None:
        for secret in self.held.values():
            secret.try_at_once()
        self._changes.announce()


class _NoVaultBlock(QuerySource):
    def answer(self, query: Query) -> Answer:
        raise RenderError("it reads Vault, and the task has no token; add a vault block to it")

    async def watch(self, on_change: Callable[[], None]) -> None:
        pass


class VaultSources(AllocHook):
    """Makes each task's data source, follows its secrets, and forgets them with the allocation."""

    def __init__(
        self,
        sessions: Sessions,
        store: Store,
        settings: TemplateSettings,
        now: Callable[[], float] = time.time,
    ) -> None:
        self._sessions, self._store, self._retry = sessions, store, settings.vault_retry
        self._now = now
        self._restored: dict[str, dict[str, Issued]] = {}  # By task, until it asks.
        self._sources: dict[str, tuple[_TaskSecrets, trio.CancelScope]] = {}
        self._start, self._to_start = trio.open_memory_channel[_Work](math.inf)

    async def restore(self) -> None:
        for key, saved in (await self._store.load(ISSUED)).items():
            self._restored.setdefault(key.rpartition("/")[0], {})[key] = saved

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            async for work in self._to_start:
                nursery.start_soon(keep_running, "a template's secret", work)

    def data_source_of(self, alloc: Allocation, task: str) -> QuerySource:
        if not any(one.name == task and one.vault for one in alloc.group.tasks):
            return _NoVaultBlock()
        if (key := f"{alloc.id}/{task}") not in self._sources:
            source, scope = self._new_source(key, alloc.id, task), trio.CancelScope()
            self._sources[key] = source, scope
            for saved in self._restored.pop(key, {}).values():
                source.hold(saved.query).restore(saved)
            work = functools.partial(self._follow_token, alloc.id, task, source, scope)
            self._start.send_nowait(work)
        return self._sources[key][0]

    async def postrun(self, setup: AllocSetup) -> None:
        for task in setup.alloc.group.tasks:
            self._forget(f"{setup.alloc.id}/{task.name}")

    async def reap(self, live_alloc_ids: frozenset[str]) -> None:
        for key in [key for key in self._restored if key.partition("/")[0] not in live_alloc_ids]:
            self._forget(key)

    def _new_source(self, key: str, alloc_id: str, task: str) -> _TaskSecrets:
        changes = Changes()
        holder = Holder(
            session=functools.partial(self._sessions.of, alloc_id, task),
            on_change=changes.announce,
            store=self._store,
            retry=self._retry,
            now=self._now,
        )
        return _TaskSecrets(key, holder, changes, lambda held: self._start.send_nowait(held.follow))

    async def _follow_token(
        self, alloc_id: str, task: str, source: _TaskSecrets, scope: trio.CancelScope
    ) -> None:
        with scope:
            while True:
                seen = self._sessions.of(alloc_id, task)
                source.follow_new_token()
                await self._sessions.wait_changed(alloc_id, task, seen)

    def _forget(self, key: str) -> None:
        for record in self._restored.pop(key, {}):
            self._store.stage(ISSUED, record, None)
        if key in self._sources:
            source, scope = self._sources.pop(key)
            source.keep_only(frozenset())
            scope.cancel()
