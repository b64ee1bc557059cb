"""The one owner of this host's `Node` value."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Protocol

import attrs
import structlog
import trio

from corelet.model import DriverInfo, Node
from corelet.runtime.node._fingerprint import (
    FingerprintError,
    Isolation,
    NodeSettings,
    fingerprint_host,
    is_out_of_date,
    with_driver,
    with_machine,
)
from corelet.runtime.node._machine import MachineMonitor

log = structlog.get_logger()


class Fingerprint(Protocol):
    """The attributes that come from a server outside the agent, such as Vault."""

    @property
    def prefixes(self) -> tuple[str, ...]: ...

    @property
    def attributes(self) -> Mapping[str, str]:
        """The present ones. Until the server answers they are those that were saved."""

    async def follow(self, on_change: Callable[[], None]) -> None: ...


class LocalNode:
    """Holds the present description of this host, and makes every change to it."""

    def __init__(
        self,
        node_id: str,
        settings: NodeSettings,
        machine: MachineMonitor,
        partitions: Isolation,
        disk: Path,
    ) -> None:
        """Take the first fingerprint. Blocks."""
        self._machine, self._partitions = machine, partitions
        self._fingerprint: Callable[[], Node] = lambda: fingerprint_host(
            node_id, settings, machine.topology, partitions, disk
        )
        self._node = self._fingerprint()

    def get(self) -> Node:
        return self._node

    def set_driver(self, name: str, info: DriverInfo) -> None:
        self._node = with_driver(self._node, name, info)

    def set_meta(self, meta: Mapping[str, str]) -> None:
        self._node = attrs.evolve(self._node, meta=meta)

    def set_attributes(self, fingerprint: Fingerprint) -> None:
        old = self._node.attributes
        kept = {key: old[key] for key in old if not key.startswith(fingerprint.prefixes)}
        self._node = attrs.evolve(self._node, attributes={**kept, **fingerprint.attributes})

    async def follow(self, fingerprint: Fingerprint, on_change: Callable[[Node], None]) -> None:
        def update() -> None:
            self.set_attributes(fingerprint)
            on_change(self._node)

        await fingerprint.follow(update)

    async def follow_machine(
        self, wait_audited: Callable[[], Awaitable[None]], on_change: Callable[[Node], None]
    ) -> None:
        """Fingerprint again whenever an audit finds other cpus, memory or isolation level."""
        while True:
            if not is_out_of_date(self._node, self._machine.topology, self._partitions):
                await wait_audited()
                continue
            try:
                fresh = await trio.to_thread.run_sync(self._fingerprint)
            except (FingerprintError, OSError) as error:
                log.error("cannot describe the changed machine", reason=str(error))
                await wait_audited()
            else:
                self._node = with_machine(self._node, fresh)
                on_change(self._node)
