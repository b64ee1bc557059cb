"""One schedule: a scenario, run by one agent after another, with the troubles that it names.

17             seed 17, with no trouble
17:crash@42    the agent crashes at its crossing number 42
17:fault@42    that crossing fails
17:storm       several crashes, reboots and faults, at crossings that the seed draws
"""

import itertools
import logging
import random
import sys
from pathlib import Path
from unittest import mock

import attrs
import structlog
import trio
import trio.testing

from corelet import hooks
from corelet.model import DriverInfo, Node
from corelet.runtime import Client, Clock, Context, Cores, StoreError
from corelet.scheduler import Catalogue, ConflictError, NotFoundError, Scheduler, SchedulerSettings
from tests.runtime.harness import lowest
from tests.simulation.ports import Cgroups, Driver, Life, LooseDriver, Store
from tests.simulation.scenario import DRIVER, LOOSE_DRIVER, Act, draw_scenario
from tests.simulation.world import INTERNAL_ERROR, JOB_LOST, NOT_RELEASED, ViolationError, World

PATIENCE_S = 2500  # For what should come to pass. Each hung driver call can take 300.
_STORM_TROUBLES = 5
_LONGEST_SWEEP = 56  # Crossings. Its cost grows with their square, so longer ones get only storms.
_HEALTHY = DriverInfo(detected=True, healthy=True, description="")


class Troubles:
    """Up to its one trouble, a schedule is step for step the same as its seed's calm one."""

    def __init__(self, name):
        seed, _, self._plan = name.partition(":")
        self._timing, self._rng = random.Random(f"timing {seed}"), random.Random(name)
        self._latencies = self._timing.choice([[0], [0, 0, 0, 0.001], [0, 0, 0, 0.001, 0.3]])
        self.laziness_s = self._timing.choice([0, 0.5, 5])
        self.can_fail = []  # For each crossing so far.
        self.struck = []
        self._outages = {}

    def at(self, what, faults):
        number = len(self.can_fail)
        self.can_fail.append(bool(faults))
        kind = ""
        if self._plan == "storm" and len(self.struck) < _STORM_TROUBLES:
            # Soon after a trouble is when the next one hurts most.
            is_soon = self.struck and number - self.struck[-1][0] < 8
            if self._rng.random() < (0.12 if is_soon else 0.03):
                kind = self._rng.choice(["crash", "fault"])
        elif self._plan.endswith(f"@{number}"):
            kind = self._plan.partition("@")[0]
        trouble = kind if kind != "fault" else self._rng.choice(faults or [""])
        if trouble:
            self.struck.append((number, trouble))
        return trouble

    def latency_s(self):
        return self._timing.choice(self._latencies)

    def is_out(self, what, fault):
        """An outage fails every use for a while, also that of the next agent."""
        if fault == "outage":
            self._outages[what] = trio.current_time() + self._rng.choice([0.5, 4, 4, 40])
        return bool(fault) or trio.current_time() < self._outages.get(what, 0)

    def downtime_s(self):
        return self._rng.choice([0, 0.05, 1, 10])

    def is_reboot(self):
        return self._plan == "storm" and self._rng.random() < 0.15


class _MockedClock(Clock):
    def now(self):
        now = super().now()
        return attrs.evolve(now, wall_ns=int(now.steady_s * 1e9))


