"""The interface of a backend, and the values that it is given."""

import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

import attrs

from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._findings import Drift, Shortfall
from corelet.cgroupslib._foreign_place import ForeignPlace

Level = Literal["host", "cpuset", "affinity"]
Backend = Literal["v1", "v2", "systemd", "affinity"]


class CgroupError(Exception):
    """The kernel or systemd refused a change, or did not carry it out."""


@attrs.frozen
class Split:
    """How the usable cpus are divided. Either partition may be empty."""

    share: CpuSet
    reserve: CpuSet
    lent: CpuSet = NO_CPUS  # The part of `reserve` whose idle time borrowers may use.

    @property
    def borrow(self) -> CpuSet:
        return self.share | self.lent


@attrs.frozen(kw_only=True)
class Limits:
    cpu_mhz: int  # Becomes the task's weight among its neighbours, not a ceiling.
    memory_mb: int
    # As in Nomad: above 0 it is the hard limit and `memory_mb` a soft one; -1 is no hard limit.
    memory_max_mb: int = 0
    pids: int = 0  # Processes and threads together. 0 is no limit.
    # The most pages of each size that is counted, such as "2MB". Other sizes have no limit.
    huge_pages: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    # "fifo" or "rr", with a priority from 1 to 99. No cgroup holds these, so the driver sets them.
    realtime_policy: str = ""
    realtime_priority: int = 0


def hard_limit_mb(limits: Limits) -> float:
    most = limits.memory_max_mb or limits.memory_mb
    return most if most > 0 else math.inf


TaskLimits = Mapping[str, Limits]  # By `TaskCgroup.name`.


@attrs.frozen(kw_only=True)
class TaskCgroup:
    """The cgroup of one run of a task. It is saved, so it survives a change of configuration."""

    name: str
    reserved: CpuSet = NO_CPUS  # The cpus that it owns.
    partition: Literal["share", "reserve", "borrow"] = attrs.field(
        default=attrs.Factory(lambda task: "reserve" if task.reserved else "share", takes_self=True)
    )
    preferred: CpuSet = NO_CPUS  # The part of `share` that a shared task would keep to.
    mems: CpuSet = NO_CPUS  # The NUMA nodes that its memory is bound to. Empty for any.
    # Below the hierarchy's root, as a container engine's cgroupfs driver takes it for a parent.
    # Empty when there is no cgroup.
    path: str = ""
    slice_name: str = ""  # The same place for an engine's systemd driver, if it has such a name.
    directories: tuple[str, ...] = ()
    join_files: tuple[str, ...] = ()  # A process joins by writing "0" to each.
    # With no cgroup, the task's processes are recognised by these variables, which they inherit.
    marker: Mapping[str, str] = attrs.field(factory=dict)
    foreign: ForeignPlace | None = None  # Set if its driver may put the task elsewhere.

    def without_cgroup(self) -> "TaskCgroup":
        marker = {"CORELET_RUN_ID": self.name}
        return attrs.evolve(
            self, path="", slice_name="", directories=(), join_files=(), marker=marker
        )


def allowed_cpus(task: TaskCgroup, split: Split) -> CpuSet:
    """The cpus that a task may run on. Applying, auditing and checking all go by this."""
    if task.partition == "reserve":
        return task.reserved
    cpus = split.borrow if task.partition == "borrow" else split.share
    return task.preferred & cpus or cpus


@attrs.frozen(kw_only=True)
class Usage:
    """A task's counters. Those that the host cannot give are zero."""

    user_ns: int = 0
    system_ns: int = 0
    throttled_ns: int = 0
    throttled_periods: int = 0
    memory_bytes: int = 0
    rss_bytes: int = 0
    cache_bytes: int = 0
    swap_bytes: int = 0
    peak_bytes: int = 0
    reclaimable_bytes: int = 0  # The part of `memory_bytes` that the kernel can take back.


class Partitions(Protocol):
    """Keeps tasks in the `share`, `reserve` and `borrow` partitions. Each backend implements it.

    Every method blocks, and is safe to repeat. `apply`, `audit`, `resize`, `prepare_lending`,
    `create`, `create_child`, `set_limits` and `remove` change the tree, so they must run one at a
    time; the others may run in any thread.
    A backend needs nothing from earlier calls, so a new instance can carry on from saved values.
    """

    @property
    def backend(self) -> Backend: ...

    @property
    def level(self) -> Level:
        """The level in force now. Each `apply` and `audit` may find that `host` is lost or back."""

    @property
    def must_leave_a_cpu(self) -> bool:
        """Whether reserving every usable cpu would leave the rest of the machine with none."""

    @property
    def trees(self) -> tuple[Path, ...]:
        """The top of each cpuset tree of ours, to be watched for writes from outside."""

    @property
    def parents(self) -> tuple[str, ...]:
        """The present tree and each former one, to be saved as the next `former_parents`."""

    @property
    def usable(self) -> CpuSet: ...

    @property
    def shortfalls(self) -> tuple[Shortfall, ...]:
        """What is not enforced on this host, and why."""

    def apply(self, split: Split, tasks: Sequence[TaskCgroup]) -> None:
        """Put `split` in force for `tasks` and all below them, and read it back."""

    def audit(self, split: Split, tasks: Sequence[TaskCgroup], limits: TaskLimits) -> list[Drift]:
        """Repair whatever differs from `split`, and give the differences.

        A task that is not in `limits` has only its cpus and memory nodes checked.
        """

    def resize(self, usable: CpuSet) -> None:
        """Take a new set of usable cpus. The caller then applies a split of them."""

    def widen(self, task: TaskCgroup) -> None:
        """After an `apply` that changed an owner's cpus, let its threads use the new ones."""

    def plan(self, name: str, *, reserved: CpuSet, preferred: CpuSet) -> TaskCgroup:
        """Choose a task's place without making it. `name` is of letters, digits, `_` and `.`."""

    def prepare_lending(self, task: TaskCgroup, split: Split) -> str:
        """Make `borrow` if it is missing. Gives the reason if the task cannot lend or borrow."""

    def as_borrower(self, task: TaskCgroup) -> TaskCgroup:
        """Move a planned shared task to `borrow`. `prepare_lending` has had no objection."""

    def create(self, task: TaskCgroup, limits: Limits, split: Split) -> None: ...

    def create_child(self, task: TaskCgroup, name: str, split: Split) -> None:
        """Make the cgroup that an engine is about to use, where it would race with `apply`."""

    def set_limits(self, task: TaskCgroup, limits: Limits) -> None:
        """Change a running task's limits. The caller has checked its use of memory."""

    def remove(self, task: TaskCgroup) -> None:
        """Remove an empty task cgroup and all below it."""

    def existing(self, but: Container[str] = ()) -> list[TaskCgroup]:
        """The kernel's task cgroups, `but` those so named, with the cpus of those in `reserve`."""

    def pids(self, task: TaskCgroup) -> list[int]: ...

    def kill(self, task: TaskCgroup, *, timeout_s: float) -> None:
        """Kill every process of the task, and return once they are gone."""

    def oom_kills(self, task: TaskCgroup) -> int: ...

    def usage(self, task: TaskCgroup) -> Usage: ...

    def tear_down(self) -> None:
        """Remove the parent and its partitions, once every task cgroup is gone."""
