"""The modelled host, which outlives its agents, and the invariants that are read from it.

Nothing here looks at an agent's records: only at processes, at cpusets, and at what was asked for.
"""

from signal import Signals

import attrs
import trio

from corelet.cgroupslib import CpuSet, TaskCgroup
from corelet.drivers import ExitResult
from corelet.drivers.testing import World as DriversWorld
from tests.simulation.jobs import GroupPlan, TaskPlan

TWO_OWNERS = "no cpu has two owners"
SHARED_ON_RESERVED = "no shared task is on a reserved cpu"
BORROWS_UNLENT = "a borrower is on a reserved cpu only while its owner lends it"
RUNS_TWICE = "no task runs twice"
WRONG_TASK = "a task keeps its identity"
DISTURBED = "no task is stopped without cause"
OUTLIVES_JOB = "no task outlives its job"
NOT_ASKED_TO_STOP = "a process with no record gets its stop signal before it is killed"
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
    group: GroupPlan  # As it was first submitted in that edition.
    task: TaskPlan
    timer: object  # The scripted driver's, which says when it ends and how.
    cgroup: str  # Its path. Empty if it has none,
    mask: CpuSet  # and then this is where it runs.
    memory_mb: int  # As its driver was last told.
    was_signalled: bool = False
    has_missed_a_signal: bool = False  # The agent sent it, and a fault in the driver dropped it.
    may_repeat: bool = False  # Its driver lost it, or it was told to run again.
    has_record: bool = True  # False once the state that knew of it has been taken away.
    has_lost_cpus: bool = False  # To a change of the configuration.
    awaits_pin: bool = (
        False  # It is shared, has no cgroup, and has not been moved since that change.
    )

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
    alloc, task, number = run_id.split(".")
    return f"{alloc[:4]}.{task[:3]}.{number}"


@attrs.define(eq=False)
class Tree:
    """The cgroups below one `cgroup_parent`."""

    sides: dict[str, CpuSet]
    cgroups: dict[str, TaskCgroup] = attrs.Factory(dict)  # By path.


