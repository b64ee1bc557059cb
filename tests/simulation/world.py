"""The modelled host, which outlives its agents, and the invariants that are read from it.

Nothing here looks at an agent's records: only at processes, at cpusets, and at what was asked for.
"""

from signal import Signals

import attrs
import trio

from corelet.cgroupslib import NO_CPUS, CpuSet, TaskCgroup
from corelet.drivers import ExitResult
from corelet.drivers.testing import World as DriversWorld
from tests.simulation.scenario import JobPlan, TaskPlan

TWO_OWNERS = "no cpu has two owners"
SHARED_ON_RESERVED = "no shared task is on a reserved cpu"
RUNS_TWICE = "no task runs twice"
JOB_LOST = "no acknowledged job is lost"
OUT_OF_ORDER = "lifecycle order holds"
NOT_RELEASED = "all is released in the end"
INTERNAL_ERROR = "the agent has no internal error"

KILLED = ExitResult(exit_code=137, signal=9)


class ViolationError(Exception):
    def __init__(self, invariant, what):
        super().__init__(f"broke '{invariant}': {what}")
        self.invariant = invariant


@attrs.define(eq=False, kw_only=True)
class Process:
    run_id: str
    alloc_id: str
    index: int
    job: JobPlan
    task: TaskPlan
    timer: object  # The scripted driver's, which says when it ends and how.
    cgroup: str  # Empty if it has none,
    mask: CpuSet  # and then this is where it runs.
    was_signalled: bool = False
    may_repeat: bool = False  # Its driver lost it, or it was told to run again.

    @property
    def is_alive(self):
        return trio.current_time() < self.timer.ends_at

    @property
    def has_succeeded(self):
        return not self.is_alive and self.timer.result.exit_code == 0

    @property
    def has_done_its_work(self):
        return self.task.finishes and self.has_succeeded and not self.was_signalled

    def kill(self):
        self.timer.end_by(trio.current_time(), KILLED)

    def __str__(self):
        return f"{self.task.name} ({short(self.run_id)})"


def short(run_id):
    return run_id[:4] + run_id[32:]


