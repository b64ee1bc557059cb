"""Wires Vault to the agent. Imported only by an agent whose `vault` block is enabled."""

import trio

from corelet.hooks.vault import VaultFingerprint, VaultSecrets, VaultTokens
from corelet.identity import IdentitySource
from corelet.store import Store
from corelet.vault import Sessions, Vault, VaultSettings


class VaultResources:
    """The parts that share one client for Vault."""

    def __init__(self, settings: VaultSettings, identities: IdentitySource, store: Store) -> None:
        self._client, self.sessions = Vault(settings), Sessions()
        self.tokens = VaultTokens(self._client, identities, store, self.sessions)
        self.secrets = VaultSecrets(self.sessions)
        self.fingerprint = VaultFingerprint(self._client, store)

    async def start(self, nursery: trio.Nursery) -> None:
        await self.fingerprint.restore()
        await self.tokens.start(nursery)
