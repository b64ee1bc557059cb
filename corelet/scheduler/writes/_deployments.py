"""Takes a deployment from the version that opens it to its success or failure.

A job's latest deployment is that of its current version, unless it has ended. `_reconcile` reads
it to see how far an update may go. This module moves it on, by its allocations' health and time.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

import attrs

from corelet.errors import ConflictError
from corelet.model import Job, TaskGroup, quote
from corelet.scheduler.decisions._reconcile import has_canary_slots
from corelet.scheduler.decisions._rescheduling import reschedule_delay_ns
from corelet.scheduler.decisions._updates import needs_replacing
from corelet.scheduler.state._records import AllocRecord, Deployment, GroupProgress, JobVersion
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes._versions import derive_version


def current_deployment(txn: Transaction, uid: str) -> Deployment | None:
    number = txn.jobs[uid].version
    return next((row for row in txn.deployments.of(uid) if row.version == number), None)


def advance(txn: Transaction, uid: str) -> Deployment | None:
    """Move a job's deployment on, and give that of the version that is current afterwards."""
    current = txn.current_version(uid)
    for older in txn.deployments.of(uid):
        if older.is_active and older.version != current.number:
            why = "because job is stopped" if current.job.stop else "due to newer version of job"
            txn.deployments.update(older.id, status="cancelled", ending=f"Cancelled {why}")
    deployment = current_deployment(txn, uid)
    if deployment is None and current.create_index == txn.index:
        return _open(txn, current)
    if deployment is None or not deployment.is_active:
        return deployment
    deployment = recount(txn, deployment)
    if deployment.status == "running":
        _judge(txn, deployment, current)
    if txn.jobs[uid].version != current.number:  # It was reverted.
        return advance(txn, uid)
    return txn.deployments[deployment.id]


def _open(txn: Transaction, version: JobVersion) -> Deployment | None:
    job, groups = version.job, {}
    # An earlier version's canaries have no slot to be replaced in: they only stop.
    are_extra = has_canary_slots(job)
    allocs = (old for old in txn.allocs.of(version.uid) if not (old.is_canary and are_extra))
    serving = {(old.group, old.version): old for old in allocs if old.serves}
    # An automatic revert has no canaries: the version is proven, and nobody is there to promote.
    is_revert = any(
        earlier.reverted_to is not None and earlier.version == version.number - 1
        for earlier in txn.deployments.of(version.uid)
    )
    for group in () if job.stop else job.task_groups:
        total = group.count - _lost_slots(txn, version, group)
        if (policy := group.update) and policy.max_parallel and total:
            replaces = any(
                needs_replacing(txn.version_of(alloc).job, job, group.name)
                for alloc in serving.values()
                if alloc.group == group.name
            )
            canaries = policy.canary if replaces and not is_revert else 0
            if not are_extra:  # `canary` is then a percentage of the nodes, rounded up.
                canaries = min(canaries, 1)
            groups[group.name] = GroupProgress(policy=policy, total=total, canaries=canaries)
    if not groups:
        return None
    return txn.deployments.add(
        Deployment(
            uid=version.uid,
            id=txn.new_id(),
            namespace=job.namespace,
            job_id=job.id,
            version=version.number,
            job_modify_index=version.create_index,
            job_create_index=txn.jobs[version.uid].create_index,
            groups=groups,
        )
    )


def _lost_slots(txn: Transaction, version: JobVersion, group: TaskGroup) -> int:
    """Count the slots that stay empty, since a change of counts revives no failed allocation."""
    if version.job.type == "system":  # Each request for it does.
        return 0
    return sum(
        alloc.version >= version.generation
        and reschedule_delay_ns(group.reschedule_policy, alloc) is None
        for alloc in txn.allocs.of(version.uid)
        if alloc.group == group.name and alloc.index < group.count
        if alloc.holds_slot and not (alloc.is_live or alloc.is_canary)
    )


def _members(txn: Transaction, deployment: Deployment) -> dict[str, list[AllocRecord]]:
    members: dict[str, list[AllocRecord]] = {name: [] for name in deployment.groups}
    for alloc in txn.allocs.of(deployment.uid):
        if alloc.deployment_id == deployment.id:
            members[alloc.group].append(alloc)
    return members


def recount(txn: Transaction, deployment: Deployment) -> Deployment:
    """Count an active deployment's allocations, and set each group's progress deadline."""
    members = _members(txn, deployment)
    is_paused = deployment.status == "paused" or not txn.maintenance.is_eligible
    groups = {
        name: _progress_of(progress, members[name], txn.now_ns, is_paused)
        for name, progress in deployment.groups.items()
    }
    return txn.deployments.update(deployment.id, groups=groups)


def _progress_of(
    before: GroupProgress, members: Sequence[AllocRecord], now_ns: int, is_paused: bool
) -> GroupProgress:
    verdicts = [alloc.is_healthy for alloc in members]
    # A canary that stopped at promotion does not count towards the total that must be healthy.
    stopped = sum(bool(before.is_promoted and old.is_canary and old.is_healthy) for old in members)
    canary_ids = (*before.canary_ids, *(alloc.id for alloc in members if alloc.is_canary))
    now = attrs.evolve(
        before,
        placed=len(members),
        healthy=verdicts.count(True) - stopped,
        unhealthy=verdicts.count(False),
        canary_ids=tuple(dict.fromkeys(canary_ids)),
    )
    allowed_ns = now.policy.progress_deadline_ns
    # Room, and an operator's promotion, are waited for without limit.
    if is_paused or not allowed_ns or not members or _lacking(now, members) <= 0:
        return attrs.evolve(now, due_at_ns=None)
    if now.due_at_ns is None or now.healthy > before.healthy:
        return attrs.evolve(now, due_at_ns=now_ns + allowed_ns)
    return now