class Agent:
    """The real actors, wired as `corelet.agent` does it, less the hooks that need files."""

    def __init__(self, life, rng):
        self.life = life
        self._clock = _MockedClock(offset_s=1_800_000_000, rng=rng)
        self._drivers = {DRIVER: Driver(life), LOOSE_DRIVER: LooseDriver(life)}

    async def get(self, name):
        await self.life.delay()
        return self._drivers[name]

    async def start(self, nursery):
        world = self.life.world
        store, cgroups = Store(self.life), Cgroups(self.life)
        self.store = store
        nursery.start_soon(store.serve)
        node = Node(
            id="n",
            name="n",
            cpus=world.cpus,
            cpu_mhz=1000 * len(world.cpus),
            memory_mb=10**6,
            disk_mb=10**6,
            drivers=dict.fromkeys(self._drivers, _HEALTHY),
        )
        catalogue, results = Catalogue(store), hooks.CheckResults(store)
        await catalogue.restore()
        services = hooks.Services(catalogue, lambda: node)
        cores = Cores(
            partitions=cgroups,
            store=store,
            pick=lowest,
            confine_agent=lambda split: None,
            machine=cgroups,
            blocking=self.life.blocking,
        )
        await nursery.start(cores.run)
        context = Context(
            store=store,
            cores=cores,
            drivers=self,
            alloc_hooks=(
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


class Operator:
    """Does the acts, sees the jobs run, and purges them. It repeats whatever had no answer."""

    def __init__(self, world):
        self._world = world
        self._acts = list(world.scenario.acts)
        self._wanted = {}  # The jobs that were acknowledged, and not stopped since.
        self._has_seen_them_run = False
        self._due_at = None
        self._unpurged = {act.plan.id: act.plan for act in self._acts}

    async def work(self, agent):
        self._check_jobs_are_known(agent)
        while self._acts or self._unpurged:
            if self._acts:
                await self._do_next(agent)
                continue
            if not self._has_seen_them_run and self._world.scenario.has_room_for(self._wanted):
                await self._wait(JOB_LOST, lambda: self._why_not_running(agent))
                self._has_seen_them_run = True
            pause_s = 0 if self._has_seen_them_run else 2  # For a while, they compete.
            self._acts.append(Act(pause_s, "purge", self._unpurged.pop(min(self._unpurged))))
        await self._wait(NOT_RELEASED, self._world.why_not_released)

    def _check_jobs_are_known(self, agent):
        for id_, plan in self._wanted.items():
            found = agent.scheduler.state.find_job("default", id_)
            is_changing = self._acts and self._acts[0].plan.id == id_
            is_collected = plan.is_batch and not self._world.why_not_carried_out(plan)
            if not (is_changing or is_collected or (found and found.version.job == plan.job)):
                self._world.fail(JOB_LOST, f"the new agent does not know job {id_} as it was sent")

    def _why_not_running(self, agent):
        state = agent.scheduler.state
        for id_, plan in self._wanted.items():
            found = state.find_job("default", id_)
            deployments = list(state.deployments.of(found.record.uid)) if found else []
            if deployments and deployments[-1].status == "failed":
                continue  # It has said that it gives up.
            if why := self._world.why_not_carried_out(plan):
                return why
        return ""

    async def _wait(self, invariant, why_not):
        with trio.move_on_after(PATIENCE_S):
            while why_not():
                await self._world.changed.wait()
        if why := why_not():
            self._world.fail(invariant, why)
            await trio.sleep_forever()

    async def _do_next(self, agent):
        act = self._acts[0]
        if self._due_at is None:
            self._due_at = trio.current_time() + act.after_s
        await trio.sleep_until(self._due_at)
        agent.life.cross(f"ask to {act.verb} {act.plan.id}")
        try:
            try:
                await self._do(agent, act.verb, act.plan)
            except (NotFoundError, ConflictError):
                await agent.store.flush()  # A purge that was not saved may be why.
        except StoreError:
            self._due_at = trio.current_time() + 1
            return
        agent.life.cross(f"answer to {act.verb} {act.plan.id}")
        if act.verb == "run":
            self._wanted[act.plan.id] = act.plan
        elif act.verb in ("stop", "purge"):
            self._wanted.pop(act.plan.id, None)
        self._acts.pop(0)
        self._due_at = None

    async def _do(self, agent, verb, plan):
        world, scheduler = self._world, agent.scheduler
        running = [one for one in world.alive() if one.job.id == plan.id]
        if verb != "run" or any(one.job.id == plan.id for one in world.processes):
            world.may_redo.add(plan.id)
        if verb == "run":
            await scheduler.register(plan.job)
        elif verb in ("stop", "purge"):
            world.may_overlap |= {plan.id} if verb == "purge" else set()
            await scheduler.stop_job("default", plan.id, purge=verb == "purge")
        elif verb == "gc":
            await scheduler.collect_garbage()
        elif running and verb == "kill":
            running[0].kill()
        elif running and verb == "stop-alloc":
            await scheduler.stop_alloc(running[0].alloc_id)
        elif running and verb == "restart":
            runner = agent.client.runners.get(running[0].alloc_id)
            if runner and not runner.is_ending:
                world.restarted.add(running[0].alloc_id)
                body = frozenset(one.name for one in plan.tasks if one.hook != "poststop")
                await runner.restart(body)
                await agent.store.flush()


@attrs.frozen
class Result:
    name: str
    violation: ViolationError | None
    trace: list
    troubles: Troubles


class _Run:
    def __init__(self, name):
        self._seed = name.partition(":")[0]
        self.world, self.troubles = World(draw_scenario(self._seed)), Troubles(name)
        self._life = None

    async def main(self):
        world, operator = self.world, Operator(self.world)
        if not world.scenario.has_room_for({act.plan.id for act in world.scenario.acts}):
            world.may_redo |= {act.plan.id for act in world.scenario.acts}  # After a preemption.
        with world.scope:
            for lives in itertools.count():
                await self._live(operator, random.Random(f"agent {self._seed} {lives}"))
                if self.troubles.is_reboot():
                    world.note("REBOOT")
                    world.reboot()
                await trio.sleep(self.troubles.downtime_s())
                world.note("a new agent starts")

    async def _live(self, operator, rng):
        life = self._life = Life(self.world, self.troubles)
        agent = Agent(life, rng)
        try:
            with life.scope:
                async with trio.open_nursery() as nursery:
                    await agent.start(nursery)
                    await operator.work(agent)
                    self.world.scope.cancel()
        except (Exception, BaseExceptionGroup) as error:
            if not (life.is_over or self.world.scope.cancel_called):
                self._fail(f"it ended with {error!r}", error)

    def hear_log(self, logger, level, event):
        if not (self._life.is_over or self.world.scope.cancel_called):
            self.world.note(f"log: {event['event']}")
            if cause := event.get("exc_info"):
                self._fail(event["event"], cause if cause is not True else sys.exception())
        raise structlog.DropEvent

    def _fail(self, what, cause):
        if self.world.violation is None:
            self.world.fail(INTERNAL_ERROR, what)
            self.world.violation.__cause__ = cause


def run_schedule(name):
    run, logging_before = _Run(name), structlog.get_config()
    order = random.Random(f"order {name.partition(':')[0]}")
    structlog.configure(
        processors=[run.hear_log],
        wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR),
    )
    try:
        # trio keeps these two for Hypothesis: with them, a seed decides the order of its tasks.
        with mock.patch.multiple("trio._core._run", _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=order):
            trio.run(run.main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        structlog.configure(**logging_before)
    return Result(name, run.world.violation, run.world.trace, run.troubles)


def sweep(seed, stride=1):
    """A seed's calm schedule, and then a crash and a fault at each of its crossings in turn."""
    calm = run_schedule(str(seed))
    yield calm
    if len(calm.troubles.can_fail) > _LONGEST_SWEEP:
        return
    for number, can_fail in list(enumerate(calm.troubles.can_fail))[seed % stride :: stride]:
        yield run_schedule(f"{seed}:crash@{number}")
        if can_fail:
            yield run_schedule(f"{seed}:fault@{number}")


def explore(count, *, first_seed=0, stride=1):
    """That many schedules: a quarter are storms, a seed each, and the rest are sweeps."""
    storms = (run_schedule(f"{first_seed + number}:storm") for number in range(count // 4))
    sweeps = (one for seed in itertools.count(first_seed) for one in sweep(seed, stride))
    return itertools.islice(itertools.chain(storms, sweeps), count)
