"""The records that the scheduler keeps and saves.

A job's records are tied by its `uid`, not its ID: a purged job lingers, unseen, until its tasks
have stopped, and its ID may be used again meanwhile.

Fields that end in `_time_ns` are on the wall clock, for people. Those in `_at_ns` are on the
scheduler's clock, for deadlines.
"""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from corelet.model import (
    AllocatedResources,
    Allocation,
    AllocHealth,
    AllocStatus,
    DesiredStatus,
    Job,
    JobType,
    TaskResources,
    UpdateStrategy,
)
from corelet.placement import Refusal

JobStatus = Literal["pending", "running", "dead"]
EvalStatus = Literal["pending", "blocked", "complete", "canceled"]
DeploymentStatus = Literal["running", "paused", "successful", "failed", "cancelled"]
Trigger = Literal[
    "job-register",
    "job-deregister",
    "job-scaling",
    "alloc-stop",
    "alloc-reschedule",
    "queued-allocs",
    "rolling-update",
    "deployment-watcher",
    "periodic-job",
]


@attrs.frozen(kw_only=True)
class Row:
    """The fields that every record has. `Transaction` sets the indexes and times."""

    uid: str = ""  # Of the job that it belongs to, if any.
    create_index: int = 0
    modify_index: int = 0
    create_time_ns: int = 0
    modify_time_ns: int = 0

    @property
    def key(self) -> str:
        raise NotImplementedError


@attrs.frozen(kw_only=True)
class _RowWithId(Row):
    id: str

    @property
    def key(self) -> str:
        return self.id


@attrs.frozen(kw_only=True)
class Namespace(Row):
    name: str
    description: str = ""
    meta: Mapping[str, str] = attrs.field(factory=dict)

    @property
    def key(self) -> str:
        return self.name


DEFAULT_NAMESPACE = Namespace(name="default", description="Default shared namespace")


@attrs.frozen(kw_only=True)
class ScalingEvent:
    """One request to scale a group, as `job scaling-events` lists it."""

    group: str
    count: int | None  # None for a message that changes nothing.
    previous_count: int = 0
    message: str = ""
    is_error: bool = False
    meta: Mapping[str, Any] = attrs.field(factory=dict)
    eval_id: str = ""
    create_time_ns: int = 0


@attrs.frozen(kw_only=True)
class JobRecord(Row):
    """A job's identity and status. Its definitions are in its `JobVersion`s."""

    namespace: str
    id: str
    version: int = 0
    status: JobStatus = "pending"
    is_purged: bool = False
    queued: Mapping[str, int] = attrs.field(factory=dict)  # Unplaced allocations, by group.
    wake_at_ns: int | None = None  # Its next reschedule or progress deadline.
    launch_time_ns: int | None = None  # A periodic job's next launch.
    parent_id: str = ""
    is_parent_checked: bool = False  # Earlier releases trusted a submitted `parent_id`.
    idempotency_token: str = ""
    scaling_events: tuple[ScalingEvent, ...] = ()

    @property
    def key(self) -> str:
        return self.uid


@attrs.frozen(kw_only=True)
class Submission:
    """The file that a job was read from."""

    source: str = ""
    format: str = ""
    variables: str = ""
    variable_flags: Mapping[str, str] = attrs.field(factory=dict)


def version_key(uid: str, number: int) -> str:
    return f"{uid}/{number}"


@attrs.frozen(kw_only=True)
class VersionTag:
    """A name for a version, which also keeps it from being collected."""

    name: str
    description: str
    tag_time_ns: int


@attrs.frozen(kw_only=True)
class JobVersion(Row):
    number: int
    # The last version that changed more than counts. Work finished since then stays finished.
    generation: int
    job: Job
    submission: Submission | None = None
    is_stable: bool = False  # Its deployment succeeded.
    tag: VersionTag | None = None

    @property
    def key(self) -> str:
        return version_key(self.uid, self.number)


@attrs.frozen(kw_only=True)
class Reschedule:
    """One earlier replacement of a failed allocation in the same slot."""

    previous_id: str
    at_ns: int
    delay_ns: int


