"""Keeps the host's Consul agent in step with the services that this node has published.

A service is saved before it is sent, and its record stays until Consul has removed it. Only a
service with a record is ever removed. Each has a sender of its own while it is out of step, so
that one which Consul refuses holds up no other.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Changes, Wakeup
from corelet.consul import ConsulClient, ConsulError, ConsulRefusedError, ConsulService
from corelet.hooks.consul._tokens import Tokens, is_unknown_token
from corelet.model import quote
from corelet.store import Kind, Store, wait_durable

_BACKOFF = Backoff(most_s=30)
_QUOTED_META_VALUE = re.compile(r"', '.*?('\)|$)")

log = structlog.get_logger()


@attrs.frozen
class Offer:
    """A service, and how to act for the workload that offers it."""

    service: ConsulService
    report: Callable[[str], None] = log.warning
    # Gives a new token of the service's own, or "" if it is to use the agent's.
    log_in: Callable[[], Awaitable[str]] | None = None


@attrs.frozen
class _Published:
    service: ConsulService
    alloc_id: str  # Blank for the agent's own service.
    task: str
    is_withdrawn: bool = False


_KIND = Kind("consul-service", _Published)


@attrs.define(eq=False)
class _Entry:
    published: _Published
    offer: Offer | None = None  # None until its allocation has been adopted.
    is_unsent: bool = False
    is_sending: bool = False
    wakeup: Wakeup = attrs.Factory(Wakeup)
    kept_tags: tuple[str, ...] | None = None  # Those in Consul, with `enable_tag_override`.
    trouble: str = ""  # Why the last try failed, as reported.
    sent_at: float = 0.0


class ConsulCatalogue:
    def __init__(self, client: ConsulClient, tokens: Tokens, store: Store) -> None:
        self._client, self._tokens, self._store = client, tokens, store
        self._entries: dict[str, _Entry] = {}
        self._by_alloc: dict[str, set[str]] = {}
        self._needs_sender: set[str] = set()
        self._wakeup, self._changes = Wakeup(), Changes()
        tokens.on_lost = self._resend

    async def restore(self) -> None:
        for id_, published in (await self._store.load(_KIND)).items():
            self._entries[id_] = _Entry(published)
            self._by_alloc.setdefault(published.alloc_id, set()).add(id_)
            if published.is_withdrawn:
                self._resend(id_)

    def alloc_ids(self) -> set[str]:
        return set(filter(None, self._by_alloc))

    def token_of(self, id_: str) -> str:
        entry = self._entries.get(id_)
        own = entry and self._tokens.get(entry.published.alloc_id, id_)
        return own or self._client.settings.token

    def publish(self, alloc_id: str, task: str, offers: Sequence[Offer]) -> None:
        """Replace all that this task published before."""
        ids = {offer.service.id for offer in offers}
        for id_ in self._by_alloc.get(alloc_id, set()) - ids:
            if (old := self._entries[id_].published).task == task:
                self._put(attrs.evolve(old, is_withdrawn=True))
        for offer in offers:
            entry = self._put(_Published(offer.service, alloc_id, task))
            entry.offer = offer
            entry.wakeup.set()

    def withdraw_all(self, alloc_id: str) -> None:
        for id_ in list(self._by_alloc.get(alloc_id, ())):
            self._put(attrs.evolve(self._entries[id_].published, is_withdrawn=True))

    async def wait_withdrawn(self, alloc_id: str) -> None:
        """Wait until Consul has removed the services, or has failed to."""

        def is_done() -> bool:
            return all(self._entries[id_].trouble for id_ in self._by_alloc.get(alloc_id, ()))

        await self._changes.wait_until(is_done)

    def compare(
        self, services: Mapping[str, Any], check_ids: Mapping[str, Collection[str]], as_of: float
    ) -> bool:
        """Send again whatever Consul's lists, read after `as_of`, lack. Say if there is any."""
        differs = False
        for id_, entry in self._entries.items():
            service, listed = entry.published.service, services.get(id_)
            if entry.is_sending or entry.is_unsent or entry.sent_at >= as_of:
                continue
            if not service.matches(listed, check_ids.get(id_, ())):
                if listed and service.enable_tag_override:
                    entry.kept_tags = tuple(listed.get("Tags") or ())
                differs = True
                self._resend(id_)
        return differs

    def retry_now(self) -> None:
        for entry in self._entries.values():
            entry.wakeup.set()

    async def serve(self) -> None:
        for id_, entry in self._entries.items():  # A fault may have ended their senders.
            if entry.is_sending:
                entry.is_sending = False
                self._resend(id_)
        async with trio.open_nursery() as nursery:
            while True:
                while self._needs_sender:
                    entry = self._entries[self._needs_sender.pop()]
                    entry.is_sending = True
                    nursery.start_soon(self._keep_sending, entry)
                await self._wakeup.wait()

    def _put(self, published: _Published) -> _Entry:
        id_ = published.service.id
        entry = self._entries.get(id_)
        if entry is None or entry.published != published:
            self._store.stage(_KIND, id_, published)
            entry = self._entries.setdefault(id_, _Entry(published))
            entry.published, entry.kept_tags = published, None
            self._by_alloc.setdefault(published.alloc_id, set()).add(id_)
            self._resend(id_)
        return entry

    def _resend(self, id_: str) -> None:
        if entry := self._entries.get(id_):
            entry.is_unsent = True
            entry.wakeup.set()
            if not entry.is_sending:
                self._needs_sender.add(id_)
                self._wakeup.set()

    async def _keep_sending(self, entry: _Entry) -> None:
        failures = 0
        while entry.is_unsent:
            published, offer = entry.published, entry.offer
            entry.wakeup = Wakeup()
            if offer is None and not published.is_withdrawn:
                await entry.wakeup.wait()  # Its task may have ended while no agent ran.
                continue
            entry.is_unsent = False
            try:
                if offer and not published.is_withdrawn:
                    await self._register(entry, offer)
                else:
                    await self._deregister(published.service.id)
            except ConsulError as error:
                entry.is_unsent = True
                self._report(entry, published, _QUOTED_META_VALUE.sub("')", str(error)))
                with trio.move_on_after(_BACKOFF.delay_s(failures := failures + 1)):
                    await entry.wakeup.wait()
            else:
                failures, entry.sent_at = 0, trio.current_time()
                self._report(entry, published, "")
        entry.is_sending = False
        if entry.published.is_withdrawn:
            self._forget(entry.published)

    async def _register(self, entry: _Entry, offer: Offer) -> None:
        alloc_id, service = entry.published.alloc_id, entry.published.service
        if entry.kept_tags is not None:
            service = attrs.evolve(service, tags=entry.kept_tags)
        await wait_durable(self._store)
        own = self._tokens.get(alloc_id, service.id)
        if not own and offer.log_in:
            own = await offer.log_in()
        try:
            await self._client.call(
                "PUT",
                "/v1/agent/service/register",
                token=own or self._client.settings.token,
                params={"replace-existing-checks": "true"},
                body=service.to_wire(),
            )
        except ConsulRefusedError as error:
            if own and is_unknown_token(error):
                self._tokens.consul_has_changed()
            raise
        entry.kept_tags = None

    async def _deregister(self, id_: str) -> None:
        """Try the agent's token first: Consul uses it later, when the service's is logged out."""
        agents, own = self._client.settings.token, self.token_of(id_)
        if own != agents:
            with contextlib.suppress(ConsulRefusedError):
                return await self._deregister_with(agents, id_)
        return await self._deregister_with(own, id_)

    async def _deregister_with(self, token: str, id_: str) -> None:
        try:
            await self._client.call("PUT", f"/v1/agent/service/deregister/{id_}", token=token)
        except ConsulRefusedError as error:
            if "unknown service" not in error.reason.lower():
                raise

    def _report(self, entry: _Entry, published: _Published, trouble: str) -> None:
        """Report each new cause of failure once, and the success that ends them."""
        if trouble == entry.trouble:
            return
        entry.trouble, name = trouble, quote(published.service.name)
        self._changes.announce()
        if published.is_withdrawn or entry.offer is None:
            if trouble:
                log.warning(f"cannot remove the service {name} from Consul yet", reason=trouble)
        elif trouble:
            entry.offer.report(f"Cannot register the service {name}, and will try again: {trouble}")
        else:
            entry.offer.report(f"Registered the service {name} with Consul")

    def _forget(self, published: _Published) -> None:
        id_, ids = published.service.id, self._by_alloc[published.alloc_id]
        self._store.stage(_KIND, id_, None)
        del self._entries[id_]
        ids.remove(id_)
        if not ids:
            del self._by_alloc[published.alloc_id]
        self._changes.announce()
