"""The values from which the map and the reasons are computed."""

import functools
import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import attrs

from corelet.cgroupslib import NO_CPUS, CpuAssignment, CpuSet, Ledger, Level, Shortfall, Topology
from corelet.model import Allocation, AllocStatus

Wire = dict[str, Any]


@attrs.frozen(kw_only=True)
class Exclusions:
    """The settings that keep tasks off cpus."""

    for_host: CpuSet = NO_CPUS
    reservable: CpuSet | None = None  # None for all.


@attrs.frozen(kw_only=True)
class TaskCpus:
    """A task that owns cpus, or has a run on the shared ones."""

    assignment: CpuAssignment
    task: str
    cpus: CpuSet
    key: str = ""  # An owner's letters on the map.

    @property
    def id(self) -> tuple[str, str]:
        return self.assignment.alloc_id, self.task

    @property
    def name(self) -> str:
        return f"{self.assignment.label}/{self.task}"


@attrs.frozen(kw_only=True)
class Facts:
    """The machine and its tasks at one moment."""

    node_name: str
    topology: Topology
    offline: CpuSet = NO_CPUS
    exclusions: Exclusions = Exclusions()
    level: Level
    shortfalls: Sequence[Shortfall] = ()
    ledger: Ledger
    waiting: int = 0
    allocations: Mapping[str, tuple[Allocation, AllocStatus]]
    shared_runs: Mapping[tuple[str, str], CpuSet]  # By allocation id and task.
    borrowers: Collection[tuple[str, str]] = ()
    noisy: Mapping[int, Sequence[str]] = attrs.field(factory=dict)  # The causes, by cpu.

    @functools.cached_property
    def owners(self) -> list[TaskCpus]:
        """The tasks that own cpus, in the order of their lowest."""
        found = [
            TaskCpus(assignment=assignment, task=task, cpus=cpus)
            for assignment in self.ledger.assignments.values()
            for task, cpus in assignment.cpus.items()
        ]
        found.sort(key=lambda owner: (not owner.cpus, min(owner.cpus, default=0)))
        return [attrs.evolve(owner, key=_key(number)) for number, owner in enumerate(found)]

    @functools.cached_property
    def owner_by_cpu(self) -> Mapping[int, TaskCpus]:
        """Each reserved cpu's owner, also while a resize is giving it that cpu or taking it."""
        return {
            cpu: owner
            for owner in self.owners
            for cpu in owner.cpus | owner.assignment.in_transit.get(owner.task, NO_CPUS)
        }

    @functools.cached_property
    def sharers(self) -> list[TaskCpus]:
        found = (
            TaskCpus(assignment=assignment, task=task, cpus=cpus)
            for (alloc_id, task), cpus in self.shared_runs.items()
            if (assignment := self.ledger.assignments.get(alloc_id))
        )
        return sorted(found, key=lambda sharer: sharer.name)

    def state_of(self, task: TaskCpus) -> Literal["pending", "running", "dead", "stopping"]:
        if task.assignment.stopping:
            return "stopping"
        known = self.allocations.get(task.assignment.alloc_id)
        status = known[1].tasks.get(task.task) if known else None
        return status.state if status else "pending"


def _key(number: int) -> str:
    """An owner's letters: A to Z, then AA, as a spreadsheet names its columns."""
    earlier, last = divmod(number, 26)
    return (_key(earlier - 1) if earlier else "") + string.ascii_uppercase[last]
