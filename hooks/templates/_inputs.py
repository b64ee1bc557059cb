"""Answers the queries of one task's templates, and tells when an answer has changed."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping

import attrs
import trio

from corelet.concurrency import Wakeup
from corelet.gotemplate import (
    LOOKUPS,
    Answer,
    LookupContext,
    NoAnswerYetError,
    Query,
    RenderError,
    TemplateDataSource,
)
from corelet.hashing import sha256
from corelet.model import Allocation

MAX_QUERY_CHARS = 1024
MAX_VAULT_QUERY_CHARS = 16 << 10  # A write can hold a certificate request.

_UNANSWERED = "?"  # Begins the digest of an answer that has not come.
ON_ITS_WAY = _UNANSWERED  # The digest while nothing is known to hold the answer up.

_WITH_EFFECTS = {lookup.source for lookup in LOOKUPS.values() if lookup.has_effects}

Outcome = Answer | RenderError


@attrs.frozen(kw_only=True)
class TemplateInputs:
    """Everything that one task's templates may read."""

    alloc: Allocation
    env: Mapping[str, str]
    sources: Mapping[str, TemplateDataSource]

    def answer(self, query: Query) -> Answer:
        if not (lookup := LOOKUPS.get(query[0])):
            raise RenderError("it asks for something unknown")
        source = self.sources.get(lookup.source) if lookup.source else None
        if lookup.source and source is None:  # The task was started by an agent that had it.
            raise NoAnswerYetError(f"Missing: {lookup.source.title()}, which this agent lacks.")
        found = lookup.answer(LookupContext(source, self.alloc.job.namespace, self.env), *query[1:])
        return found if isinstance(found, Answer) else Answer.of(found)

    def outcome(self, query: Query) -> Outcome:
        try:
            return self.answer(query)
        except RenderError as error:
            return error.with_traceback(None)

    def outcomes(self, queries: Iterable[Query]) -> list[Outcome]:
        """Give each one's `outcome`, but far sooner where other tasks have asked the same."""
        at_hand: dict[Query, Answer] = {}
        for source in self.sources.values():
            at_hand.update(source.at_hand())
        return [at_hand.get(query) or self.outcome(query) for query in queries]

    def doubts(self, query: Query, earlier_digest: str) -> bool:
        """Whether the answer may have less than the earlier one only because of an outage."""
        if " " not in earlier_digest or is_unanswered(earlier_digest):
            return False
        source = self.sources.get(LOOKUPS[query[0]].source or "")
        return source is not None and source.doubts(query, earlier_digest.partition(" ")[2])

    def keep_only(self, queries: Iterable[Query], *, are_all_known: bool) -> None:
        """A template that is held up may go on to ask for a credential, so none is dropped then."""
        kept = frozenset(queries)
        for name, source in self.sources.items():
            if are_all_known or name not in _WITH_EFFECTS:
                source.keep_only(kept)

    def troubles(self) -> set[str]:
        return {source.trouble() for source in self.sources.values()} - {""}

    @contextlib.asynccontextmanager
    async def watching(self, queries: Iterable[Query]) -> AsyncIterator[Wakeup]:
        """Give a `Wakeup` that is set whenever the answer to one of these may have changed."""
        names = {LOOKUPS[query[0]].source for query in queries if query[0] in LOOKUPS}
        changed = Wakeup()
        async with trio.open_nursery() as nursery:
            for name, source in self.sources.items():
                if name in names:
                    nursery.start_soon(source.watch, changed.set)
            yield changed
            nursery.cancel_scope.cancel()


def check_query(query: Query) -> None:
    """Refuse a query that cannot be saved, hashed or sent to servers."""
    text = "".join(query[1:])
    most = MAX_VAULT_QUERY_CHARS if has_effects(query) else MAX_QUERY_CHARS
    if len(text) > most:
        raise RenderError(f"it looks up a name or key of over {most} characters")
    try:
        text.encode()
    except UnicodeError:
        raise RenderError(
            "it looks up a name or key that is not UTF-8; pass it through base64Encode"
        ) from None


def has_effects(query: Query) -> bool:
    return query[0] in LOOKUPS and LOOKUPS[query[0]].has_effects


def digest_of(outcome: Outcome) -> str:
    """Give what is saved of an answer: its digest, and after a space its mark, if it has one."""
    if isinstance(outcome, Answer):
        return f"{outcome.digest} {outcome.mark}" if outcome.mark else outcome.digest
    if isinstance(outcome, NoAnswerYetError):
        return f"{_UNANSWERED}{outcome}"
    return Answer.of(["refused", str(outcome)]).digest


def has_changed(now: str, earlier: str) -> bool:
    """Compare two digests. An earlier answer stands for as long as there is no new one."""
    if is_unanswered(earlier):
        return now != earlier
    return not is_unanswered(now) and now.partition(" ")[0] != earlier.partition(" ")[0]


def is_unanswered(answer_digest: str) -> bool:
    return answer_digest.startswith(_UNANSWERED)


def digest(data: bytes) -> str:
    return sha256(data).hex()
