"""One agent's only ways to reach the world: its stores, its drivers and its `cgroups`.

Each use of one is a *crossing*, where the schedule may put a crash or a fault. An agent's memory
dies with it, so a crash at any await point is the same as one at the crossing that comes next.
"""

import json
from signal import Signals

import attrs
import trio

from corelet.drivers import DriverError, Started
from corelet.drivers.testing import ScriptedDriver
from corelet.model import from_plain, to_plain
from corelet.store import StoreError
from tests.simulation.world import SHARED_ON_RESERVED, Process, short

HANG_S = 310  # Past every deadline for a driver.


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
            self.world.allow_replacing_anything()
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

    def __init__(self, life, name):
        self._life, self._world, self._name = life, life.world, name
        self._disk = life.world.files[name]
        self._next, self._writing = _Batch(), None
        self._has_changes = trio.Event()
        self.trouble = ""

    async def load(self, kind):
        await trio.lowlevel.checkpoint()
        found = {key: value for (its, key), value in self._disk.items() if its == kind.name}
        return {
            key: from_plain(kind.cls, json.loads(json.dumps(one))) for key, one in found.items()
        }

    def stage(self, kind, key, value):
        self._next.changes[kind.name, key] = None if value is None else to_plain(value)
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
        fault = self._life.cross(f"commit to the {self._name}: {kinds}", ("error", "outage"))
        if self._life.troubles.is_out("disk", fault):
            batch.error = "cannot save state: the disk is full"
            self._next.changes = batch.changes | self._next.changes
            self._has_changes.set()
            return
        for place, value in batch.changes.items():
            if value is None:
                self._disk.pop(place, None)
            else:
                self._disk[place] = value
        self._world.wake()


class Driver(ScriptedDriver):
    def __init__(self, life):
        super().__init__(life.world.driver)
        self._life, self._host = life, life.world

    async def _call(self, what, run, effect, faults=("error", "fatal", "late error", "hang")):
        """A late fault comes after the call has had its effect."""
        await self._life.delay()
        fault = self._life.cross(f"{what} {run.task_name} ({short(run.id)})", faults)
        self._host.check_identity(what, run)
        if fault and what == "stop" and (process := self._host.find(run.id)):
            process.has_missed_a_signal = True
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
        if run.cgroup.path and not self._host.has_cgroup(run.cgroup.path):
            self._host.fail(SHARED_ON_RESERVED, f"{run.task_name} is started with no cgroup")
            raise DriverError("cannot start the task: it has no cgroup")
        self._spawn(run)
        group = self._host.scenario.group(run.group_name, int(run.env["EDITION"]))
        process = Process(
            run_id=run.id,
            alloc_id=run.alloc_id,
            index=int(run.env["NOMAD_ALLOC_INDEX"]),
            group=group,
            task=group.task(run.task_name),
            timer=self.world.processes[run.id],
            cgroup=run.cgroup.path,
            mask=run.cpus,
            memory_mb=run.limits.memory_mb,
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
            if (process := self._host.find(run.id)) and process.is_alive:
                self._host.signalled(process, Signals.SIGKILL)
                process.kill()
            await ScriptedDriver.destroy(self, run)

        await self._call("destroy", run, remove)

    async def resize(self, run):
        async def set_limits():
            if process := self._host.find(run.id):
                process.memory_mb = run.limits.memory_mb

        await self._call("resize", run, set_limits)

    async def recover(self, run):
        # After any other fault the runtime would watch the task by its real pid, which it lacks.
        return await self._call(
            "recover", run, lambda: ScriptedDriver.recover(self, run), ("error",)
        )


class PinningDriver(Driver):
    """Like an engine on another kernel: only its own `pin` moves a task."""

    async def why_no_cgroup(self, cgroup):
        return "its engine is elsewhere"

    async def pin(self, run, cpus):
        async def move():
            if process := self._host.find(run.id):
                process.mask, process.awaits_pin = cpus, False
                self._host.after_change()

        await self._call(f"pin to {cpus}", run, move)


async def _nothing():
    pass
