"""One agent: the real actors, on the simulation's ports."""

from pathlib import Path

import attrs

from corelet import hooks
from corelet.agent._inventory import load_cgroup_parents, save_cgroup_parents
from corelet.cgroupslib import CpuSet
from corelet.model import DriverInfo, Node
from corelet.registry import Catalogue
from corelet.runtime import Client, Clock, Context, CpuManager, LoadedDriver, Orphans
from corelet.scheduler import Scheduler, SchedulerSettings
from tests.runtime.harness import lowest
from tests.simulation.cgroups import MachineMonitor, WaitCounter, open_partitions
from tests.simulation.jobs import DRIVER, PINNING_DRIVER
from tests.simulation.ports import Driver, PinningDriver, Store

_HEALTHY = DriverInfo(detected=True, healthy=True, description="")


class _MockedClock(Clock):
    def now(self):
        now = super().now()
        return attrs.evolve(now, wall_ns=int(now.steady_s * 1e9))


class Agent:
    """The real actors, wired as `corelet.agent` does it, less the hooks that need files."""

    def __init__(self, life, rng):
        self.life = life
        self._clock = _MockedClock(offset_s=1_800_000_000, rng=rng)
        self._drivers = {DRIVER: Driver(life), PINNING_DRIVER: PinningDriver(life)}

    async def load(self, name):
        await self.life.delay()
        return LoadedDriver.of(name, self._drivers[name])

    async def start(self, nursery):
        world = self.life.world
        store, inventory = Store(self.life, "state"), Store(self.life, "inventory")
        self.store, orphans = store, Orphans()
        nursery.start_soon(store.serve)
        nursery.start_soon(inventory.serve)
        former_parents = await load_cgroup_parents(store, inventory, world.parent)
        cgroups = open_partitions(self.life, former_parents)
        save_cgroup_parents(inventory, former_parents, cgroups.parents)
        node = Node(
            id="n",
            name="n",
            cpus=world.usable,
            cpu_mhz=1000 * len(world.usable),
            memory_mb=10**6,
            disk_mb=10**6,
            drivers=dict.fromkeys(self._drivers, _HEALTHY),
        )
        catalogue, results = Catalogue(store), hooks.CheckResults(store)
        await catalogue.restore()
        services = hooks.ServiceRegistrar({"nomad": catalogue}, lambda: node)
        cores = CpuManager(
            partitions=cgroups,
            store=store,
            inventory=inventory,
            pick=lowest,
            confine_agent=lambda split: None,
            machine=MachineMonitor(world.usable),
            blocking=self.life.blocking,
            physical_cores=lambda: tuple(CpuSet.of([cpu, cpu ^ 1]) for cpu in world.cpus),
            new_wait_counter=lambda: WaitCounter(self._clock.rng),
        )
        await nursery.start(cores.run)
        context = Context(
            store=store,
            inventory=inventory,
            orphans=orphans,
            cores=cores,
            drivers=self,
            alloc_hooks=(
                orphans,
                hooks.CpuPartitions(cores, lambda: node),
                services,
                hooks.DeploymentHealth(results),
                hooks.GroupShutdownDelay(),
            ),
            task_hooks=(
                hooks.AnnounceTaskDirectory(),
                hooks.Logs(),
                hooks.Environment({}, "t"),
                hooks.FillConfig(),
                services.for_tasks(),
                hooks.Ready(results),
                hooks.Prestop(),
            ),
            allocs_dir=Path("/nowhere"),
            node=lambda: node,
            boot_id=str(world.boots),
            clock=self._clock,
        )
        self.scheduler = Scheduler(
            store=store,
            node=node,
            settings=SchedulerSettings(preempting=frozenset({"service", "batch"})),
            check_job=_no_problems,
            catalogue=catalogue,
            clock=self._clock,
        )
        self.client = Client(context, self.scheduler)
        await nursery.start(self.scheduler.serve)
        await nursery.start(self.client.serve)


async def _no_problems(job):
    return ()
