"""The actor that keeps one task's token valid, from its first login to its allocation's end.

The token is renewed also between the task's runs and after the last, since files that hold its
leases may still be in use. A new login is made only while a run is being prepared or is alive.
"""

import contextlib
import math
import random
from collections.abc import Callable
from typing import Any

import attrs
import trio

from corelet.concurrency import Backoff, Changes, Wakeup
from corelet.hooks._interface import HookError
from corelet.hooks.vault._lease import Lease
from corelet.hooks.vault._login import Login
from corelet.hooks.vault._revocations import Revocations
from corelet.model import quote
from corelet.store import Kind, Store, wait_durable
from corelet.vault import RefusedError, Session, Sessions, UnavailableError, Vault, VaultError

PATIENCE_S = 5.0  # Then a task starts with the token that it has, or is told why it waits.
# A refusal may pass, as when Vault could not fetch the keys of an agent that was starting.
MAX_REFUSALS = 4

_BACKOFF = Backoff(most_s=10, jitter=0.3)
_CHECK_INTERVAL_S = 5.0  # The least time between renewals that a denied read brings about.
_LEAST_INTERVAL_S = 0.25


@attrs.frozen(kw_only=True)
class SavedToken:
    token: str = attrs.field(default="", repr=False)  # Blank once it is known to be dead.
    former: str = attrs.field(default="", repr=False)  # The one before, which may still be valid.
    namespace: str = ""
    lease_s: int = 0
    is_renewed: bool = False
    announced: str = ""  # The `Session.id` that the task was started with, or last told of.


TOKENS = Kind("vault-token", SavedToken)


@attrs.frozen
class Shared:
    """What the tokens of all tasks use."""

    vault: Vault
    store: Store
    sessions: Sessions
    revocations: Revocations
    calls: trio.CapacityLimiter


