"""Puts together all that an agent does with Consul."""

import contextlib
from collections.abc import AsyncIterator

import trio

from corelet.concurrency import keep_running
from corelet.consul import ConsulClient, ConsulService, ConsulSettings
from corelet.hooks.consul._catalogue import ConsulCatalogue, Offer
from corelet.hooks.consul._fingerprint import ConsulFingerprint
from corelet.hooks.consul._monitor import Monitor
from corelet.hooks.consul._services import CLEAN_UP_S, ConsulServices
from corelet.hooks.consul._task_token import ConsulTaskToken, holder_of
from corelet.hooks.consul._tokens import Tokens
from corelet.hooks.services._check_results import CheckResults
from corelet.identity import IdentitySource
from corelet.store import Store

_AGENT = ""  # In place of an allocation's id.


class ConsulResources:
    """`services` is an allocation hook and the registrar's provider; `task_hook` gives tokens."""

    def __init__(
        self,
        settings: ConsulSettings,
        store: Store,
        identities: IdentitySource,
        results: CheckResults,
    ) -> None:
        self.client = client = ConsulClient(settings)
        self.fingerprint = ConsulFingerprint(client, store)
        self._tokens = tokens = Tokens(client, store)
        self._catalogue = catalogue = ConsulCatalogue(client, tokens, store)
        self._monitor = monitor = Monitor(client, catalogue, self._consul_has_changed)
        self.services = ConsulServices(client, catalogue, monitor, tokens, identities, results)
        self.task_hook = ConsulTaskToken(settings, tokens, identities)

    async def start(self, nursery: trio.Nursery) -> None:
        for part in (self.fingerprint, self._tokens, self._catalogue):
            await part.restore()
        for name, service in (
            ("the registration of services with Consul", self._catalogue.serve),
            ("the reading of Consul's checks", self._monitor.serve),
            ("the check of Consul's tokens", self._tokens.keep_verifying),
            ("the logouts from Consul", self._tokens.keep_logging_out),
        ):
            nursery.start_soon(keep_running, name, service)

    def task_token(self, alloc_id: str, task_name: str) -> str:
        """Give the task's own token, or "" if it has none. The agent's is never lent."""
        return self._tokens.get(alloc_id, holder_of(task_name))

    @contextlib.asynccontextmanager
    async def advertising(self, service: ConsulService | None) -> AsyncIterator[None]:
        """Keep the agent's own service registered for the block."""
        self._catalogue.publish(_AGENT, "", [Offer(service)] if service else [])
        yield
        self._catalogue.withdraw_all(_AGENT)
        with trio.move_on_after(CLEAN_UP_S):
            await self._catalogue.wait_withdrawn(_AGENT)

    def _consul_has_changed(self) -> None:
        self._tokens.consul_has_changed()
        self.fingerprint.read_again()