def _lacking(progress: GroupProgress, members: Iterable[AllocRecord]) -> int:
    """How many more must be healthy for the group's next stage: promotion, or the end."""
    wanted = progress.canaries if progress.awaits_promotion else progress.total
    healthy = (alloc for alloc in members if alloc.serves and alloc.is_healthy)
    # Canaries beyond the group's count stop after promotion.
    return wanted - sum(alloc.index < wanted or not progress.canaries for alloc in healthy)


def _judge(txn: Transaction, deployment: Deployment, version: JobVersion) -> None:
    members = _members(txn, deployment)
    if failures := dict(_failures(txn, deployment, version.job)):
        fail(txn, deployment, f"Failed due to {next(iter(failures.values()))}", failures)
        return
    waiting = {name: group for name, group in deployment.groups.items() if group.awaits_promotion}
    judged = waiting or deployment.groups
    if any(_lacking(group, members[name]) > 0 for name, group in judged.items()):
        return
    if not waiting:
        ending = "Deployment completed successfully"
        txn.deployments.update(deployment.id, status="successful", ending=ending)
        txn.versions.update(version.key, is_stable=True)
    elif all(group.policy.auto_promote for group in waiting.values()):
        _judge(txn, promote(txn, deployment, deployment.groups), version)


def _failures(txn: Transaction, deployment: Deployment, job: Job) -> Iterator[tuple[str, str]]:
    """Each group that has failed, and why."""
    members = _members(txn, deployment)
    for group in job.task_groups:
        if (progress := deployment.groups.get(group.name)) is None:
            continue
        # Until the progress deadline, a replacement may yet do better.
        cannot_recover = any(
            not progress.policy.progress_deadline_ns
            or reschedule_delay_ns(group.reschedule_policy, alloc) is None
            for alloc in members[group.name]
            if alloc.is_healthy is False and alloc.holds_slot
        )
        if cannot_recover:
            yield group.name, "unhealthy allocations"
        elif progress.due_at_ns is not None and progress.due_at_ns <= txn.now_ns:
            yield group.name, "progress deadline"


def fail(txn: Transaction, deployment: Deployment, why: str, groups: Iterable[str]) -> None:
    """Fail a deployment. If one of `groups` has `auto_revert`, go back to the stable version."""
    if any(deployment.groups[name].policy.auto_revert for name in groups):
        stable = last_stable(txn.versions.of(deployment.uid))
        if stable is None:
            why += " - no stable job version to auto revert to"
        elif stable.job == txn.current_version(deployment.uid).job:
            why += f" - not rolling back to stable job version {stable.number}"
            why += " as current job has same specification"
        else:
            why += f" - rolling back to job version {stable.number}"
            derive_version(txn, deployment.uid, stable.job, stable.submission, is_stable=True)
            txn.deployments.update(deployment.id, reverted_to=stable.number)
    txn.deployments.update(deployment.id, status="failed", ending=why)


def last_stable(versions: Iterable[JobVersion]) -> JobVersion | None:
    stable = (version for version in versions if version.is_stable and not version.job.stop)
    return max(stable, key=lambda version: version.number, default=None)


def promote(txn: Transaction, deployment: Deployment, names: Collection[str]) -> Deployment:
    """Give each canary the slot of its index, and stop the allocation that had it.

    In a sticky group the slot's disk is in use, and a canary cannot be given it while it runs. So
    there the canaries stop, and each slot's allocation is replaced as in any update.
    """
    members, groups = _members(txn, deployment), dict(deployment.groups)
    for name in names:
        wanted = groups[name].canaries
        if groups[name].awaits_promotion and (lacking := _lacking(groups[name], members[name])) > 0:
            raise ConflictError(
                f"cannot promote the group {quote(name)}: only {wanted - lacking} of its {wanted} "
                "canaries are healthy. Wait for them, or fail the deployment."
            )
        groups[name] = attrs.evolve(groups[name], is_promoted=True)
    job = txn.current_version(deployment.uid).job
    sticky = {group.name for group in job.task_groups if group.is_sticky and has_canary_slots(job)}
    canaries = {}
    for alloc in (member for name in names for member in members[name]):
        if not (alloc.is_canary and alloc.serves):
            continue
        if alloc.group in sticky:
            why = "canary is not needed, as the sticky disk goes to a new allocation"
            txn.stop_alloc(alloc.id, why, is_retired=True)
        else:
            canaries[alloc.group, alloc.index] = alloc.id
    for alloc in txn.allocs.of(deployment.uid):
        successor = canaries.get((alloc.group, alloc.index))
        if successor == alloc.id:
            txn.allocs.update(alloc.id, is_canary=False)
        elif successor and not (alloc.is_canary or alloc.next_id):
            why = alloc.desired_description or "alloc is replaced by a promoted canary"
            desired = "stop" if alloc.desired_status == "run" else alloc.desired_status
            txn.allocs.update(
                alloc.id, desired_status=desired, desired_description=why, next_id=successor
            )
    return txn.deployments.update(deployment.id, groups=groups)


def renew_deadlines(txn: Transaction, uid: str) -> None:
    """Start each deadline afresh, since no health was judged while the agent was down."""
    for row in txn.deployments.of(uid):
        if row.is_active:
            groups = {name: attrs.evolve(was, due_at_ns=None) for name, was in row.groups.items()}
            txn.deployments.update(row.id, groups=groups)
