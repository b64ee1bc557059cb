"""Holds one secret for one task: fetches it, renews its lease, and replaces it in time.

What Vault has issued is durable before any template sees it, so the next agent renews the same
lease. A plain read is not saved, since it can be repeated.

A secret is fetched only when a template asks for one that is due. So nothing more is issued to a
task that has ended, or for a template with `once`.
"""

import json
import math
import random
from collections.abc import Callable

import attrs
import structlog
import trio

from corelet.concurrency import Wakeup
from corelet.gotemplate import Answer, NoAnswerYetError, Query, RefusedTooOftenError
from corelet.hooks.templates._settings import Retry
from corelet.hooks.templates.vault import _leases, _queries
from corelet.hooks.templates.vault._leases import Schedule
from corelet.store import Kind, Store, wait_durable
from corelet.vault import Auth, DeniedError, RefusedError, Secret, Session, VaultError

_LONGEST_SLEEP_S = 60.0  # The times are the wall clock's, which can jump.

log = structlog.get_logger()


@attrs.frozen(kw_only=True)
class Issued:
    """A secret as it is saved."""

    query: Query = attrs.field(repr=False)
    secret_json: str = attrs.field(repr=False)
    session_id: str
    schedule: Schedule


ISSUED = Kind("template-secret", Issued)


@attrs.frozen(kw_only=True)
class Holder:
    """What the secrets of one task have in common."""

    session: Callable[[], Session | None]
    on_change: Callable[[], None]
    store: Store
    retry: Retry
    now: Callable[[], float]  # Seconds since 1970.


@attrs.define(eq=False)
class HeldSecret:
    """`answer` is for templates, and `follow` does the work."""

    key: str  # Of its record.
    query: Query = attrs.field(repr=False)
    _holder: Holder
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    why_failing: str = ""  # It names nothing.
    _secret: Secret | None = attrs.field(default=None, repr=False)
    _answer: Answer | None = None
    _session_id: str = ""  # Of the token that fetched it.
    _schedule: Schedule = Schedule()
    _is_wanted: bool = False
    _failures: int = 0  # In a row.
    _refusals: int = 0
    _retry_at: float = 0
    _wakeup: Wakeup = attrs.Factory(Wakeup)

    def restore(self, saved: Issued) -> None:
        fields = json.loads(saved.secret_json)
        auth = fields.pop("auth")
        self._secret = Secret(**fields, auth=auth and Auth(**auth))
        self._answer = _queries.answer_of(self.query, self._secret)
        self._session_id, self._schedule = saved.session_id, saved.schedule
        if saved.schedule.renew_at < math.inf:  # It may have been revoked meanwhile.
            self._schedule = attrs.evolve(saved.schedule, renew_at=0)

    def answer(self) -> Answer:
        is_dead = self._is_dead()
        if not self._is_wanted and (is_dead or self._is_due()):
            self._is_wanted = True
            self._wakeup.set()
        if self._answer and not is_dead:
            return self._answer
        if not self._holder.session():
            raise NoAnswerYetError(f"Missing: {self._name}, until the task has a Vault token.")
        if not self.why_failing:
            raise NoAnswerYetError
        message, retry = f"Missing: {self._name}: {self.why_failing}.", self._holder.retry
        if retry.is_used_up(self._refusals):
            raise RefusedTooOftenError(f"{message} {retry.gave_up()}")
        raise NoAnswerYetError(message)

    @property
    def is_held(self) -> bool:
        return self._answer is not None

    def try_at_once(self) -> None:
        """The task's token has changed, so earlier failures say nothing."""
        self._failures, self._refusals, self._retry_at, self.why_failing = 0, 0, 0, ""
        self._wakeup.set()

    async def follow(self) -> None:
        told = None
        with self.scope:
            while True:
                now, session = self._holder.now(), self._holder.session()
                if session and now >= self._retry_at and (self._is_wanted or self._needs_renewal()):
                    await self._try(session)
                    self._holder.on_change()
                    continue
                times = (self._retry_at, *attrs.astuple(self._schedule))
                next_s = min((at - now for at in times if at > now), default=math.inf)
                if told != (told := (self._is_dead(), self._is_due())):
                    self._holder.on_change()
                with trio.move_on_after(min(next_s, _LONGEST_SLEEP_S)):
                    await self._wakeup.wait()

    @property
    def _name(self) -> str:
        return _queries.name_of(self.query)

    def _has_other_token(self) -> bool:
        session = self._holder.session()
        return session is not None and session.id != self._session_id

    def _is_dead(self) -> bool:
        if self._secret is None or self._holder.now() >= self._schedule.expires_at:
            return True
        return _leases.is_leased(self._secret) and self._has_other_token()

    def _is_due(self) -> bool:
        is_reread = self._has_other_token() and not _queries.is_write(self.query)
        return is_reread or self._holder.now() >= self._schedule.fetch_at

    def _needs_renewal(self) -> bool:
        return self._holder.now() >= self._schedule.renew_at and not self._is_dead()

    async def _try(self, session: Session) -> None:
        try:
            await (self._fetch(session) if self._is_wanted else self._renew(session))
        except Exception as error:
            if self._holder.session() is session:
                self._note_failure(error)
        else:
            self._failures, self._refusals, self.why_failing = 0, 0, ""

    def _note_failure(self, error: Exception) -> None:
        why = str(error)
        if isinstance(error, DeniedError):
            why += ", so give the task's Vault role a policy for it"
        if not isinstance(error, VaultError):  # Its text may quote a secret.
            why = f"internal error: {type(error).__name__}"
            if why != self.why_failing:
                log.error("a fault in a template's lookup", error=type(error).__name__)
        self.why_failing = why
        self._failures += 1
        self._refusals += isinstance(error, RefusedError)
        now, delay_s = self._holder.now(), self._holder.retry.backoff.delay_s(self._failures)
        if (left_s := self._schedule.expires_at - now) > 0:  # Try while the lease can be saved.
            delay_s = min(delay_s, max(left_s / 2, 1))
        self._retry_at = now + delay_s

    async def _fetch(self, session: Session) -> None:
        began = self._holder.now()
        secret = await _queries.fetch(session, self.query)
        schedule = _leases.after_fetch(secret, began, self._share_of_life())
        answer = _queries.answer_of(self.query, secret)
        if _leases.is_leased(secret) or _queries.is_write(self.query):
            self._save(secret, session.id, schedule)
            # With a full disk, a lease that may be lost is better than one that runs out.
            await wait_durable(self._holder.store, is_needed=lambda: False)
        self._secret, self._answer, self._is_wanted = secret, answer, False
        self._session_id, self._schedule = session.id, schedule

    async def _renew(self, session: Session) -> None:
        assert self._secret is not None
        began = self._holder.now()
        try:
            renewal = await session.renew(self._secret)
        except RefusedError:
            self._schedule = Schedule(fetch_at=0, expires_at=self._schedule.expires_at)
        else:
            share = self._share_of_life()
            self._schedule = _leases.after_renewal(self._secret, renewal, began, share)
        self._save(self._secret, self._session_id, self._schedule)

    def _share_of_life(self) -> float:
        """Spread at random, so that the tasks of a job do not all change at once."""
        return random.uniform(0.85, 0.9)

    def _save(self, secret: Secret, session_id: str, schedule: Schedule) -> None:
        if self.scope.cancel_called:  # Its record has been deleted.
            return
        text = json.dumps(attrs.asdict(secret))
        saved = Issued(query=self.query, secret_json=text, session_id=session_id, schedule=schedule)
        self._holder.store.stage(ISSUED, self.key, saved)
