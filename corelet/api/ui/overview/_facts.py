"""The host's jobs and allocations at one moment, as frozen values that a thread may read."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from corelet.hooks import CheckResult, DeclaredCheck
from corelet.model import Allocation, AllocStatus, Job, Node
from corelet.scheduler import AllocView, Deployment, JobView, State, Unplaced

Checks = Sequence[tuple[DeclaredCheck, CheckResult]]


@attrs.frozen(kw_only=True)
class JobFacts:
    """A job. Only a lone host knows more of it than its definition."""

    job: Job
    version: int | None = None
    status: str = ""
    unplaced: Mapping[str, Unplaced] = attrs.field(factory=dict)  # By group.
    deployments: Sequence[Deployment] = ()  # The last two, oldest first.


@attrs.frozen(kw_only=True)
class Facts:
    """What one caller may see."""

    node: Node
    is_joined: bool
    jobs: Sequence[JobFacts]
    # A lone host's records, which outlast an allocation's files, or else the runtime's own.
    allocs: Sequence[AllocView | tuple[Allocation, AllocStatus]]
    checks: Mapping[str, Checks]  # By allocation.


def scheduled_jobs(state: State, sees: Callable[[str], bool]) -> list[JobFacts]:
    return [_scheduled(state, view) for view in state.list_jobs() if sees(view.record.namespace)]


def _scheduled(state: State, view: JobView) -> JobFacts:
    uid = view.record.uid
    blocked = (one.unplaced for one in state.evals.of(uid) if one.status == "blocked")
    return JobFacts(
        job=view.version.job,
        version=view.version.number,
        status=view.record.status,
        unplaced=next(blocked, {}),
        deployments=list(state.deployments.of(uid))[-2:],
    )


def jobs_of(allocs: Sequence[tuple[Allocation, AllocStatus]]) -> list[JobFacts]:
    """List the jobs of a joined node's allocations, each as an unfinished one has it if any is."""
    unfinished_last = sorted(allocs, key=lambda pair: not pair[1].is_terminal)
    jobs = {(alloc.job.namespace, alloc.job.id): alloc.job for alloc, _ in unfinished_last}
    return [JobFacts(job=job) for job in jobs.values()]
