"""One agent's only ways to reach the world: its store, its cgroups and its drivers.

Each use of one is a *crossing*, where the schedule may put a crash or a fault. An agent's memory
dies with it, so a crash at any await point is the same as one at the crossing that comes next.
"""

import json
from pathlib import Path

import attrs
import trio

from corelet.cgroupslib import CgroupError, TaskCgroup
from corelet.drivers import DriverError, Started
from corelet.drivers.testing import ScriptedDriver
from corelet.model import from_plain, to_plain
from corelet.runtime import StoreError
from tests.simulation.world import SHARED_ON_RESERVED, Process, short

HANG_S = 310  # Past every deadline for a driver.
_NO_SUCH_PID = 2**22 + 1  # Above the most that Linux gives out.


class GoneError(Exception):
    """What a crashed agent gets for anything that it still tries while it is being unwound."""


class Life:
    """From an agent's start to its crash."""

    def __init__(self, world, troubles):
        self.world, self.troubles = world, troubles
        self.scope = trio.CancelScope()

    @property
    def is_over(self):
        return self.scope.cancel_called

    def cross(self, what, faults=()):
        """Gives the one of `faults` that strikes here, if any."""
        trouble = "" if self.is_over else self.troubles.at(what, faults)
        if trouble:
            self.world.note(f"{trouble.upper()} at: {what}")
        if trouble == "crash":
            self.scope.cancel()
        if self.is_over:
            raise GoneError
        if trouble:
            self.world.may_redo |= {act.plan.id for act in self.world.scenario.acts}
        else:
            self.world.note(what)
        return trouble

    async def blocking(self, function, *arguments):
        """In place of a thread: it takes time, and cannot be cancelled once it has begun."""
        await trio.lowlevel.checkpoint_if_cancelled()
        await self.delay()
        return function(*arguments)

    async def delay(self):
        if seconds := self.troubles.latency_s():
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds)
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()


@attrs.define(eq=False)
class _Batch:
    changes: dict = attrs.Factory(dict)
    wanted: trio.Event = attrs.Factory(trio.Event)
    done: trio.Event = attrs.Factory(trio.Event)
    error: str = ""


class Store:
    """It promises no more than the interface does: what nobody flushes is written seconds later."""

    def __init__(self, life):
        self._life, self._world = life, life.world
        self._next, self._writing = _Batch(), None
        self._has_changes = trio.Event()
        self.trouble = ""

    async def load(self, kind, cls):
        await trio.lowlevel.checkpoint()
        found = {key: value for (its, key), value in self._world.disk.items() if its == kind}
        return {
            key: from_plain(cls, json.loads(json.dumps(to_plain(value))))
            for key, value in found.items()
        }

    def stage(self, kind, key, value):
        self._next.changes[kind, key] = value
        self._has_changes.set()

    async def flush(self):
        batch = self._next if self._next.changes else self._writing
        if batch is None:
            return await trio.lowlevel.checkpoint()
        batch.wanted.set()
        await batch.done.wait()
        if batch.error:
            raise StoreError(batch.error)
        return None

    async def serve(self):
        while True:
            await self._has_changes.wait()
            with trio.move_on_after(1 if self.trouble else self._life.troubles.laziness_s):
                await self._next.wanted.wait()
            batch = self._writing = self._next
            self._next, self._has_changes = _Batch(), trio.Event()
            await self._life.delay()
            self._write(batch)
            self.trouble, self._writing = batch.error, None
            batch.done.set()

    def _write(self, batch):
        kinds = " ".join(sorted({kind for kind, _ in batch.changes}))
        fault = self._life.cross(f"commit {kinds}", ("error", "outage"))
        if self._life.troubles.is_out("disk", fault):
            batch.error = "cannot save state: the disk is full"
            self._next.changes = batch.changes | self._next.changes
            self._has_changes.set()
            return
        for place, value in batch.changes.items():
            if value is None:
                self._world.disk.pop(place, None)
            else:
                self._world.disk[place] = value
        self._world.wake()


