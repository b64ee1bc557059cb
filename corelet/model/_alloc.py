"""An allocation: one copy of a task group, placed on a node, and how much of the node it holds."""

import functools
from collections.abc import Iterable, Mapping
from typing import Literal

import attrs

from corelet.cgroupslib import NO_CPUS, CpuSet
from corelet.model._job import Job, TaskGroup
from corelet.model._task import Task
from corelet.model.meta._tuning import huge_pages_of, realtime_of

DesiredStatus = Literal["run", "stop", "evict"]
THROUGHOUT = "throughout"  # The phase of a task that runs beside all the others.


@attrs.frozen(kw_only=True)
class AllocatedPort:
    label: str
    value: int
    to: int = 0  # As the job has it: see `inside`.
    host_ip: str
    task: str = ""  # Set for a port from a task's own `resources.network` block.

    @property
    def inside(self) -> int:
        """The port that the task listens on."""
        return self.to if self.to > 0 else self.value


@attrs.frozen(kw_only=True)
class TaskResources:
    """The cpu, memory and devices that one task of an allocation has been given."""

    cpu_mhz: int  # For a task with cores, the MHz that they stand for.
    cores: int = 0
    # These three are the placer's proposal, if any. The node makes the final choice.
    cpus: CpuSet = NO_CPUS
    mems: CpuSet = NO_CPUS  # The NUMA nodes that its memory is bound to. Empty for any.
    devices: tuple[str, ...] = ()  # Instance ids.
    memory_mb: int
    memory_max_mb: int = 0


@attrs.frozen(kw_only=True)
class AllocUsage:
    """How much of a node an allocation holds, over all its tasks."""

    cores: int  # Of all tasks, whatever their lifecycle.
    cpu_mhz: int  # What the cores stand for, and the peak of the shared tasks.
    memory_mb: int  # At the lifecycle's peak.
    disk_mb: int
    has_shared_task: bool  # Or a real-time one: the agent then needs a shared cpu for itself.
    cpus: CpuSet
    devices: frozenset[str]
    has_realtime_task: bool = False
    huge_pages: Mapping[str, int] = attrs.field(factory=dict, hash=False)  # Of all tasks, by size.


@attrs.frozen(kw_only=True)
class AllocatedResources:
    """What placement sets aside for an allocation on its node."""

    resources: Mapping[str, TaskResources]  # By task name.
    ports: tuple[AllocatedPort, ...] = ()
    mbits: Mapping[str, int] = attrs.field(factory=dict)  # By network card.
    bound_memory_mb: Mapping[int, int] = attrs.field(factory=dict)  # By NUMA node, at the peak.
    resizes: int = 0  # How often an update in place has changed a task's size.


@attrs.frozen(kw_only=True)
class Allocation(AllocatedResources):
    """One copy of a task group, which a control plane wants this node to run or to stop."""

    id: str
    job: Job
    group_name: str
    index: int = 0
    preempts: tuple[str, ...] = ()  # The ids of the allocations that must stop to make room.
    desired_status: DesiredStatus = "run"
    skip_shutdown_delay: bool = False
    previous_id: str = ""  # Of the allocation that it replaces.
    # The allocations that may have its sticky disk, newest first. None leaves it to `previous_id`.
    disk_from: tuple[str, ...] | None = None
    deployment_id: str = ""  # The deployment for which the node judges its health.
    is_canary: bool = False  # True until it is promoted.

    @property
    def name(self) -> str:
        return f"{self.job.id}.{self.group_name}[{self.index}]"

    @property
    def group(self) -> TaskGroup:
        return next(group for group in self.job.task_groups if group.name == self.group_name)

    @property
    def is_sticky(self) -> bool:
        return self.group.is_sticky

    @property
    def disk_sources(self) -> tuple[str, ...]:
        """The ids of the allocations whose files it takes over."""
        if self.disk_from is not None:
            return self.disk_from
        return (self.previous_id,) if self.previous_id and self.is_sticky else ()

    def action(self, task_name: str, name: str) -> tuple[str, ...] | None:
        """Gives the command and arguments of a task's action, if it has one of that name."""
        actions = (task.actions for task in self.group.tasks if task.name == task_name)
        found = (action for action in next(actions, ()) if action.name == name)
        return next(((action.command, *action.args) for action in found), None)

    @functools.cached_property
    def usage(self) -> AllocUsage:
        """What it holds of the node. This is cached, since each placement adds up all of them."""
        return usage_of(self.group, self.resources)


def usage_of(group: TaskGroup, resources: Mapping[str, TaskResources]) -> AllocUsage:
    tasks = [(phase_of(task), resources[task.name], task.resources) for task in group.tasks]
    shared_mhz = peak((phase, held.cpu_mhz) for phase, held, _ in tasks if not held.cores)
    pinned = [held for held in resources.values() if held.cores]
    has_realtime_task = any(realtime_of(task).policy for task in group.tasks)
    return AllocUsage(
        cores=sum(held.cores for held in pinned),
        # A reserved core is of no use to others even while its task is not running.
        cpu_mhz=sum(held.cpu_mhz for held in pinned) + shared_mhz,
        memory_mb=peak((phase, held.memory_mb + asked.secrets_mb) for phase, held, asked in tasks),
        disk_mb=group.ephemeral_disk.size_mb,
        has_shared_task=len(pinned) < len(resources) or has_realtime_task,
        has_realtime_task=has_realtime_task,
        huge_pages=huge_pages_of(group.tasks),
        cpus=CpuSet.union(held.cpus for held in pinned),
        devices=frozenset(device for held in resources.values() for device in held.devices),
    )


def phase_of(task: Task) -> str:
    """Gives a task's lifecycle phase. Tasks overlap if they share one, or one is `THROUGHOUT`."""
    if task.lifecycle is None or task.lifecycle.hook == "poststart":
        return "main"
    is_early_sidecar = task.lifecycle.hook == "prestart" and task.lifecycle.sidecar
    return THROUGHOUT if is_early_sidecar else task.lifecycle.hook


def peak(amounts: Iterable[tuple[str, int]]) -> int:
    """Gives the most that is in use at once, from amounts that each have a phase."""
    phases: dict[str, int] = {}
    for phase, amount in amounts:
        phases[phase] = phases.get(phase, 0) + amount
    return phases.pop(THROUGHOUT, 0) + max(phases.values(), default=0)
