"""The two lists of hooks, each in the order in which they run before a start.

To add a hook, write its module in `hooks/` and add a line here. Its class says what it must come
before or after, and `Context` checks the lists against that.
"""

import os
from collections.abc import Callable

from corelet import hooks
from corelet.agent._hook_resources import HookResources
from corelet.model import Node
from corelet.runtime import CpuManager, Orphans


def list_hooks(
    resources: HookResources,
    cores: CpuManager,
    orphans: Orphans,
    node: Callable[[], Node],
    cgroup_parent: str,
) -> tuple[tuple[hooks.AllocHook, ...], tuple[hooks.TaskHook, ...]]:
    """Give the hooks that run around each allocation, and those that run around each task."""
    config, data, cluster = resources.config, resources.data, resources.cluster
    catalogue = cluster.services if cluster else resources.catalogue
    providers = ("nomad", "consul") if config.registers_consul_services else ("nomad",)
    consul, results = resources.consul, resources.check_results
    catalogues = dict.fromkeys(providers, catalogue)
    provider = consul.services if consul else None
    services = hooks.ServiceRegistrar(catalogues, node, results, provider)
    size_files = hooks.SizeFiles(is_joined=cluster is not None)
    alloc_hooks = (
        hooks.StickyDisk(cluster.disks.fetch if cluster else None),
        orphans,
        *(cluster.alloc_hooks if cluster else ()),
        resources.identities.for_allocs(),
        *([resources.vault.tokens.for_allocs()] if resources.vault else []),
        *([consul.services] if consul else []),
        hooks.CpuPartitions(cores, node),
        hooks.AllocDirectories(secrets_in_memory=resources.has_tmpfs, allocs_dir=data.allocs),
        resources.disk_guard,
        hooks.Networks(config.bridge, data.networks, node, config.node.cni),
        resources.artifact_store,
        *resources.templates.alloc_hooks,
        services,
        hooks.UnresolvedInUpdates(node),
        hooks.Checks(results, node, services=services),
        hooks.DeploymentHealth(results, judges_migrations=cluster is not None),
        size_files,
        hooks.GroupShutdownDelay(),
    )
    task_hooks = (
        hooks.AnnounceTaskDirectory(),
        hooks.Logs(),
        hooks.Tuning(),
        *(cluster.task_hooks if cluster else ()),
        resources.identities,
        *([resources.task_api] if resources.task_api else []),
        *([consul.task_hook] if consul else []),
        resources.vault.tokens if resources.vault else hooks.NoVault(),
        resources.secret_blocks,
        hooks.Environment(dict(os.environ), cgroup_parent, config.denied_env),
        size_files.for_tasks(),
        hooks.Devices(),
        hooks.VolumeMounter(),
        hooks.DispatchPayloadWriter(),
        resources.artifacts,
        resources.templates.hook,
        hooks.FillConfig(),
        config.denied_users,
        services.for_tasks(),
        hooks.Ready(results),
        hooks.Prestop(),
    )
    return alloc_hooks, task_hooks
