"""Revokes the tokens that no task needs any more, also after an outage or a restart."""

import functools
import math

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Changes, keep_running
from corelet.store import Kind, Store
from corelet.vault import RefusedError, Session, UnavailableError, Vault

_BACKOFF = Backoff(most_s=30, jitter=0.3)

log = structlog.get_logger()


@attrs.frozen
class _Unwanted:
    token: str = attrs.field(repr=False)
    namespace: str
    lease_s: int  # Nothing renews it, so it is dead after this long. Zero for never.


_KIND = Kind("vault-revocation", _Unwanted)


@attrs.define(eq=False)
class Revocations:
    """The tokens that are still to be revoked."""

    _vault: Vault
    _store: Store
    _nursery: trio.Nursery
    _calls: trio.CapacityLimiter
    _pending: set[str] = attrs.field(factory=set, init=False)
    _changes: Changes = attrs.field(factory=Changes, init=False)

    async def restore(self) -> None:
        for saved in (await self._store.load(_KIND)).values():
            self.add(saved.token, saved.namespace, saved.lease_s)

    def add(self, token: str, namespace: str, lease_s: int) -> None:
        session = Session(self._vault, token, namespace)
        self._store.stage(_KIND, session.id, _Unwanted(token, namespace, lease_s))
        self._pending.add(token)
        revoke = functools.partial(self._revoke, session, lease_s)
        self._nursery.start_soon(keep_running, "the revocation of a Vault token", revoke)

    async def wait_revoked(self, tokens: set[str]) -> None:
        await self._changes.wait_until(lambda: self._pending.isdisjoint(tokens))

    async def _revoke(self, session: Session, lease_s: int) -> None:
        with trio.move_on_after(lease_s or math.inf):
            async for tries in _BACKOFF.tries():
                try:
                    async with self._calls:
                        await session.revoke_self()
                except RefusedError:  # It is dead already, or is of a type that only expires.
                    pass
                except UnavailableError as error:
                    if tries == 1:
                        log.warning("cannot revoke a Vault token yet", reason=str(error))
                    continue
                break
        self._store.stage(_KIND, session.id, None)
        self._pending.discard(session.token)
        self._changes.announce()
