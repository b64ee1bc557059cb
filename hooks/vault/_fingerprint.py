"""The node's `vault.*` attributes, without which servers place no task that uses Vault here."""

from collections.abc import Callable, Mapping

import attrs
import structlog

from corelet.concurrency import Backoff
from corelet.store import Kind, Store
from corelet.terminal import well_formed
from corelet.vault import Vault, VaultError

_BACKOFF = Backoff(most_s=15)
_TIMEOUT_S = 10.0
_MAX_VALUE_CHARS = 256

log = structlog.get_logger()


@attrs.frozen
class _Saved:
    address: str
    attributes: Mapping[str, str]


_KIND = Kind("vault-fingerprint", _Saved)


@attrs.define(eq=False)
class VaultFingerprint:
    """Asks Vault what it is. The answer is saved, so the node stays fit through an outage."""

    prefixes = ("vault.",)

    _vault: Vault
    _store: Store
    attributes: Mapping[str, str] = attrs.field(factory=dict, init=False)

    async def restore(self) -> None:
        saved = (await self._store.load(_KIND)).get("default")
        if saved and saved.address == str(self._vault.settings.address):
            self.attributes = saved.attributes

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Ask until Vault answers and is unsealed, since a sealed one does not name its cluster."""
        async for tries in _BACKOFF.tries():
            try:
                status = await self._vault.call("GET", "sys/seal-status", timeout_s=_TIMEOUT_S)
            except VaultError as error:
                if tries == 1:
                    log.warning("tasks that need Vault will wait for it", reason=error.in_full)
                continue
            if (attributes := {**self.attributes, **_attributes_of(status)}) != self.attributes:
                self.attributes = attributes
                saved = _Saved(str(self._vault.settings.address), attributes)
                self._store.stage(_KIND, "default", saved)
                on_change()
            if status.get("sealed") is False:
                return


def _attributes_of(status: Mapping[str, object]) -> dict[str, str]:
    found = {
        f"vault.{name}": well_formed(value.removeprefix("Vault ")[:_MAX_VALUE_CHARS])
        for name in ("version", "cluster_id", "cluster_name")
        if isinstance(value := status.get(name), str) and value
    }
    return found | {"vault.accessible": "true"} if found else {}
