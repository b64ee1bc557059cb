"""What a quiet allocation costs, by counting."""

import trio

from corelet import hooks
from corelet.registry import Catalogue
from tests.runtime.harness import alloc, task


async def test_a_quiet_allocation_has_four_trio_tasks(machine, autojump_clock):
    """One each for the allocation, its task, the run and the driver's `wait`."""
    results = hooks.CheckResults(machine.store)
    services = hooks.ServiceRegistrar(
        {"nomad": Catalogue(machine.store)}, lambda: machine.context.node()
    )
    machine.early_alloc_hooks = [
        services,
        hooks.Checks(results, None),
        hooks.DeploymentHealth(results),
        hooks.DiskGuard(machine.allocs_dir),
    ]
    machine.task_hooks = [services.for_tasks()]
    async with machine.agent():
        await machine.run()
        before = trio.lowlevel.current_statistics().tasks_living
        await machine.run(*(alloc(task("t"), id=f"a{number}") for number in range(10)))
        assert {one.client_status for one in machine.statuses.values()} == {"running"}
        assert trio.lowlevel.current_statistics().tasks_living - before == 10 * 4