class TaskToken:
    """One task's token. `serve` does all the calls to Vault, and `changes` tells of each result."""

    def __init__(self, shared: Shared, alloc_id: str, task: str, saved: SavedToken) -> None:
        self._shared, self._alloc_id, self._task, self.saved = shared, alloc_id, task, saved
        self.changes = Changes()
        self.error: VaultError | HookError | None = None  # Of the last attempt.
        self.scope = trio.CancelScope()  # Around `serve`.
        self._login: Login | None = None
        self._lease = Lease.unknown(saved.lease_s)
        self._renew_s = -math.inf if saved.is_renewed else math.inf
        self._replace_s = math.inf
        self._not_before_s = self._checked_s = -math.inf
        self._attempts = self._failures = self._refusals = 0
        self._waits_for = "Vault to answer"
        self._wakeup = Wakeup()
        self._publish()

    @property
    def session(self) -> Session | None:
        return self._shared.sessions.of(self._alloc_id, self._task)

    def set_login(self, login: Login | None) -> None:
        """Say how to log in while the task has a run, and with None that it has none."""
        self._login = login
        self._wakeup.set()

    async def obtain(self, login: Login, report: Callable[[str], None]) -> Session:
        """Give a valid token to a run that is about to start. `report` is told why it waits."""
        if self.saved.token and not self.saved.is_renewed:
            self._revoke()
            self._save(token="", former="")
            self._publish()
        # The last run may have failed because its token was revoked, so Vault is asked at once.
        self._renew_s = self._not_before_s = -math.inf
        self._failures, self._refusals, self.error = 0, 0, None
        self.set_login(login)
        attempts, deadline_s, reported = self._attempts, trio.current_time() + PATIENCE_S, set()
        while True:
            with trio.move_on_at(deadline_s) as patience:
                await self.changes.wait()
            if patience.cancelled_caught:
                deadline_s = math.inf
            is_late = deadline_s == math.inf
            if self.session and trio.current_time() < self._lease.expires_s:
                if is_late or self._attempts > attempts:
                    return self.session
            elif isinstance(self.error, HookError):
                raise self.error
            elif self.error and self._refusals >= MAX_REFUSALS:
                raise HookError(self._explain_refusal(login, self.error), recoverable=True)
            elif (self.error or is_late) and str(self.error) not in reported:
                reported.add(str(self.error))
                why = self.error.in_full if self.error else f"waiting for {self._waits_for}"
                report(f"Missing: a Vault token: {why}")

    def note_announced(self, session: Session) -> None:
        self._save(announced=session.id)

    def retire(self) -> set[str]:
        """End the actor and forget the task, and give the tokens that are now being revoked."""
        self.scope.cancel()
        tokens = self._revoke()
        self._shared.store.stage(TOKENS, self._key, None)
        self._shared.sessions.set(self._alloc_id, self._task, None)
        return tokens

    async def serve(self) -> None:
        while True:
            if trio.current_time() < (due_s := self._due_s()):
                with trio.move_on_at(due_s):
                    await self._wakeup.wait()
                continue
            self._not_before_s = trio.current_time() + _LEAST_INTERVAL_S
            try:
                await self._attempt()
            except (VaultError, HookError) as error:
                self.error, self._failures = error, self._failures + 1
                self._refusals = self._refusals + 1 if isinstance(error, RefusedError) else 0
                self._not_before_s = trio.current_time() + _BACKOFF.delay_s(self._failures)
            else:
                self.error, self._failures, self._refusals = None, 0, 0
            self._attempts += 1
            self.changes.announce()

    def _due_s(self) -> float:
        renew_s = self._renew_s if self.saved.token and self.saved.is_renewed else math.inf
        return max(min(renew_s, self._login_due_s()), self._not_before_s)

    def _login_due_s(self) -> float:
        if self._login is None:
            return math.inf
        return self._replace_s if self.saved.token else -math.inf

    async def _attempt(self) -> None:
        if self.session and self.saved.is_renewed and trio.current_time() < self._login_due_s():
            try:
                await self._renew(self.session)
            except RefusedError:
                self._save(token="", former=self.saved.token)
                self._publish()
        if self._login and self._login_due_s() <= trio.current_time():
            await self._log_in(self._login)

    async def _renew(self, session: Session) -> None:
        async with self._shared.calls:
            self._checked_s = began_s = trio.current_time()
            auth = (await session.renew_self(self.saved.lease_s)).auth
        if auth is None:
            raise UnavailableError("the answer is not in Vault's form")
        self._follow(self._lease.renewed(auth.lease_duration, began_s))

    async def _log_in(self, login: Login) -> None:
        vault = self._shared.vault
        self._waits_for = "the servers to sign its identity"
        jwt = await login.jwt()
        self._waits_for = "Vault to answer"
        async with self._shared.calls:
            began_s = trio.current_time()
            auth = await vault.log_in(jwt, role=login.role, namespace=login.namespace)
        can_renew = auth.renewable and auth.lease_duration > 0
        self._save(
            token=auth.client_token,
            former=self.saved.token or self.saved.former,
            namespace=login.namespace,
            is_renewed=can_renew and not login.block.allow_token_expiration,
        )
        self._follow(Lease.granted(auth.lease_duration, began_s))
        if self.saved.is_renewed:
            try:
                with contextlib.suppress(UnavailableError):
                    await self._renew(Session(vault, auth.client_token, login.namespace))
            except RefusedError:  # Its policies forbid it, so a later denial would prove nothing.
                self._save(is_renewed=False)
        await wait_durable(self._shared.store)  # Or a crash could leave a token never revoked.
        self._publish()

    def _follow(self, lease: Lease) -> None:
        self._lease, due_s = lease, lease.due_s(random.random())
        self._renew_s, self._replace_s = (math.inf, due_s) if lease.is_last else (due_s, math.inf)
        self._save(lease_s=lease.duration_s)

    def _check_soon(self) -> None:
        self._renew_s = min(self._renew_s, self._checked_s + _CHECK_INTERVAL_S)
        self._wakeup.set()

    def _publish(self) -> None:
        saved, session = self.saved, None
        if saved.token:
            session = Session(self._shared.vault, saved.token, saved.namespace, self._check_soon)
        self._shared.sessions.set(self._alloc_id, self._task, session)

    def _revoke(self) -> set[str]:
        tokens = {self.saved.token, self.saved.former} - {""}
        for token in tokens:
            self._shared.revocations.add(token, self.saved.namespace, self.saved.lease_s)
        return tokens

    def _save(self, **changes: Any) -> None:
        saved = attrs.evolve(self.saved, **changes)
        if saved != self.saved and not self.scope.cancel_called:
            self.saved = saved
            self._shared.store.stage(TOKENS, self._key, saved)

    @property
    def _key(self) -> str:
        return f"{self._alloc_id}/{self._task}"

    def _explain_refusal(self, login: Login, error: VaultError) -> str:
        role = f"the role {quote(login.role)}" if login.role else "its default role"
        return (
            f"cannot log in to Vault: {error.in_full}. Check Vault's auth method "
            f"{quote(self._shared.vault.settings.auth_path)} and {role}."
        )