class World:
    def __init__(self, scenario):
        self.scenario = scenario
        self.cpus = CpuSet.of(range(scenario.cpus))
        self.disk = {}
        self.boots = 0
        self.processes = []  # Every one that there has been.
        self.restarted = set()  # Allocations whose tasks were told to restart.
        self.may_overlap = set()  # Jobs that were purged, and so may be there twice.
        self.may_redo = set()  # Jobs with cause to replace an allocation that has done its work.
        self.trace = []
        self.violation = None
        self.scope = trio.CancelScope()  # Ends the schedule.
        self.changed = trio.Event()
        self._power_on()

    def _power_on(self):
        self.driver = DriversWorld()
        self.sides = {"share": self.cpus, "reserve": NO_CPUS}
        self.cgroups: dict[str, TaskCgroup] = {}

    def reboot(self):
        for process in self.processes:
            process.kill()
            process.may_repeat = True
        self.restarted |= {process.alloc_id for process in self.processes}
        self.boots += 1
        calls = self.driver.calls  # A script's exit codes go by them.
        self._power_on()
        self.driver.calls = calls

    def note(self, what):
        self.trace.append((trio.current_time(), what))

    def fail(self, invariant, what):
        """Never by raising, since the agent would catch that."""
        self.violation = self.violation or ViolationError(invariant, what)
        self.scope.cancel()

    def alive(self):
        return [process for process in self.processes if process.is_alive]

    def mask_of(self, process):
        """As on cgroup v2: a cgroup with none of its cpus in its parent gets all the parent's."""
        if not process.cgroup:
            return process.mask or self.cpus
        reserved = self.cgroups[process.cgroup].reserved
        side = self.sides["reserve" if reserved else "share"] or self.cpus
        return (reserved & side) or side

    def after_change(self):
        masks = [(process, self.mask_of(process)) for process in self.alive()]
        for owner, own in masks:
            if not owner.task.cores:
                continue
            for other, theirs in masks:
                if other is not owner and own & theirs:
                    invariant = TWO_OWNERS if other.task.cores else SHARED_ON_RESERVED
                    self.fail(invariant, f"{owner} is on cpus {own}, and {other} on {theirs}")
            if len(own) != owner.task.cores:
                self.fail(TWO_OWNERS, f"{owner} asked for {owner.task.cores} cpus, and has {own}")
        self.wake()

    def wake(self):
        self.changed.set()
        self.changed = trio.Event()

    def born(self, new):
        self.note(f"{new} is born on cpus {self.mask_of(new)}")
        self._check_runs_once(new)
        self._check_start_order(new)
        self.processes.append(new)
        self.after_change()

    def _check_runs_once(self, new):
        for old in self.processes:
            if (old.job.id, old.index, old.task.name) != (new.job.id, new.index, new.task.name):
                continue
            if old.run_id == new.run_id:
                self.fail(RUNS_TWICE, f"{new} was started before")
            elif old.alloc_id == new.alloc_id:
                if old.is_alive:
                    self.fail(RUNS_TWICE, f"{new} starts beside {old}")
                is_excused = old.may_repeat or old.alloc_id in self.restarted
                if old.has_done_its_work and not is_excused:
                    self.fail(RUNS_TWICE, f"{new} starts, though {old} succeeded")
            elif old.is_alive:
                if new.job.rollout != "canary" and new.job.id not in self.may_overlap:
                    self.fail(RUNS_TWICE, f"{new} starts beside {old}, which has its slot")
            elif old.job == new.job and self._is_done_for_good(old):
                self.fail(RUNS_TWICE, f"{new} starts, though the allocation of {old} completed")

    def _is_done_for_good(self, old):
        own = self._beside(old)
        done = {one.task.name for one in own if one.has_done_its_work}
        return (
            old.job.is_batch
            and old.job.id not in self.may_redo
            and all(task.name in done for task in old.job.tasks if task.finishes)
            and all(one.has_done_its_work or one.was_signalled for one in own)
        )

    def _beside(self, process):
        return [one for one in self.processes if one.alloc_id == process.alloc_id]

    def _check_start_order(self, new):
        own, hook = self._beside(new), new.task.hook
        awaited = {"main": "prestart", "poststart": "main"}.get(hook)
        for task in new.job.tasks:
            runs = [one for one in own if one.task.name == task.name]
            if task.hook != awaited:
                continue
            if not runs:
                self.fail(OUT_OF_ORDER, f"{new} starts before {task.name}")
            elif awaited == "prestart" and task.finishes and not runs[-1].has_succeeded:
                self.fail(OUT_OF_ORDER, f"{new} starts, and {runs[-1]} has not succeeded")
        for other in own:
            if hook == "poststop" != other.task.hook and other.is_alive:
                self.fail(OUT_OF_ORDER, f"{new} starts beside {other}")
            if other.task.hook == "poststop" != hook:
                self.fail(OUT_OF_ORDER, f"{new} starts after {other}")

    def signalled(self, process, signal):
        self.note(f"{process} gets {signal.name}")
        if not process.is_alive:
            return
        process.was_signalled = True
        if signal == Signals.SIGKILL or process.alloc_id in self.restarted:
            return
        for other in self._beside(process):
            if other.is_alive and _stop_rank(other.task) < _stop_rank(process.task):
                self.fail(OUT_OF_ORDER, f"{process} is stopped before {other} has ended")

    def find(self, run_id):
        return next((one for one in reversed(self.processes) if one.run_id == run_id), None)

    def why_not_carried_out(self, plan):
        """What is missing of a job that has room to run, if anything."""
        own = [one for one in self.processes if one.job.id == plan.id]
        latest = [one for one in own if one.job.edition == plan.edition]
        has_leader = any(task.leader for task in plan.tasks)
        for task in plan.tasks:
            runs = [one for one in latest if one.task.name == task.name]
            if plan.is_batch and task.hook == "main" and task.leader == has_leader:
                if len({one.index for one in runs if one.has_succeeded}) < plan.count:
                    return f"{task.name} has not succeeded {plan.count} times"
            elif not plan.is_batch and not task.finishes:
                count = sum(one.is_alive for one in runs)
                if count != plan.count:
                    return f"{count} of {task.name} run, and not {plan.count}"
        if stale := [str(one) for one in own if one.is_alive and one not in latest]:
            return f"{stale[0]} of an earlier version still runs"
        return ""

    def why_not_released(self):
        kinds = {"alloc", "progress", "task", "run", "grant", "seat", "services", "placement"}
        left = {
            "processes": [str(one) for one in self.alive()],
            "runs that a driver holds": [short(one) for one in self.driver.processes],
            "cgroups": [short(one) for one in self.cgroups],
            "reserved cpus": str(self.sides["reserve"] | (self.cpus - self.sides["share"])),
            "records on the disk": sorted({kind for kind, _ in self.disk} & kinds),
        }
        return "; ".join(f"{what} are left: {which}" for what, which in left.items() if which)


def _stop_rank(task):
    return 0 if task.leader else 2 if task.sidecar else 1
