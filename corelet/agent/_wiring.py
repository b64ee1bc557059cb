"""Puts the runtime together from the real kernel, keeper, drivers and hooks."""

import contextlib
import functools
import os
import uuid
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import attrs
import trio

from corelet import hooks
from corelet.agent._client_config import ClientConfig
from corelet.agent._data_dir import DataDir
from corelet.agent._systemd import keeper_launcher
from corelet.cgroupslib import CpuSet, Split, Topology, confine_process, open_partitions
from corelet.drivers import Host
from corelet.drivers.keeper import open_keeper
from corelet.model import DriverInfo, Node
from corelet.placement import pick_cpus
from corelet.runtime import (
    Context,
    Cores,
    Plugins,
    Store,
    fingerprint_host,
    open_store,
    with_driver,
)

_STARTED_ON = CpuSet.of(os.sched_getaffinity(0))
NOT_ALLOWED = DriverInfo(
    detected=False,
    healthy=False,
    description="driver.allowlist or driver.denylist in client.options rules it out",
)


@attrs.define(eq=False, kw_only=True)
class Runtime:
    """Everything that a `Client` needs, and what the operator should know of it."""

    context: Context = attrs.field(init=False)
    config: ClientConfig
    plugins: Plugins
    node: Node
    shortfalls: tuple[str, ...]

    async def fingerprint_drivers(self, names: Iterable[str]) -> None:
        async with trio.open_nursery() as nursery:
            for name in names:
                nursery.start_soon(self.fingerprint_driver, name)

    async def fingerprint_driver(self, name: str) -> DriverInfo:
        is_allowed = self.config.allows_driver(name)
        info = await self.plugins.fingerprint(name) if is_allowed else NOT_ALLOWED
        self.node = with_driver(self.node, name, info)
        return info


@contextlib.asynccontextmanager
async def open_runtime(
    config: ClientConfig, data: DataDir, topology: Topology, *, outlive: bool
) -> AsyncIterator[Runtime]:
    """The caller holds the data directory's lock and the claim on the cpus.

    With `outlive`, tasks stay when the block ends. The cgroups go once no allocation is left.
    """
    in_thread = trio.to_thread.run_sync
    allowed = config.allowed_cpus(topology.cpus)
    launcher = keeper_launcher() if outlive else ()
    async with (
        open_store(data.state) as store,
        open_keeper(data.keeper, outlive=outlive, launcher=launcher) as keeper,
        trio.open_nursery() as nursery,
    ):
        node_id = await _node_id(store)
        partitions = await in_thread(
            lambda: open_partitions(config.cgroup_parent, topology=topology, allowed=allowed)
        )
        cores = Cores(
            partitions=partitions,
            store=store,
            pick=functools.partial(pick_cpus, topology),
            confine_agent=lambda split: _confine([os.getpid(), keeper.pid], split),
        )
        await nursery.start(cores.run)
        try:
            has_tmpfs = await in_thread(hooks.can_mount_tmpfs, data.private)
            on_disk = "Each task's secrets folder is on disk, since only root can mount a tmpfs."
            runtime = Runtime(
                config=config,
                plugins=Plugins(
                    host=Host(agent_id=node_id, keeper=keeper, chroot_env=config.chroot_env),
                    configure=config.plugin_config,
                    nursery=nursery,
                ),
                node=await in_thread(
                    fingerprint_host, node_id, config.node, topology, partitions, data.allocs
                ),
                shortfalls=(*partitions.shortfalls, *([] if has_tmpfs else [on_disk])),
            )
            runtime.context = Context(
                store=store,
                cores=cores,
                drivers=runtime.plugins,
                keeper=keeper,
                alloc_hooks=(
                    hooks.CpuPartitions(cores, lambda: runtime.node),
                    hooks.AllocDirectories(secrets_in_memory=has_tmpfs),
                    hooks.GroupShutdownDelay(),
                ),
                task_hooks=(
                    hooks.AnnounceTaskDirectory(),
                    hooks.Logs(),
                    hooks.Environment(dict(os.environ), config.cgroup_parent, config.denied_env),
                    hooks.Devices(),
                    config.denied_users,
                ),
                allocs_dir=data.allocs,
                node=lambda: runtime.node,
                boot_id=await in_thread(Path("/proc/sys/kernel/random/boot_id").read_text),
            )
            yield runtime
        finally:
            nursery.cancel_scope.cancel()
            if not cores.statistics().holdings:
                with trio.CancelScope(shield=True):
                    await in_thread(partitions.tear_down)


async def _node_id(store: Store) -> str:
    saved = await store.load("node", str)
    if "id" not in saved:
        saved["id"] = str(uuid.uuid4())
        store.stage("node", "id", saved["id"])
    return saved["id"]


def _confine(pids: Iterable[int], split: Split) -> None:
    cpus = (_STARTED_ON - split.reserve) or split.share or _STARTED_ON
    for pid in pids:
        confine_process(pid, cpus)
