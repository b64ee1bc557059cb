"""The cgroups of the modelled host, as an agent's `Partitions`."""

from pathlib import Path
from signal import Signals

import attrs
import trio

from corelet.cgroupslib import (
    NO_CPUS,
    CgroupError,
    CpuSet,
    Drift,
    RunQueueTimes,
    TaskCgroup,
    Usage,
    allowed_cpus,
)
from corelet.cgroupslib.backends._former import FormerTrees, WithFormerTrees
from corelet.cgroupslib.backends._tree import CgroupTree
from tests.simulation.world import Tree, short

_NO_SUCH_PID = 2**22 + 1  # Above the most that Linux gives out.


def open_partitions(life, former_parents):
    """Only a single tree is modelled. What keeps several in step is the real code."""
    present = Cgroups(life, life.world.parent)
    others = sorted(set(former_parents) - {life.world.parent})
    former = FormerTrees([Cgroups(life, parent) for parent in others], None)
    former.take_over()
    present.set_up()
    return WithFormerTrees(present, former) if former.trees else present


@attrs.frozen
class MachineMonitor:
    usable: CpuSet

    def read_usable_cpus(self):
        return self.usable

    def near(self, cpus):
        return self.usable


class WaitCounter:
    """Some lenders are held up from their start, and so get their cpus back for a while."""

    def __init__(self, rng):
        self._is_held_up, self.total = rng.random() < 0.4, RunQueueTimes()

    def read(self, pids):
        timeslices = int(100 * trio.current_time()) * self._is_held_up
        self.total = RunQueueTimes(wait_ns=timeslices * 10**6, timeslices=timeslices)