class World:
    def __init__(self, scenario):
        self.scenario = scenario
        self.job_ids = {plan.id for plan in scenario.plans}
        self.cpus = CpuSet.union(scenario.cpu_sets)  # The machine's.
        self.usable, self.parent = scenario.cpus, "/first"  # The agent's configuration.
        self.files = {"state": {}, "inventory": {}}
        self.boots = 0
        self.processes = []  # Every one that there has been.
        self.restarted = set()  # Allocations whose tasks were told to restart.
        self.may_overlap = set()  # Jobs that were purged, and so may be there twice.
        self.may_redo = set()  # Jobs with cause to replace an allocation that has done its work.
        self.may_stop = set()  # Groups, and tasks of allocations, with cause to be stopped.
        self.rewound = set()  # Allocations whose records were taken back to an earlier moment.
        self.trace = []
        self.violation = None
        self.scope = trio.CancelScope()  # Ends the schedule.
        self.changed = trio.Event()
        self._power_on()

    def _power_on(self):
        self.driver = DriversWorld()
        self.trees: dict[str, Tree] = {}

    def tree_of(self, path):
        return self.trees.get(path.rsplit("/", 2)[0])

    def has_cgroup(self, path):
        return (tree := self.tree_of(path)) and path in tree.cgroups

    def allow_replacing_anything(self):
        self.may_redo |= self.job_ids
        self.may_stop |= {group.name for group in self.scenario.groups}

    def change_cpus(self, usable):
        if lost := self.usable - usable:
            self.allow_replacing_anything()
            for process in self.alive():
                process.has_lost_cpus |= bool(self.mask_of(process) & lost)
                process.awaits_pin = not (process.cgroup or process.task.cores)
        self.usable = usable

    def replace_state(self, disk):
        self.files["state"] = dict(disk)
        self.allow_replacing_anything()
        known = {value["cgroup"]["name"] for (kind, _), value in disk.items() if kind == "run"}
        for process in self.processes:
            process.may_repeat = True
            process.has_record = process.run_id in known
            self.rewound.add(process.alloc_id)

    def reboot(self):
        for process in self.processes:
            process.kill()
            process.may_repeat = True
        self.restarted |= {process.alloc_id for process in self.processes}
        self.may_stop |= {group.name for group in self.scenario.groups}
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
        tree = self.tree_of(process.cgroup)
        cgroup = tree.cgroups[process.cgroup]
        side = tree.sides[cgroup.partition] or self.cpus
        return (cgroup.reserved & side) or side

    def _may_borrow(self, borrower, owner, cpus):
        """Whether both consent, idle priority holds, and no sibling thread's owner objects."""
        if not (owner.task.lends and "/borrow/" in borrower.cgroup):
            return False
        closed = (one for one in self.alive() if one.task.cores and not one.task.lends)
        siblings = CpuSet.of(cpu ^ 1 for one in closed for cpu in self.mask_of(one))
        return self.tree_of(owner.cgroup) is self.tree_of(borrower.cgroup) and not cpus & siblings

    def after_change(self):
        masks = [(process, self.mask_of(process)) for process in self.alive()]
        for owner, own in masks:
            if not owner.task.cores:
                continue
            for other, theirs in masks:
                if owner.has_lost_cpus and other.awaits_pin:
                    continue  # Best effort: a cpu in place of a lost one does not wait for a pin.
                if other.task.borrows and other.cgroup and (both := own & theirs):
                    if not self._may_borrow(other, owner, both):
                        self.fail(BORROWS_UNLENT, f"{other} is on cpus {both} of {owner}")
                elif other is not owner and own & theirs:
                    invariant = TWO_OWNERS if other.task.cores else SHARED_ON_RESERVED
                    self.fail(invariant, f"{owner} is on cpus {own}, and {other} on {theirs}")
            sizes = self.scenario.sizes_of(owner.group, owner.task)
            if len(own) not in sizes and not owner.has_lost_cpus:
                self.fail(TWO_OWNERS, f"{owner} asked for {sizes} cpus, and has {own}")
        self.wake()

    def wake(self):
        self.changed.set()
        self.changed = trio.Event()

    def born(self, new):
        self.note(f"{new} is born on cpus {self.mask_of(new)}")
        if stray := self.mask_of(new) - self.usable:
            self.fail(TWO_OWNERS, f"{new} is born on cpus {stray}, which are not corelet's")
        self._check_runs_once(new)
        self._check_start_order(new)
        self.processes.append(new)
        self.after_change()

    def _check_runs_once(self, new):
        for old in self.processes:
            if old.is_alive and not old.has_record and old.group.job_id == new.group.job_id:
                self.fail(RUNS_TWICE, f"{new} starts beside {old} of its job, which has no record")
            if old.is_alive and old.run_id == new.run_id:
                self.fail(WRONG_TASK, f"{new} takes the id of {old}")
            if (old.index, old.task.name) != (new.index, new.task.name):
                continue
            if old.run_id == new.run_id and old.alloc_id not in self.rewound:
                self.fail(RUNS_TWICE, f"{new} was started before")
            elif old.alloc_id == new.alloc_id:
                if old.is_alive:
                    self.fail(RUNS_TWICE, f"{new} starts beside {old}")
                is_excused = old.may_repeat or old.alloc_id in self.restarted
                if old.has_done_its_work and not is_excused:
                    self.fail(RUNS_TWICE, f"{new} starts, though {old} succeeded")
            elif old.is_alive:
                is_canary = self.scenario.has_canaries(new.group.name)
                if not is_canary and new.group.job_id not in self.may_overlap:
                    self.fail(RUNS_TWICE, f"{new} starts beside {old}, which has its slot")
            elif old.group == new.group and self._is_done_for_good(old):
                self.fail(RUNS_TWICE, f"{new} starts, though the allocation of {old} completed")

    def _is_done_for_good(self, old):
        own = self._beside(old)
        done = {one.task.name for one in own if one.has_done_its_work}
        return (
            old.group.is_batch
            and old.group.job_id not in self.may_redo
            and all(task.name in done for task in old.group.tasks if task.finishes)
            and all(one.has_done_its_work or one.was_signalled for one in own)
        )

    def _beside(self, process):
        return [one for one in self.processes if one.alloc_id == process.alloc_id]

    def _check_start_order(self, new):
        own, hook = self._beside(new), new.task.hook
        awaited = {"main": "prestart", "poststart": "main"}.get(hook)
        for task in new.group.tasks:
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
            if other.task.hook == "poststop" != hook and new.alloc_id not in self.rewound:
                self.fail(OUT_OF_ORDER, f"{new} starts after {other}")

    def signalled(self, process, signal):
        self.note(f"{process} gets {signal.name}")
        if not process.is_alive:
            return
        self._check_cause(process, signal)
        process.was_signalled = True
        if signal == Signals.SIGKILL or process.alloc_id in self.restarted:
            return
        for other in self._beside(process):
            if other.has_record != process.has_record:
                continue  # Only the one that has no record may be due to stop at all.
            if other.is_alive and _stop_rank(other.task) < _stop_rank(process.task):
                self.fail(OUT_OF_ORDER, f"{process} is stopped before {other} has ended")

    def _check_cause(self, process, signal):
        is_allowed = self.may_stop & {process.group.name, (process.alloc_id, process.task.name)}
        if process.group.runs_until_stopped and not is_allowed:
            self.fail(DISTURBED, f"{process} gets {signal.name}, and nobody asked for that")
        was_asked = process.was_signalled or process.has_missed_a_signal
        if signal == Signals.SIGKILL and not (process.has_record or was_asked):
            self.fail(NOT_ASKED_TO_STOP, f"{process} gets SIGKILL first")

    def check_identity(self, what, run):
        """A driver finds a process by the run's id alone, so that id must be this task's."""
        found = self.find(run.id)
        is_held = found and run.id in self.driver.processes
        if is_held and (found.alloc_id, found.task.name) != (run.alloc_id, run.task_name):
            self.fail(WRONG_TASK, f"'{what} {run.task_name}' reaches {found}")

    def find(self, run_id):
        return next((one for one in reversed(self.processes) if one.run_id == run_id), None)

    def why_not_carried_out(self, plan):
        """What is missing of a job that has room to run, if anything."""
        editions = {(group.name, group.edition) for group in plan.groups}
        for one in self.running(plan.id):
            if (one.group.name, one.group.edition) not in editions:
                return f"{one} of another version still runs"
        return self.why_not_done(plan)

    def why_not_done(self, plan):
        return next(filter(None, map(self._what_is_missing, plan.groups)), "")

    def _what_is_missing(self, group):
        latest = [one for one in self.processes if one.group.edition == group.edition]
        has_leader = any(task.leader for task in group.tasks)
        for task in group.tasks:
            runs = [one for one in latest if one.task.name == task.name]
            if group.is_batch and task.hook == "main" and task.leader == has_leader:
                if len({one.index for one in runs if one.has_succeeded}) < group.count:
                    return f"{task.name} has not succeeded {group.count} times"
            elif not group.is_batch and not task.finishes:
                count = sum(one.is_alive for one in runs)
                if count != group.count:
                    return f"{count} of {task.name} run, and not {group.count}"
                for one in (one for one in runs if one.is_alive and task.is_resizable):
                    size = task.cores and len(self.mask_of(one)), one.memory_mb
                    if size != (task.cores, task.memory_mb):
                        return f"{one} has the size {size}, and not {task.cores, task.memory_mb}"
        return ""

    def why_not_pinned(self):
        owned = CpuSet.union(self.mask_of(one) for one in self.alive() if one.task.cores)
        left = [one for one in self.alive() if one.awaits_pin and one.mask & owned]
        return f"{left[0]} stays on cpus {left[0].mask}, which an owner has" if left else ""

    def running(self, job_id):
        return [one for one in self.alive() if one.group.job_id == job_id]

    def why_not_released(self):
        kinds = {"alloc", "progress", "task", "run", "grant", "run-cgroup", "services", "placement"}
        kinds |= {"started-run"}
        sides = self.trees[self.parent].sides
        left = {
            "processes": [str(one) for one in self.alive()],
            "runs that a driver holds": [short(one) for one in self.driver.processes],
            "cgroups": [path for tree in self.trees.values() for path in tree.cgroups],
            "reserved cpus": str(sides["reserve"] | (self.usable - sides["share"])),
            "former trees": sorted(self.trees.keys() - {self.parent}),
            "records": sorted({kind for file in self.files.values() for kind, _ in file} & kinds),
        }
        return "; ".join(f"{what} are left: {which}" for what, which in left.items() if which)


def _stop_rank(task):
    return 0 if task.leader else 2 if task.sidecar else 1
