"""The Consul tokens that tasks and services have logged in for, from login to logout.

A token is saved before it is used, and its record stays until Consul has taken the logout.
"""

import contextlib
import datetime
import time
from collections.abc import Callable

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Changes, Wakeup
from corelet.consul import ConsulClient, ConsulError, ConsulRefusedError, ConsulUnreachableError
from corelet.store import Kind, Store, wait_durable

VERIFY_EVERY_S = 300.0
_TICK_S = 15.0  # Between looks at when tokens expire. Consul's shortest lifetime is a minute.
_REPLICATION_S = 10.0
_MAX_FORMER = 4
_LOGOUT_BACKOFF = Backoff(most_s=30)

log = structlog.get_logger()


@attrs.frozen
class _Held:
    secret: str = attrs.field(default="", repr=False)  # Blank once it is lost or has ended.
    expires_at_s: float = 0  # Since the Unix epoch. 0 for never.
    # A task may still be using these, so they too are logged out only at the end.
    former: tuple[str, ...] = attrs.field(default=(), repr=False)
    has_ended: bool = False

    def without_secret(self) -> "_Held":
        former = tuple(filter(None, (*self.former, self.secret)))[-_MAX_FORMER:]
        return attrs.evolve(self, secret="", expires_at_s=0, former=former)


_KIND = Kind("consul-token", _Held)


def is_unknown_token(error: ConsulError) -> bool:
    return isinstance(error, ConsulRefusedError) and "ACL not found" in error.reason