@CgroupTree.register
class Cgroups:
    """One tree. It makes the real tree's writes in order, and its refusals."""

    backend, level, shortfalls, trees = "v2", "cpuset", (), (Path("/nowhere"),)
    must_leave_a_cpu = False

    def __init__(self, life, parent):
        self._life, self._world, self._parent = life, life.world, parent
        self.usable, self.parents = life.world.usable, (parent,)

    @property
    def _tree(self):
        if not self.is_present():
            raise CgroupError(f"cannot use {self._parent}: it is gone")
        return self._world.trees[self._parent]

    def _cross(self, what):
        if self._life.troubles.is_out("cgroups", self._life.cross(what, ("error", "outage"))):
            raise CgroupError(f"cannot {what}: Too many open files")

    def _write(self, side, cpus):
        if self._tree.sides[side] != cpus:
            self._cross(f"write {cpus or 'nothing'} to {self._parent}/{side}")
            self._tree.sides[side] = cpus
            self._world.after_change()

    def _inside(self, task):
        return [one for one in self._world.alive() if one.cgroup == task.path and task.path]

    def _owners(self, split, tasks):
        """Each cgroup in `reserve`, with the cpus that it is to have."""
        known = {task.path: task for task in tasks}
        for written in self.existing():
            if written.reserved:
                cpus = known.get(written.path, written).reserved
                yield written, cpus if self._inside(written) else cpus & split.reserve

    def is_present(self):
        return self._parent in self._world.trees

    def has_tasks(self):
        return bool(self.existing())

    def holds(self, task):
        return task.path.startswith(f"{self._parent}/")

    def set_up(self):
        self._world.trees.setdefault(self._parent, Tree({"share": self.usable, "reserve": NO_CPUS}))

    def tear_down(self):
        self._cross(f"remove {self._parent}")
        del self._world.trees[self._parent]
        self._world.wake()

    def resize(self, usable):
        self.usable = usable

    def widen(self, task):
        pass

    def check_split(self, split, tasks):
        for task, cpus in self._owners(split, tasks):
            if not cpus <= split.reserve:
                raise CgroupError(f"cannot release cpus: {task.name} still runs on them")
        for task in self.existing():
            if self._inside(task) and not allowed_cpus(task, split):
                raise CgroupError(f"cannot reserve every cpu: {task.name} still runs in share")

    def shrink_share(self, split, tasks):
        if self._is_open(split.reserve, split):
            self._set_share(split)

    def _is_open(self, cpus, split):
        sides = self._tree.sides
        return cpus & (sides["share"] | sides.get("borrow", NO_CPUS) - split.lent)

    def _set_share(self, split):
        self._write("share", split.share)
        if "borrow" in self._tree.sides:
            self._write("borrow", split.borrow)

    def prepare_lending(self, task, split):
        try:
            self._open_borrow(split)
        except CgroupError as error:
            return str(error)
        return "" if self.holds(task) else "it has no cgroup here"

    def _open_borrow(self, split):
        if "borrow" not in (sides := self._tree.sides):
            self._cross(f"create {self._parent}/borrow")
            sides["borrow"] = sides["share"] | split.lent

    def as_borrower(self, task):
        return attrs.evolve(task, partition="borrow", path=f"{self._parent}/borrow/{task.name}")

    def set_limits(self, task, limits):
        self._cross(f"write the limits of cgroup {short(task.name)}")

    def usage(self, task):
        """The smallest size has to wait for a task that is in its first seconds."""
        return Usage(memory_bytes=40 << 20 if trio.current_time() < 4 else 0)

    def apply(self, split, tasks):
        self.check_split(split, tasks)
        sides, owners = self._tree.sides, list(self._owners(split, tasks))
        in_use = CpuSet.union(cpus for _, cpus in owners)
        if self._is_open(in_use, split):
            self._set_share(split)
        self._write("reserve", sides["reserve"] | in_use)
        for task, cpus in owners:
            if cpus and cpus != task.reserved:
                self._cross(f"write {cpus} to cgroup {short(task.name)}")
                self._tree.cgroups[task.path] = attrs.evolve(task, reserved=cpus)
                self._world.after_change()
        self._write("reserve", sides["reserve"] & split.reserve)
        self._set_share(split)
        self._write("reserve", split.reserve)

    def audit(self, split, tasks, limits):
        has_drifted = any(cpus and cpus != one.reserved for one, cpus in self._owners(split, tasks))
        is_right = all(cpus == getattr(split, side) for side, cpus in self._tree.sides.items())
        if is_right and not has_drifted:
            return []
        self.apply(split, tasks)
        return [Drift(None, "the cgroups had other cpus")]

    def plan(self, name, *, reserved, preferred):
        path = f"{self._parent}/{'reserve' if reserved else 'share'}/{name}"
        return TaskCgroup(name=name, reserved=reserved, preferred=preferred, path=path)

    def create(self, task, limits, split):
        if task.partition == "borrow":
            self._open_borrow(split)
        granted = self._tree.sides[task.partition]
        if task.reserved:
            granted -= self._is_open(granted, split)
        if not allowed_cpus(task, split) or (
            task.path and not allowed_cpus(task, split) <= granted
        ):
            raise CgroupError(f"cannot start task {task.name}: its side lacks the cpus")
        if task.path and not self.holds(task):
            raise CgroupError(f"cannot start task {task.name}: its tree is not this corelet's")
        if task.path:
            self._cross(f"create cgroup {short(task.name)}")
            self._tree.cgroups[task.path] = task

    def remove(self, task):
        if self._inside(task):
            raise CgroupError(f"cannot remove {task.name}: processes are in it")
        if self._world.has_cgroup(task.path):
            self._cross(f"remove cgroup {short(task.name)}")
            del self._world.tree_of(task.path).cgroups[task.path]
            self._world.wake()

    def existing(self, but=()):
        tasks = self._tree.cgroups.values() if self.is_present() else ()
        return [task for task in tasks if task.name not in but]

    def pids(self, task):
        return [_NO_SUCH_PID for _ in self._inside(task)]

    def kill(self, task, *, timeout_s):
        for process in self._inside(task):
            self._cross(f"kill cgroup {short(task.name)}")
            self._world.signalled(process, Signals.SIGKILL)
            process.kill()

    def oom_kills(self, task):
        self._cross(f"read cgroup {short(task.name)}")
        return 0
