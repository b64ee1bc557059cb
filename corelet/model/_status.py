"""What a node reports of an allocation and its tasks."""

import enum
from collections.abc import Mapping
from typing import Literal

import attrs

from corelet.cgroupslib import CpuSet

BRIDGE_INTERFACE = "eth0"  # The name of the interface inside a group's network namespace.

ClientStatus = Literal["pending", "running", "complete", "failed"]


class EventType(enum.StrEnum):
    """Nomad's names for what happens to a task."""

    RECEIVED = "Received"
    SETUP = "Task Setup"
    SETUP_FAILURE = "Setup Failure"
    FAILED_VALIDATION = "Failed Validation"
    HOOK_FAILED = "Task hook failed"
    HOOK_MESSAGE = "Task hook message"
    TEMPLATE = "Template"
    DOWNLOADING_ARTIFACTS = "Downloading Artifacts"
    ARTIFACT_FAILED = "Failed Artifact Download"
    DRIVER = "Driver"
    DRIVER_FAILURE = "Driver Failure"
    STARTED = "Started"
    TERMINATED = "Terminated"
    RESTARTING = "Restarting"
    NOT_RESTARTING = "Not Restarting"
    RESTART_SIGNALED = "Restart Signaled"
    SIGNALING = "Signaling"
    KILLING = "Killing"
    KILLED = "Killed"
    SHUTDOWN_DELAY = "Waiting for shutdown delay"
    SIBLING_FAILED = "Sibling Task Failed"
    LEADER_DEAD = "Leader Task Dead"
    MAIN_DEAD = "Main Tasks Dead"
    ALLOC_UNHEALTHY = "Alloc Unhealthy"
    DISK_EXCEEDED = "Disk Resources Exceeded"
    RECONNECTED = "Reconnected"


@attrs.frozen(kw_only=True)
class TaskEvent:
    """One thing that happened to a task, as `alloc status` lists it."""

    type: EventType
    time_ns: int  # Since the Unix epoch.
    message: str
    fails_task: bool = False
    details: Mapping[str, str] = attrs.field(factory=dict)  # Nomad's keys, such as "exit_code".


@attrs.frozen(kw_only=True)
class TaskState:
    """How far a task has come, and its latest events."""

    state: Literal["pending", "running", "dead"] = "pending"
    failed: bool = False
    restarts: int = 0
    # Since the Unix epoch; zero for never.
    started_at_ns: int = 0
    finished_at_ns: int = 0
    last_restart_ns: int = 0
    events: tuple[TaskEvent, ...] = ()  # The last ten.


@attrs.frozen
class AllocHealth:
    """Whether an allocation is healthy, for the one deployment that it names."""

    deployment_id: str
    is_healthy: bool
    time_ns: int  # Since the Unix epoch.


@attrs.frozen(kw_only=True)
class AllocStatus:
    """What a node reports of one allocation to its control plane."""

    alloc_id: str
    client_status: ClientStatus = "pending"
    tasks: Mapping[str, TaskState] = attrs.field(factory=dict)
    # What each task was really granted. A task with cpus has `mems`, which is empty for any node.
    cpus: Mapping[str, CpuSet] = attrs.field(factory=dict)
    mems: Mapping[str, CpuSet] = attrs.field(factory=dict)
    devices: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    bound_memory_mb: Mapping[int, int] = attrs.field(factory=dict)  # By NUMA node.
    has_disk: bool = False  # It has taken over all that was left of its slot's sticky disk.
    health: AllocHealth | None = None
    bridge_address: str = ""
    resizes_done: int = 0  # It equals the allocation's `resizes` once the latest is in force.

    @property
    def is_terminal(self) -> bool:
        return self.client_status in ("complete", "failed")

    @property
    def has_started(self) -> bool:
        return any(state.started_at_ns for state in self.tasks.values())

    @property
    def took_over_disk(self) -> bool:
        """Whether it has all the files of its sticky disk. No task starts before that."""
        return self.has_disk or self.has_started

    def health_in(self, deployment_id: str, *, failed_at_ns: int) -> AllocHealth | None:
        """Gives the verdict for a deployment. To fail before any verdict is to be unhealthy."""
        if self.health and self.health.deployment_id == deployment_id:
            return self.health
        if deployment_id and self.client_status == "failed":
            return AllocHealth(deployment_id, False, failed_at_ns)
        return None
