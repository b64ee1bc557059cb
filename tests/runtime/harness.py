"""The real actors over a pretend kernel, disk and driver, for the mock clock."""

import contextlib
import json
import random
from pathlib import Path

import attrs
import trio
import trio.testing

from corelet import hooks
from corelet.cgroupslib import (
    NO_CPUS,
    CgroupError,
    CpuSet,
    Drift,
    RunQueueTimes,
    Split,
    TaskCgroup,
    Usage,
    allowed_cpus,
)
from corelet.drivers import DriverError
from corelet.drivers.testing import ScriptedDriver, World
from corelet.model import (
    Allocation,
    Job,
    Lifecycle,
    Node,
    Resources,
    RestartPolicy,
    Task,
    TaskGroup,
    TaskResources,
    from_plain,
    to_plain,
)
from corelet.runtime import Client, Clock, Context, CpuManager, LoadedDriver, Orphans
from corelet.store import StoreError

SECOND = 10**9
NO_SUCH_PID = 2**22 + 1  # Above any pid_max, so a signal to it reaches nobody.
NO_RESTARTS = RestartPolicy(attempts=0)


def task(name, hook=None, *, sidecar=False, cores=0, restart=NO_RESTARTS, fields=None, **script):
    return Task(
        name=name,
        driver="scripted",
        config=script,
        lifecycle=Lifecycle(hook=hook, sidecar=sidecar) if hook else None,
        resources=Resources(cores=cores),
        restart_policy=restart,
        **(fields or {}),
    )


def alloc(*tasks, id="a", type="service", **group_fields):
    group = TaskGroup(name="g", tasks=tasks, **group_fields)
    resources = {
        one.name: TaskResources(cpu_mhz=100, cores=one.resources.cores, memory_mb=10)
        for one in tasks
    }
    job = Job(id=f"job-{id}", type=type, task_groups=(group,))
    return Allocation(id=id, job=job, group_name="g", resources=resources)


def lowest(free, count):
    return CpuSet.of(list(free)[:count])


async def inline(function, *arguments, **_for_the_thread):
    await trio.lowlevel.checkpoint()
    return function(*arguments)


class MemoryStore:
    """Only what was flushed is sure to outlive a crash."""

    def __init__(self):
        self.durable, self.staged, self.is_full = {}, {}, False

    async def load(self, kind):
        found = {key: text for (its, key), text in self.durable.items() if its == kind.name}
        return {key: from_plain(kind.cls, json.loads(text)) for key, text in found.items()}

    def stage(self, kind, key, value):
        self.staged[kind.name, key] = None if value is None else json.dumps(to_plain(value))

    async def flush(self):
        await trio.lowlevel.checkpoint()
        if self.is_full:
            raise StoreError("cannot save state: the disk is full")
        self.commit()

    def lose(self, kind):
        self.durable = {place: text for place, text in self.durable.items() if place[0] != kind}

    def commit(self):
        self.durable |= self.staged
        for place, text in self.staged.items():
            if text is None:
                del self.durable[place]
        self.staged = {}


class FakePartitions:
    backend, level, shortfalls = "v2", "cpuset", ()
    must_leave_a_cpu = False

    def __init__(self, usable, world):
        self.usable, self.world = usable, world
        self.split = Split(usable, NO_CPUS)
        self.cgroups = {}
        self.squatters = set()  # Cgroups that hold a process which no driver knows of.
        self.refuses = False
        self.online = usable  # What the next look at the machine will find.
        self.nodes, self.killed = [usable], []
        self.used_mb, self.written_limits, self.applied = 1, {}, []
        self.physical_cores, self.why_no_lending = (), ""
        self.waits, self.wait_readings = lambda: RunQueueTimes(), 0  # Of every owner.

    def read(self, pids):
        """It stands in for each `RunQueueCounter` too."""
        self.wait_readings += 1
        self.total = self.waits()

    total = RunQueueTimes()

    def set_limits(self, task, limits):
        self.written_limits[task.name] = limits

    def usage(self, task):
        return Usage(memory_bytes=(self.used_mb + 500) << 20, reclaimable_bytes=500 << 20)

    def prepare_lending(self, task, split):
        return self.why_no_lending

    def as_borrower(self, task):
        return attrs.evolve(task, partition="borrow")

    def read_usable_cpus(self):
        return self.online

    def near(self, cpus):
        return CpuSet.union(node for node in self.nodes if node & cpus)

    def resize(self, usable):
        self.usable = usable

    def widen(self, task):
        pass

    def apply(self, split, tasks):
        if self.refuses:
            raise CgroupError("cannot write cpuset.cpus: refused")
        self.split = split
        self.cgroups |= {task.name: task for task in tasks if task.name in self.cgroups}
        self.applied.append((split, dict(self.cgroups)))

    def audit(self, split, tasks, limits):
        self.limits = limits
        drift = [] if split == self.split else [Drift(None, "share was changed")]
        self.split = split
        return drift

    def plan(self, name, *, reserved, preferred):
        return TaskCgroup(name=name, reserved=reserved, preferred=preferred, path=f"/t/{name}")

    def create(self, task, limits, split):
        assert split == self.split, "a task was born before the kernel knew of the split"
        assert task.reserved <= split.reserve and allowed_cpus(task, split)
        assert not any(task.reserved & other.reserved for other in self.cgroups.values())
        self.cgroups[task.name], self.written_limits[task.name] = task, limits

    def remove(self, task):
        assert not self.pids(task)
        self.cgroups.pop(task.name, None)

    def existing(self, but=()):
        return [task for task in self.cgroups.values() if task.name not in but]

    def pids(self, task):
        return [NO_SUCH_PID] if task.name in {*self.world.processes, *self.squatters} else []

    def kill(self, task, *, timeout_s):
        self.killed.append(task.name)
        if task.name in self.squatters:
            raise CgroupError("cannot kill a process that is stuck in the kernel")

    def oom_kills(self, task):
        return 0


