"""Opens the cgroup partitions, and runs a `CpuManager` on them."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable

import trio

from corelet.agent._inventory import load_cgroup_parents, save_cgroup_parents
from corelet.agent.config._client import ClientConfig
from corelet.cgroupslib import (
    Claim,
    CpuSet,
    Split,
    Topology,
    confine_process,
    open_partitions,
    with_affinity_only_tasks,
    with_foreign_tasks,
)
from corelet.placement import pick_cpus
from corelet.runtime import CpuChange, CpuManager, MachineMonitor, watch_machine
from corelet.store import Store

_STARTED_ON = CpuSet.of(os.sched_getaffinity(0))


@contextlib.asynccontextmanager
async def open_cpu_manager(
    config: ClientConfig,
    topology: Topology,
    store: Store,
    inventory: Store,
    *,
    node_id: str,
    claim: Claim | None,
    inside: str,
    on_change: Callable[[CpuChange], None],
    helper_pids: Callable[[], Iterable[int]],
) -> AsyncIterator[tuple[CpuManager, MachineMonitor]]:
    """Run the manager for the block, and then remove the cgroups if no allocation is left.

    `helper_pids` gives corelet's other processes, which stay off reserved cpus as this one does.
    """
    former_parents = await load_cgroup_parents(store, inventory, config.cgroup_parent)
    partitions = await trio.to_thread.run_sync(
        functools.partial(
            open_partitions,
            config.cgroup_parent,
            topology=topology,
            allowed=config.allowed_cpus(topology.cpus),
            host_level=config.host_level,
            former_parents=sorted(former_parents),
            owner=node_id,
            claim=claim,
            inside=inside,
        )
    )
    save_cgroup_parents(inventory, former_parents, partitions.parents)
    machine = MachineMonitor(
        topology=topology,
        parents=lambda: (config.cgroup_parent, *partitions.parents),
        allowed=config.allowed_cpus,
        claim=claim or (lambda cpus: cpus),
    )

    def confine_agent(split: Split) -> None:
        started_on = _STARTED_ON & machine.topology.cpus
        cpus = (started_on - split.reserve) or split.share or started_on or machine.topology.cpus
        for pid in (os.getpid(), *helper_pids()):
            confine_process(pid, cpus)

    cores = CpuManager(
        partitions=with_foreign_tasks(with_affinity_only_tasks(partitions)),
        store=store,
        inventory=inventory,
        pick=lambda free, count: pick_cpus(machine.topology, free, count),
        confine_agent=confine_agent,
        machine=machine,
        on_change=on_change,
        physical_cores=lambda: machine.topology.cores,
    )
    is_restored = False
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(cores.run)
            is_restored = True
            await nursery.start(watch_machine, partitions.trees, cores.audit)
            yield cores, machine
            nursery.cancel_scope.cancel()
    finally:  # After the nursery has ended, since an audit under way would make the tree again.
        if is_restored and not cores.statistics().assignments:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(partitions.tear_down)
