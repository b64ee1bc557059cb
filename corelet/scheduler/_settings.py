"""What the operator, through the agent, decides for the scheduler."""

from collections.abc import Callable

import attrs

from corelet.model import MAX_COUNT, PREEMPT_BY_DEFAULT, JobType


@attrs.frozen(kw_only=True)
class DiskUsage:
    """How full the allocations' file system is, each from 0 to 100."""

    space_percent: float = 0
    inodes_percent: float = 0


@attrs.frozen(kw_only=True)
class SchedulerSettings:
    http_address: str = "127.0.0.1:4646"  # Where a CLI dials this node for logs, files and exec.
    tls_enabled: bool = False
    preempting: frozenset[JobType] = PREEMPT_BY_DEFAULT  # Until the API says otherwise.

    gc_max_allocs: int = 50  # Finished allocations that keep their files.
    gc_disk_usage_threshold: float = 80
    gc_inode_usage_threshold: float = 70
    gc_interval: float = 60  # Seconds between looks at the disk.
    disk_usage: Callable[[], DiskUsage] | None = None  # Called in a thread.

    max_job_count: int = MAX_COUNT  # Allocations of one job.
    max_finished_allocs: int = 1000
    max_dead_jobs: int = 200
    max_versions: int = 6  # For each job, besides those that its allocations run.
    max_evaluations: int = 25  # Closed ones, for each job.