class Cgroups:
    """`Partitions` and the machine. It makes the real tree's writes in order, and its refusals."""

    backend, level, shortfalls, trees = "v2", "cpuset", (), (Path("/nowhere"),)
    must_leave_a_cpu = False

    def __init__(self, life):
        self._life, self._world = life, life.world
        self.usable = life.world.cpus

    def _cross(self, what):
        if self._life.troubles.is_out("cgroups", self._life.cross(what, ("error", "outage"))):
            raise CgroupError(f"cannot {what}: Too many open files")

    def _write(self, side, cpus):
        if self._world.sides[side] != cpus:
            self._cross(f"write {cpus or 'nothing'} to {side}")
            self._world.sides[side] = cpus
            self._world.after_change()

    def _inside(self, task):
        return [one for one in self._world.alive() if one.cgroup == task.name]

    def survey(self):
        return self.usable

    def near(self, cpus):
        return self.usable

    def apply(self, split, tasks):
        for task in self._world.cgroups.values():
            if self._inside(task) and not task.reserved <= split.reserve:
                raise CgroupError(f"cannot release cpus: {task.name} still runs on them")
            if self._inside(task) and not task.cpus(split):
                raise CgroupError(f"cannot reserve every cpu: {task.name} still runs in share")
        self._write("reserve", self._world.sides["reserve"] & split.reserve)
        self._write("share", split.share)
        self._write("reserve", split.reserve)

    def audit(self, split, tasks):
        if self._world.sides == {"share": split.share, "reserve": split.reserve}:
            return []
        self.apply(split, tasks)
        return ["the sides had other cpus"]

    def plan(self, name, *, reserved, preferred):
        return TaskCgroup(name=name, reserved=reserved, preferred=preferred, path=f"/{name}")

    def create(self, task, limits, split):
        sides = self._world.sides
        granted = sides["reserve"] - sides["share"] if task.reserved else sides["share"]
        if not task.cpus(split) or (task.path and not task.cpus(split) <= granted):
            raise CgroupError(f"cannot start task {task.name}: its side lacks the cpus")
        if task.path:
            self._cross(f"create cgroup {short(task.name)}")
            self._world.cgroups[task.name] = task

    def remove(self, task):
        if self._inside(task):
            raise CgroupError(f"cannot remove {task.name}: processes are in it")
        if task.name in self._world.cgroups:
            self._cross(f"remove cgroup {short(task.name)}")
            del self._world.cgroups[task.name]
            self._world.wake()

    def existing(self):
        return list(self._world.cgroups.values())

    def pids(self, task):
        return [_NO_SUCH_PID for _ in self._inside(task)]

    def kill(self, task, *, timeout_s):
        for process in self._inside(task):
            self._cross(f"kill cgroup {short(task.name)}")
            process.was_signalled = True
            process.kill()

    def oom_kills(self, task):
        self._cross(f"read cgroup {short(task.name)}")
        return 0


class Driver(ScriptedDriver):
    def __init__(self, life):
        super().__init__(life.world.driver)
        self._life, self._host = life, life.world

    async def _call(self, what, run, effect, faults=("error", "fatal", "late error", "hang")):
        """A late fault comes after the call has had its effect."""
        await self._life.delay()
        fault = self._life.cross(f"{what} {run.task_name} ({short(run.id)})", faults)
        try:
            if fault == "hang":
                await trio.sleep(HANG_S)
                await trio.lowlevel.checkpoint_if_cancelled()
                self._life.cross(f"{what} goes on")
            result = None if fault in ("error", "fatal") else await effect()
            if fault == "late hang":
                await trio.sleep(HANG_S)
        finally:
            if fault and what in ("start", "exit of") and (process := self._host.find(run.id)):
                process.may_repeat = True
            self._host.wake()
        if fault in ("error", "fatal", "late error"):
            raise DriverError(f"cannot {what}: a fault", recoverable=fault != "fatal")
        return result

    async def prepare(self, run):
        await super().prepare(run)
        await self._call("prepare", run, _nothing, ("error", "fatal"))

    async def start(self, run):
        faults = ("error", "fatal", "late error", "hang", "late hang")
        return await self._call("start", run, lambda: self._start(run), faults)

    async def _start(self, run):
        if run.cgroup.path and run.cgroup.name not in self._host.cgroups:
            self._host.fail(SHARED_ON_RESERVED, f"{run.task_name} is started with no cgroup")
            raise DriverError("cannot start the task: it has no cgroup")
        self._spawn(run)
        job = self._host.scenario.plan(run.job_id, int(run.env["EDITION"]))
        process = Process(
            run_id=run.id,
            alloc_id=run.alloc_id,
            index=int(run.env["NOMAD_ALLOC_INDEX"]),
            job=job,
            task=job.task(run.task_name),
            timer=self.world.processes[run.id],
            cgroup=run.cgroup.name if run.cgroup.path else "",
            mask=run.cpus,
        )
        self._host.born(process)
        await trio.sleep(run.config.start_for)
        return Started(None)

    async def wait(self, run):
        result = await super().wait(run)
        await self._call("exit of", run, _nothing, ("error",))
        return result

    async def stop(self, run, signal):
        async def send():
            if process := self._host.find(run.id):
                self._host.signalled(process, signal)
            await ScriptedDriver.stop(self, run, signal)

        await self._call("stop", run, send)

    async def destroy(self, run):
        async def remove():
            if process := self._host.find(run.id):
                process.was_signalled |= process.is_alive
                process.kill()
            await ScriptedDriver.destroy(self, run)

        await self._call("destroy", run, remove)

    async def recover(self, run):
        # After any other fault the runtime would watch the task by its real pid, which it lacks.
        return await self._call(
            "recover", run, lambda: ScriptedDriver.recover(self, run), ("error",)
        )


class LooseDriver(Driver):
    """Like an engine on another kernel: only its own `pin` moves a task."""

    async def why_no_cgroup(self, cgroup):
        return "its engine is elsewhere"

    async def pin(self, run, cpus):
        async def move():
            if process := self._host.find(run.id):
                process.mask = cpus
                self._host.after_change()

        await self._call(f"pin to {cpus}", run, move)


async def _nothing():
    pass