class Tokens:
    """Each token is known by its allocation and its `holder`, a task's or a service's name."""

    def __init__(self, client: ConsulClient, store: Store) -> None:
        self._client, self._store = client, store
        self._held: dict[str, dict[str, _Held]] = {}
        self._changes = Changes()
        self._has_logouts, self._wants_verifying = Wakeup(), Wakeup()
        self.on_lost: Callable[[str], None] = lambda _holder: None

    async def restore(self) -> None:
        for key, held in (await self._store.load(_KIND)).items():
            alloc_id, _, holder = key.partition("/")
            self._held.setdefault(alloc_id, {})[holder] = held

    def alloc_ids(self) -> set[str]:
        return set(self._held)

    def get(self, alloc_id: str, holder: str) -> str:
        return self._held.get(alloc_id, {}).get(holder, _Held()).secret

    def has_had(self, alloc_id: str, holder: str) -> bool:
        return holder in self._held.get(alloc_id, ())

    async def log_in(self, alloc_id: str, holder: str, jwt: str, *, method: str, by: str) -> str:
        """Give a new token, or "" if Consul has no ACLs. Raises `ConsulError`."""
        body = {"AuthMethod": method, "BearerToken": jwt, "Meta": {"requested_by": by}}
        try:
            # Not cut short by a stop, which would leave a token that nobody knows of.
            with trio.CancelScope(shield=True):
                reply = await self._client.call("POST", "/v1/acl/login", token="", body=body)
        except ConsulRefusedError as error:
            if error.status == 401 and "ACL support disabled" in error.reason:
                return ""
            raise
        if not isinstance(reply, dict) or not isinstance(secret := reply.get("SecretID"), str):
            raise ConsulError("cannot read Consul's answer to a login: it holds no token")
        former = self._held.get(alloc_id, {}).get(holder, _Held()).without_secret().former
        self._put(alloc_id, holder, _Held(secret, _expiry(reply.get("ExpirationTime")), former))
        await wait_durable(self._store)
        with trio.move_on_after(_REPLICATION_S), contextlib.suppress(ConsulError):
            async for _ in Backoff(first_s=0.1, most_s=1).tries():
                if await self._is_known(secret, "stale"):
                    break
        return secret

    def lose(self, alloc_id: str, holder: str, secret: str) -> None:
        """Note that a token is of no more use, so that its holder logs in again."""
        if secret and self.get(alloc_id, holder) == secret:
            self._put(alloc_id, holder, self._held[alloc_id][holder].without_secret())
            self.on_lost(holder)

    async def wait_lost(self, alloc_id: str, holder: str) -> None:
        """Wait until the holder has had a token and has none now."""

        def is_lost() -> bool:
            held = self._held.get(alloc_id, {}).get(holder)
            return held is not None and not held.secret and not held.has_ended

        await self._changes.wait_until(is_lost)

    def forget(self, alloc_id: str, holder: str) -> None:
        """Log one holder out, now or once Consul can be reached."""
        if (held := self._held.get(alloc_id, {}).get(holder)) and not held.has_ended:
            self._put(alloc_id, holder, attrs.evolve(held.without_secret(), has_ended=True))
            self._has_logouts.set()

    def end(self, alloc_id: str) -> None:
        for holder in list(self._held.get(alloc_id, ())):
            self.forget(alloc_id, holder)

    async def wait_logged_out(self, alloc_id: str) -> None:
        await self._changes.wait_until(lambda: alloc_id not in self._held)

    def consul_has_changed(self) -> None:
        """Consul is back, or has lost something. It may no longer know the tokens."""
        self._wants_verifying.set()
        self._has_logouts.set()

    async def keep_logging_out(self) -> None:
        failures = 0
        while True:
            try:
                for alloc_id, holder, held in self._all():
                    if held.has_ended:
                        await self._log_out(alloc_id, holder, held)
            except ConsulError:
                with trio.move_on_after(_LOGOUT_BACKOFF.delay_s(failures := failures + 1)):
                    await self._has_logouts.wait()
            else:
                failures = 0
                await self._has_logouts.wait()

    async def keep_verifying(self) -> None:
        due_at = trio.current_time()
        while True:
            for alloc_id, holder, held in self._all():
                if 0 < held.expires_at_s < time.time() + 2 * _TICK_S:
                    self.lose(alloc_id, holder, held.secret)
            if trio.current_time() >= due_at:
                with contextlib.suppress(ConsulError):
                    await self._verify()
                    due_at = trio.current_time() + VERIFY_EVERY_S
            with trio.move_on_after(_TICK_S if trio.current_time() < due_at else 2):
                await self._wants_verifying.wait()
                due_at = trio.current_time()

    async def _verify(self) -> None:
        for alloc_id, holder, held in self._all():
            # Only the leader's word is taken that a token is gone, and it is asked only then.
            if held.secret and not (
                await self._is_known(held.secret, "stale")
                or await self._is_known(held.secret, "consistent")
            ):
                self.lose(alloc_id, holder, held.secret)

    async def _is_known(self, secret: str, mode: str) -> bool:
        try:
            await self._client.call("GET", "/v1/acl/token/self", token=secret, params={mode: ""})
        except ConsulRefusedError as error:
            if is_unknown_token(error) or error.status == 401:
                return False
            raise
        return True

    async def _log_out(self, alloc_id: str, holder: str, held: _Held) -> None:
        for secret in held.former:
            try:
                await self._client.call("POST", "/v1/acl/logout", token=secret)
            except ConsulRefusedError as error:
                if error.status >= 500 and not is_unknown_token(error):
                    raise ConsulUnreachableError(str(error)) from None  # It has no leader.
                if not is_unknown_token(error):
                    log.warning("cannot log out of Consul", alloc_id=alloc_id, reason=str(error))
        if self._held[alloc_id][holder] is held:
            self._put(alloc_id, holder, None)

    def _all(self) -> list[tuple[str, str, _Held]]:
        return [
            (alloc_id, holder, held)
            for alloc_id, by_holder in self._held.items()
            for holder, held in by_holder.items()
        ]

    def _put(self, alloc_id: str, holder: str, held: _Held | None) -> None:
        self._store.stage(_KIND, f"{alloc_id}/{holder}", held)
        by_holder = self._held.setdefault(alloc_id, {})
        if held is None:
            del by_holder[holder]
        else:
            by_holder[holder] = held
        if not by_holder:
            del self._held[alloc_id]
        self._changes.announce()


def _expiry(text: object) -> float:
    try:
        return datetime.datetime.fromisoformat(str(text)).timestamp()
    except ValueError:
        return 0
