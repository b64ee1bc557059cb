"""Puts together everything that makes this node a client of Nomad's servers."""

import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

import attrs
import trio

from corelet.cgroupslib import CpuSet
from corelet.cluster._catalogue import ClusterCatalogue
from corelet.cluster._drain import Drain, drain_self
from corelet.cluster._hooks import (
    AnnounceCpus,
    StopWhenDisconnected,
    WaitForInitialSync,
    WaitForPredecessors,
)
from corelet.cluster._lookups import Lookups
from corelet.cluster._migration import DiskMigration
from corelet.cluster._signer import ServerSigner
from corelet.cluster.allocs._control_plane import ClusterControlPlane
from corelet.cluster.allocs._job import CheckJob
from corelet.cluster.allocs._watcher import AllocWatcher
from corelet.cluster.allocs._wire import AllocReader
from corelet.cluster.node._membership import Membership
from corelet.cluster.node._wire import describe_node
from corelet.cluster.rpc import RpcClient
from corelet.concurrency import keep_running
from corelet.hooks import AllocHook, TaskHook
from corelet.model import Node
from corelet.registry import DynamicMeta
from corelet.runtime import CollectionSettings
from corelet.store import Store


class NodeOwner(Protocol):
    """What the cluster needs of the runtime, which is made later because it takes our hooks."""

    @property
    def node(self) -> Node: ...

    @property
    def free_cpus(self) -> CpuSet: ...

    def set_meta(self, meta: Mapping[str, str]) -> None: ...


@attrs.frozen(kw_only=True)
class ClusterSettings:
    """What the agent's configuration says about being a client of servers."""

    check_job: CheckJob
    introduction: Callable[[], Awaitable[str]]  # The token, if any. Asked at each registration.
    meta: Mapping[str, str] = attrs.field(factory=dict)
    collection: CollectionSettings = CollectionSettings()
    max_allocs: int = 0  # Zero for no limit.
    serves_tls: bool = False  # Of this node's HTTP API.
    http_tls: Callable[[], ssl.SSLContext | None] = lambda: None  # For dialling other nodes.


class Cluster:
    """The parts of a joined node. `plane` is its `ControlPlane`, and the caller serves `rpc`."""

    def __init__(
        self, rpc: RpcClient, settings: ClusterSettings, store: Store, node_id: str
    ) -> None:
        self._settings = settings
        self.membership = Membership(rpc, store, node_id, settings.introduction)
        self.plane = ClusterControlPlane(self.membership, store, settings.collection)
        self.meta = DynamicMeta(store, settings.meta, self._apply_meta)
        self.services = ClusterCatalogue(self.membership, store)
        self.lookups = Lookups(rpc, self.plane)
        self.signer = ServerSigner(self.membership, self.plane)
        self.disks = DiskMigration(
            rpc, self.membership, self.plane, self._node, settings.http_tls, settings.serves_tls
        )
        self.alloc_hooks: tuple[AllocHook, ...] = (
            self.disks,
            WaitForPredecessors(self.plane),
            StopWhenDisconnected(self.plane, self.membership),
            self.lookups,
        )
        self.task_hooks: tuple[TaskHook, ...] = (
            WaitForInitialSync(self.plane),
            AnnounceCpus(),
        )
        self._owner: NodeOwner | None = None

    async def restore(self) -> None:
        for part in (self.membership, self.plane, self.meta, self.services):
            await part.restore()

    async def serve(
        self, owner: NodeOwner, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        def describe() -> dict[str, object]:
            wire = describe_node(owner.node, owner.free_cpus, max_allocs=self._settings.max_allocs)
            return wire | self.disks.advertised()

        self._owner = owner
        self._apply_meta()
        watcher = AllocWatcher(self.membership, self.plane, AllocReader(self._settings.check_job))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.membership.serve, describe)
            nursery.start_soon(self.plane.serve)
            nursery.start_soon(keep_running, "the watch on the servers' list", watcher.serve)
            nursery.start_soon(keep_running, "the registration of services", self.services.serve)
            nursery.start_soon(keep_running, "the templates' lookups", self.lookups.serve)
            task_status.started()

    async def collect(self, alloc_id: str) -> bool:
        """Delete an allocation if it has finished and the servers know that, and tell if so."""
        return self.plane.collect(alloc_id)

    async def collect_all(self) -> None:
        self.plane.collect_all()

    async def drain(self, drain: Drain) -> None:
        await drain_self(self.membership, self.plane, drain)

    def _node(self) -> Node:
        assert self._owner is not None
        return self._owner.node

    def _apply_meta(self) -> None:
        if self._owner is not None:
            self._owner.set_meta(self.meta.effective)
            self.membership.node_changed()
