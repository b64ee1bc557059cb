"""The node's attributes that describe its Consul. Servers place Consul's services by them."""

from collections.abc import Callable, Mapping

import attrs
import structlog
import trio

from corelet.concurrency import Backoff, Wakeup
from corelet.consul import (
    ATTRIBUTE_PREFIXES,
    ConsulClient,
    ConsulError,
    ConsulRefusedError,
    read_attributes,
)
from corelet.store import Kind, Store

_EVERY_S = 300.0
_BACKOFF = Backoff(most_s=15)

log = structlog.get_logger()


@attrs.frozen
class _Saved:
    attributes: Mapping[str, str]


_KIND = Kind("consul-fingerprint", _Saved)


class ConsulFingerprint:
    """They are saved, so the node still has them after a restart while Consul is down."""

    prefixes = ATTRIBUTE_PREFIXES

    def __init__(self, client: ConsulClient, store: Store) -> None:
        self._client, self._store = client, store
        self.attributes: Mapping[str, str] = {}
        self._wakeup = Wakeup()

    async def restore(self) -> None:
        self.attributes = (await self._store.load(_KIND)).get("", _Saved({})).attributes

    def read_again(self) -> None:
        self._wakeup.set()

    async def follow(self, on_change: Callable[[], None]) -> None:
        failures = 0
        while True:
            try:
                attributes = await read_attributes(self._client)
            except ConsulError as error:
                if not failures and isinstance(error, ConsulRefusedError):
                    log.warning(
                        "cannot ask Consul for its version, by which servers place its services. "
                        "The agent's token needs agent:read",
                        reason=str(error),
                    )
                pause_s = _BACKOFF.delay_s(failures := failures + 1)
            else:
                failures, pause_s = 0, _EVERY_S
                if attributes != self.attributes:
                    log.info("found Consul", version=attributes.get("consul.version"))
                    self.attributes = attributes
                    self._store.stage(_KIND, "", _Saved(attributes))
                    on_change()
            with trio.move_on_after(pause_s):
                await self._wakeup.wait()
