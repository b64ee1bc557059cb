"""Puts the runtime together from the real kernel, keeper, drivers and hooks.

`open_runtime` builds in one direction, each step from those before it: the saved state, the
cluster if there is one, the hooks' resources, the cpus, the node, the drivers and the hooks.
"""

import contextlib
import resource
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

import attrs
import trio

from corelet.agent._cpus import open_cpu_manager
from corelet.agent._data_dir import DataDir
from corelet.agent._data_use import claim_for
from corelet.agent._hook_resources import HookResources
from corelet.agent._hooks import list_hooks
from corelet.agent._inventory import open_inventory, restore_node_id
from corelet.agent._saved_kinds import class_of
from corelet.agent._systemd import keeper_launcher
from corelet.agent.config._client import ClientConfig
from corelet.cgroupslib import Claim, CpuSet, Topology, default_pids_limit
from corelet.drivers import Host
from corelet.drivers.keeper import open_keeper
from corelet.hooks import can_mount_tmpfs
from corelet.model import Node
from corelet.runtime import (
    Context,
    CpuChange,
    LocalNode,
    Orphans,
    Plugins,
    log_cpu_change,
    restore_clock,
)
from corelet.store import Store, open_store

if TYPE_CHECKING:  # A lone host never imports it.
    from corelet.cluster import Cluster

SECRETS_ON_DISK = "Each task's secrets folder is on disk, since only root can mount a tmpfs."


@attrs.frozen
class Runtime:
    """The parts that run tasks on this host, put together and ready for a `Client`."""

    config: ClientConfig
    context: Context
    local_node: LocalNode
    plugins: Plugins
    resources: HookResources

    @property
    def node(self) -> Node:
        return self.local_node.get()

    @property
    def free_cpus(self) -> CpuSet:
        return self.context.cores.statistics().split.share

    def set_meta(self, meta: Mapping[str, str]) -> None:
        self.local_node.set_meta(meta)

    def describe_shortfalls(self) -> list[str]:
        """Give a sentence for each thing that is not enforced on this host."""
        sentences = [str(shortfall) for shortfall in self.context.cores.partitions.shortfalls]
        return sentences if self.resources.has_tmpfs else [*sentences, SECRETS_ON_DISK]


@contextlib.asynccontextmanager
async def open_runtime(
    config: ClientConfig,
    data: DataDir,
    topology: Topology,
    *,
    outlive: bool,
    has_variables: bool,
    claim: Claim | None = None,
    inside: str = "",
    on_cpu_change: Callable[[CpuChange], None] = log_cpu_change,
    join: Callable[[Store, str], Awaitable["Cluster"]] | None = None,
) -> AsyncIterator[Runtime]:
    """Build the runtime, and keep it running for the block.

    The caller holds the data directory's lock and the claim on the cpus, which `claim` widens.
    With `outlive`, tasks stay when the block ends.
    `inside` is the cgroup that holds `config.cgroup_parent`, if that is not at the top.
    `join` makes the cluster from the store and the node's id, on a host that has servers.
    """
    launcher = keeper_launcher() if outlive else ()
    async with (
        _open_store(data, is_cluster=join is not None) as store,
        open_inventory(data) as inventory,
        open_keeper(data.keeper, outlive=outlive, launcher=launcher) as keeper,
        trio.open_nursery() as nursery,
    ):
        # Each task costs a few descriptors. The keeper has noted the old limit, for the tasks.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        node_id = await restore_node_id(store, inventory)
        cluster = await join(store, node_id) if join else None
        has_tmpfs = await trio.to_thread.run_sync(can_mount_tmpfs, data.private)
        resources = HookResources(
            config, data, store, cluster, has_variables=has_variables, has_tmpfs=has_tmpfs
        )
        await resources.start(nursery)
        drivers_pids: set[int] = set()
        async with open_cpu_manager(
            config,
            topology,
            store,
            inventory,
            node_id=node_id,
            claim=claim,
            inside=inside,
            on_change=on_cpu_change,
            helper_pids=lambda: (*keeper.pids, *resources.pids(), *drivers_pids),
        ) as (cores, machine):
            node = await trio.to_thread.run_sync(
                LocalNode, node_id, config.node, machine, cores.partitions, data.allocs
            )
            for fingerprint in resources.fingerprints:
                node.set_attributes(fingerprint)
            host = Host(
                agent_id=node_id,
                keeper=keeper,
                chroot_env=config.chroot_env,
                state_dir=data.drivers,
                mhz_per_cpu=node.get().cpu_mhz // len(node.get().cpus),
                tasks_outlive_agent=outlive,
                launcher=launcher,
                helper_pids=drivers_pids,
            )
            plugins = Plugins(
                host=host, settings=config.plugins, binaries=config.driver_binaries, nursery=nursery
            )
            orphans = Orphans()
            alloc_hooks, task_hooks = list_hooks(
                resources, cores, orphans, node.get, inside or config.cgroup_parent
            )
            boot_id = await trio.Path("/proc/sys/kernel/random/boot_id").read_text()
            context = Context(
                store=store,
                inventory=inventory,
                orphans=orphans,
                cores=cores,
                drivers=plugins,
                keeper=keeper,
                alloc_hooks=alloc_hooks,
                task_hooks=task_hooks,
                allocs_dir=data.allocs,
                max_kill_timeout_ns=round(config.max_kill_timeout_s * 1e9),
                pids_limit=config.pids_limit or await trio.to_thread.run_sync(default_pids_limit),
                node=node.get,
                boot_id=boot_id,
                clock=await restore_clock(store, boot_id),
            )
            try:
                yield Runtime(config, context, node, plugins, resources)
            finally:
                nursery.cancel_scope.cancel()  # The drivers stop before the cgroups are removed.


@contextlib.asynccontextmanager
async def _open_store(data: DataDir, *, is_cluster: bool) -> AsyncIterator[Store]:
    async with open_store(data.state, class_of) as store:
        await claim_for(store, data, is_cluster=is_cluster)
        yield store