class FakeHost:
    """One pretend machine. It is its own control plane, and outlives its agents."""

    def __init__(self, cpus="0-3"):
        self.world, self.store, self.inventory = World(), MemoryStore(), MemoryStore()
        self.rng = random.Random(1)
        self.kernel = FakePartitions(CpuSet.parse(cpus), self.world)
        self.driver = ScriptedDriver(self.world)
        self.boot_id = "first boot"
        self.allocs_dir = Path("/nowhere")
        self.alloc_hooks, self.task_hooks = [], []
        self.early_alloc_hooks = []  # Those that come before the group's shutdown_delay.
        self.desired, self.statuses = {}, {}
        self.history = []  # Every event, as (task, type), where a status keeps only ten.
        self._seen = set()

    @contextlib.asynccontextmanager
    async def agent(self, blamed=(), **settings):
        """Leaving the block is a crash: nothing is stopped."""
        self._changed = trio.Event()
        self._changed.set()
        self.cores = CpuManager(
            partitions=self.kernel,
            store=self.store,
            inventory=self.inventory,
            pick=lowest,
            confine_agent=lambda split: None,
            machine=self.kernel,
            blocking=inline,
            physical_cores=lambda: self.kernel.physical_cores,
            new_wait_counter=lambda: self.kernel,
        )
        node = Node(id="n", name="n", cpus=self.kernel.usable, cpu_mhz=1, memory_mb=1, disk_mb=1)
        standard = [hooks.AnnounceTaskDirectory(), hooks.Logs(), hooks.Environment({}, "t")]
        orphans = Orphans()
        self.context = Context(
            store=self.store,
            inventory=self.inventory,
            orphans=orphans,
            cores=self.cores,
            drivers=self,
            alloc_hooks=[
                orphans,
                hooks.CpuPartitions(self.cores, lambda: node),
                *self.early_alloc_hooks,
                hooks.GroupShutdownDelay(),
                *self.alloc_hooks,
            ],
            task_hooks=[*standard, *self.task_hooks, hooks.FillConfig()],
            allocs_dir=self.allocs_dir,
            node=lambda: node,
            boot_id=self.boot_id,
            clock=Clock(offset_s=1000, rng=self.rng),
            **settings,
        )
        self.client = Client(self.context, self, blamed)
        async with trio.open_nursery() as nursery:
            await nursery.start(self.cores.run)
            await nursery.start(self.client.serve)
            yield self
            nursery.cancel_scope.cancel()

    async def load(self, name):
        return LoadedDriver.of(name, await self.get(name))

    async def get(self, name):
        if self.driver is None:
            raise DriverError(f'cannot use driver "{name}": it is not installed')
        return self.driver

    async def next_desired(self):
        await self._changed.wait()
        self._changed = trio.Event()
        return list(self.desired.values())

    def update_node(self, node):
        pass

    def update_status(self, status):
        self.statuses[status.alloc_id] = status
        for name, state in status.tasks.items():
            for event in state.events:
                if (mark := (status.alloc_id, name, event.type, event.time_ns)) not in self._seen:
                    self._seen.add(mark)
                    self.history.append((name, event.type))

    async def run(self, *allocs, seconds=0):
        self.desired |= {one.id: one for one in allocs}
        self._changed.set()
        await self.pass_time(seconds)

    async def stop(self, id="a", *, seconds=0, **changes):
        stopped = attrs.evolve(self.desired[id], desired_status="stop", **changes)
        await self.run(stopped, seconds=seconds)

    async def forget(self, id="a", *, seconds=0):
        del self.desired[id]
        await self.run(seconds=seconds)

    async def pass_time(self, seconds):
        await trio.sleep(seconds)
        await trio.testing.wait_all_tasks_blocked()

    def run_id(self, name, id="a"):
        return self.client.runners[id].tasks[name].run.id

    def status(self, id="a"):
        return self.statuses[id].client_status

    def state(self, name, id="a"):
        return self.statuses[id].tasks[name]

    def events(self, name, id="a"):
        return [event.type for event in self.state(name, id).events]

    def messages(self, name, id="a"):
        return "\n".join(event.message for event in self.state(name, id).events)

    def calls(self, *kinds):
        """What the driver was told, as (when, task)."""
        return [(when, name) for when, what, name in self.world.calls if what in kinds]

    def cpus(self, id="a"):
        return {name: str(cpus) for name, cpus in self.statuses[id].cpus.items()}

    def split(self):
        return str(self.kernel.split.reserve), str(self.kernel.split.share)
