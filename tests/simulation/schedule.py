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
from unittest import mock

import attrs
import structlog
import trio
import trio.testing

from corelet.store import StoreError
from tests.simulation.agent import Agent
from tests.simulation.operator import Operator
from tests.simulation.ports import Life
from tests.simulation.scenario import draw_scenario
from tests.simulation.world import INTERNAL_ERROR, ViolationError, World

_STORM_TROUBLES = 5
_LONGEST_SWEEP = (
    56  # Crossings. Its cost grows with their square, so longer ones are swept in part.
)
_PART_SWEPT = 20


class Troubles:
    """Up to its one trouble, a schedule is step for step the same as its seed's calm one."""

    def __init__(self, name):
        seed, _, self._plan = name.partition(":")
        self._timing, self._rng = random.Random(f"timing {seed}"), random.Random(name)
        self._latencies = self._timing.choice([[0], [0, 0, 0, 0.001], [0, 0, 0, 0.001, 0.3]])
        self.laziness_s = self._timing.choice([0, 0.5, 5])
        self.can_fail = []  # For each crossing so far.
        self.asks = []  # The crossings at which the operator began an act.
        self.struck = []
        self._outages = {}
        # A fault is cause to stop a task and a crash is not, so crashes alone are judged harder.
        self._kinds = self._rng.choice([["crash"], ["crash", "fault"], ["crash", "fault"]])

    def at(self, what, faults):
        number = len(self.can_fail)
        self.can_fail.append(bool(faults))
        if what.startswith("ask to") and not what.startswith(("ask to run", "ask to purge")):
            self.asks.append(number)
        kind = ""
        if self._plan == "storm" and len(self.struck) < _STORM_TROUBLES:
            # Soon after a trouble is when the next one hurts most.
            is_soon = self.struck and number - self.struck[-1][0] < 8
            if self._rng.random() < (0.12 if is_soon else 0.03):
                kind = self._rng.choice(self._kinds)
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
        scenario = world.scenario
        if not all(scenario.has_room_for(world.job_ids, cpus) for cpus in scenario.cpu_sets):
            world.allow_replacing_anything()  # After a preemption.
        with world.scope:
            for lives in itertools.count():
                await self._live(operator, random.Random(f"agent {self._seed} {lives}"))
                operator.work_on_host()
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
                    try:
                        await agent.start(nursery)
                    except StoreError as error:  # A new parent, on a full disk. It is tried again.
                        self.world.note(f"the agent refuses to start: {error}")
                        await trio.sleep(2)
                        life.scope.cancel()
                        return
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
        with (
            mock.patch.multiple("trio._core._run", _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=order),
            # So that a scenario's few allocations have to wait for their turn, as hundreds would.
            mock.patch("corelet.runtime.runners._pacing.AT_ONCE", 2),
        ):
            trio.run(run.main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        structlog.configure(**logging_before)
    return Result(name, run.world.violation, run.world.trace, run.troubles)


def sweep(seed, stride=1):
    """A seed's calm schedule, and then a crash and a fault at each of its crossings in turn.

    Of a long schedule, it takes those that follow one of the operator's acts.
    """
    calm = run_schedule(str(seed))
    yield calm
    crossings = list(enumerate(calm.troubles.can_fail))
    if len(crossings) > _LONGEST_SWEEP:
        first = random.Random(seed).choice(calm.troubles.asks or [len(crossings)])
        crossings = crossings[first : first + _PART_SWEPT]
    for number, can_fail in crossings[seed % stride :: stride]:
        yield run_schedule(f"{seed}:crash@{number}")
        if can_fail:
            yield run_schedule(f"{seed}:fault@{number}")


def explore(count, *, first_seed=0, stride=1):
    """That many schedules: a quarter are storms, a seed each, and the rest are sweeps."""
    storms = (run_schedule(f"{first_seed + number}:storm") for number in range(count // 4))
    sweeps = (one for seed in itertools.count(first_seed) for one in sweep(seed, stride))
    return itertools.islice(itertools.chain(storms, sweeps), count)