@attrs.frozen(kw_only=True)
class AllocRecord(_RowWithId):
    """An allocation and its history. It names a version instead of holding the job."""

    version: int
    group: str
    index: int
    allocated: AllocatedResources
    # What it held before its latest resize. It holds that too until the node is done.
    former_resources: Mapping[str, TaskResources] = attrs.field(factory=dict)
    victims: tuple[str, ...] = ()
    starts_after: tuple[str, ...] = ()  # Its victims, and those that were stopping already.
    preempted_by: str = ""
    status: AllocStatus
    eval_id: str = ""
    desired_status: DesiredStatus = "run"
    desired_description: str = ""
    skip_shutdown_delay: bool = False
    previous_id: str = ""
    disk_from: tuple[str, ...] | None = None
    next_id: str = ""
    followup_eval_id: str = ""
    reschedules: tuple[Reschedule, ...] = ()
    ended_at_ns: int = 0
    is_retired: bool = False  # It was stopped because its slot went.
    is_drained: bool = False
    deployment_id: str = ""
    is_canary: bool = False
    declared_health: AllocHealth | None = None  # An operator's verdict, which wins over the node's.
    has_files: bool = True  # The runtime is told of it only while it has.

    @property
    def is_live(self) -> bool:
        """Whether it holds resources, as it does until the runtime says that it is over."""
        return not self.status.is_terminal

    @property
    def is_resizing(self) -> bool:
        return bool(self.former_resources) and self.status.resizes_done != self.allocated.resizes

    @property
    def holds_slot(self) -> bool:
        """Whether it counts as its group's copy number `index`, running or finished."""
        return self.desired_status == "run" and not self.next_id

    @property
    def serves(self) -> bool:
        return self.holds_slot and self.is_live

    @property
    def health(self) -> AllocHealth | None:
        """The verdict in its deployment, from an operator or else from the node."""
        if self.declared_health and self.declared_health.deployment_id == self.deployment_id:
            return self.declared_health
        return self.status.health_in(self.deployment_id, failed_at_ns=self.ended_at_ns)

    @property
    def is_healthy(self) -> bool | None:
        verdict = self.health
        return verdict.is_healthy if verdict else None

    def with_job(self, job: Job) -> Allocation:
        return Allocation(
            id=self.id,
            job=job,
            group_name=self.group,
            index=self.index,
            **attrs.asdict(self.allocated, recurse=False),
            preempts=self.starts_after,
            desired_status=self.desired_status,
            skip_shutdown_delay=self.skip_shutdown_delay,
            previous_id=self.previous_id,
            disk_from=self.disk_from,
            deployment_id=self.deployment_id,
            is_canary=self.is_canary,
        )


def allocated_to(alloc: Allocation) -> AllocatedResources:
    """Give what the placer set aside, without the job, which is saved once for each version."""
    names = attrs.fields_dict(AllocatedResources)
    return AllocatedResources(**{name: getattr(alloc, name) for name in names})


@attrs.frozen(kw_only=True)
class GroupProgress:
    """How far a deployment has come in one task group."""

    policy: UpdateStrategy
    total: int
    canaries: int  # None are wanted if nothing is to be replaced.
    is_promoted: bool = False
    canary_ids: tuple[str, ...] = ()
    placed: int = 0
    healthy: int = 0
    unhealthy: int = 0
    due_at_ns: int | None = None  # By when one more must be healthy.

    @property
    def awaits_promotion(self) -> bool:
        return self.canaries > 0 and not self.is_promoted


@attrs.frozen(kw_only=True)
class Deployment(_RowWithId):
    """The rollout of one version of a job."""

    namespace: str
    job_id: str
    version: int
    job_modify_index: int
    job_create_index: int
    groups: Mapping[str, GroupProgress]
    status: DeploymentStatus = "running"
    ending: str = ""  # Why it is over.
    reverted_to: int | None = None

    @property
    def is_active(self) -> bool:
        return self.status in ("running", "paused")

    def holds(self, group: str, *, is_canary: bool) -> bool:
        """Whether it keeps the group's canary slots, or its others, on the old version."""
        if group not in self.groups or self.status == "successful":
            return False
        return self.status != "running" or (self.groups[group].awaits_promotion and not is_canary)


@attrs.frozen(kw_only=True)
class Preemption:
    types: frozenset[JobType]  # Of the jobs that may evict others.
    modify_index: int = 1


@attrs.frozen(kw_only=True)
class Unplaced:
    """How many of a group's allocations could not be placed, and why."""

    refusal: Refusal
    count: int


@attrs.frozen(kw_only=True)
class Evaluation(_RowWithId):
    """One pass of the scheduler over a job, or a reason to make another."""

    namespace: str
    job_id: str
    job_type: str
    priority: int
    job_modify_index: int
    trigger: Trigger
    status: EvalStatus = "complete"
    unplaced: Mapping[str, Unplaced] = attrs.field(factory=dict)  # By group.
    queued: Mapping[str, int] = attrs.field(factory=dict)
    previous_id: str = ""
    next_id: str = ""
    blocked_id: str = ""
    deployment_id: str = ""
    wait_until_time_ns: int = 0

    @property
    def is_open(self) -> bool:
        return self.status in ("pending", "blocked")
