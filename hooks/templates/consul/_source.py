"""Gives each task a source of Consul's data, which lasts as long as its allocation."""

import contextlib
import functools
from collections.abc import Callable, Set

import attrs

from corelet.concurrency import Changes
from corelet.consul import ConsulClient
from corelet.gotemplate import (
    Answer,
    NoAnswerYetError,
    Query,
    QuerySource,
    RefusedTooOftenError,
)
from corelet.hooks._interface import AllocHook, AllocSetup
from corelet.hooks.templates._settings import Retry, TemplateSettings
from corelet.hooks.templates.consul._queries import Plan, Read, plan_of
from corelet.hooks.templates.consul._replies import size_of
from corelet.hooks.templates.consul._watches import Watch, Watches
from corelet.model import Allocation


@attrs.define(eq=False)
class _TaskReads(QuerySource):
    """Answers one task's queries from the watches that it shares with others."""

    _watches: Watches
    _token: Callable[[], str]
    _retry: Retry
    _plans: dict[Query, Plan] = attrs.Factory(dict)
    _joined: dict[Read, Watch] = attrs.Factory(dict)
    _last: dict[Query, Answer] = attrs.Factory(dict)  # It outlasts a deleted key, and a token.
    _changes: Changes = attrs.Factory(Changes)

    def answer(self, query: Query) -> Answer:
        plan, watch = self._follow(query)
        if found := _answer_from(watch, query, plan):
            answer, size = found
            if size or not plan.waits_for_content:
                self._last[query] = answer
        if query in self._last:
            return self._last[query]
        if not watch.why_failing:
            raise NoAnswerYetError(f"Missing: {plan.name}" if found else "")
        why = ": ".join(filter(None, (watch.why_failing, watch.detail))).rstrip(".")
        if self._retry.is_used_up(watch.refusals):
            raise RefusedTooOftenError(f"Missing: {plan.name}: {why}. {self._retry.gave_up()}")
        raise NoAnswerYetError(f"Missing: {plan.name}: {why}.")

    def doubts(self, query: Query, earlier_mark: str) -> bool:
        plan, watch = self._follow(query)
        if not (watch.is_unsettled or watch.is_new) or plan.waits_for_content:
            return False
        with contextlib.suppress(NoAnswerYetError):
            _answer_from(watch, query, plan)
        if not watch.reply or not (found := watch.answers.get(query)):
            return False
        size, index = map(int, earlier_mark.split())
        # The index tells of a loss of state that came while no agent was watching.
        return found[1] < size and (watch.is_unsettled or watch.reply.index < index)

    def trouble(self) -> str:
        whys = (watch.why_failing for watch in self._joined.values())
        why = next(filter(None, whys), "").rstrip(".")
        return why and f"cannot follow Consul: {why}. The templates' files stay as they are."

    async def watch(self, on_change: Callable[[], None]) -> None:
        await self._changes.wait_until(on_change)  # It gives None, so this never returns.

    def keep_only(self, queries: Set[Query]) -> None:
        for query in self._plans.keys() - queries:
            del self._plans[query]
            self._last.pop(query, None)
        for read in self._joined.keys() - {plan.read for plan in self._plans.values()}:
            self._watches.leave(self._joined.pop(read), self._changes.announce)

    def _follow(self, query: Query) -> tuple[Plan, Watch]:
        if query not in self._plans:
            self._plans[query] = plan_of(query)
        plan, token, reader = self._plans[query], self._token(), self._changes.announce
        earlier = self._joined.get(plan.read)
        if earlier is None or earlier.token != token:
            watch = self._joined[plan.read] = self._watches.join(plan.read, token, reader)
            if earlier:  # Consul has lost the old token, and perhaps more.
                watch.is_unsettled |= earlier.is_unsettled and watch.is_new
                self._watches.leave(earlier, reader)
        return plan, self._joined[plan.read]


def _answer_from(watch: Watch, query: Query, plan: Plan) -> tuple[Answer, int] | None:
    """Give the answer and its size, or None if Consul has not replied."""
    if watch.reply and query not in watch.answers:
        try:
            shaped = plan.shape(watch.reply.value)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise NoAnswerYetError(f"Missing: {plan.name}: the reply is not Consul's.") from None
        size = size_of(shaped)
        watch.answers[query] = Answer.of(shaped, mark=f"{size} {watch.reply.index}"), size
    return watch.answers.get(query)


class ConsulSources(AllocHook):
    """Makes each task's data source, runs the watches, and ends them with the allocation.

    `token_of` gives the present token of an allocation's task, or "" to send none.
    """

    def __init__(
        self, client: ConsulClient, token_of: Callable[[str, str], str], settings: TemplateSettings
    ) -> None:
        self._watches, self._token_of = Watches(client, settings), token_of
        self._retry = settings.consul_retry
        self._lent_token = client.settings.token if settings.lends_consul_token else ""
        self._sources: dict[tuple[str, str], _TaskReads] = {}

    async def restore(self) -> None:
        """Nothing that was read from Consul is saved."""

    async def serve(self) -> None:
        await self._watches.serve()

    def data_source_of(self, alloc: Allocation, task: str) -> QuerySource:
        if (alloc.id, task) not in self._sources:
            token = functools.partial(self._token, alloc.id, task)
            self._sources[alloc.id, task] = _TaskReads(self._watches, token, self._retry)
        return self._sources[alloc.id, task]

    def _token(self, alloc_id: str, task: str) -> str:
        return self._token_of(alloc_id, task) or self._lent_token

    async def postrun(self, setup: AllocSetup) -> None:
        for task in setup.alloc.group.tasks:
            if source := self._sources.pop((setup.alloc.id, task.name), None):
                source.keep_only(frozenset())
