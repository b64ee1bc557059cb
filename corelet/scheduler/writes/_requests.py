"""The requests that change jobs, allocations and namespaces."""

import re
from collections.abc import Mapping

import attrs

from corelet.errors import ConflictError
from corelet.model import MAX_COUNT, Job, quote
from corelet.scheduler.decisions._updates import counts_of, with_counts
from corelet.scheduler.state._records import DEFAULT_NAMESPACE, Namespace, ScalingEvent, Submission
from corelet.scheduler.state._state import JobView
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes._deployments import current_deployment
from corelet.scheduler.writes._evaluate import Outcome, evaluate
from corelet.scheduler.writes._node_pools import check_pool
from corelet.scheduler.writes._parents import check_parent
from corelet.scheduler.writes._versions import add_job, add_version, derive_version

_NAMESPACE_NAME = re.compile(r"[A-Za-z0-9-]{1,128}")
_SCALING_EVENTS_KEPT = 20


@attrs.frozen
class CommandResult:
    """What a request did to a job, for the API's answer."""

    outcome: Outcome
    index: int
    job: Job  # As it now is.
    job_modify_index: int
    before: JobView | None
    launch_time_ns: int | None  # A periodic job's next.


def result_of(txn: Transaction, uid: str, outcome: Outcome, old: JobView | None) -> CommandResult:
    current, launch_ns = txn.current_version(uid), txn.jobs[uid].launch_time_ns
    return CommandResult(outcome, txn.index, current.job, current.create_index, old, launch_ns)


def register(
    txn: Transaction,
    job: Job,
    *,
    submission: Submission | None = None,
    enforce_index: int | None = None,
    preserve_counts: bool = False,
    max_count: int,
) -> CommandResult:
    if job.namespace not in txn.state.namespaces:
        raise ConflictError(
            f"cannot run a job in the namespace {quote(job.namespace)}: it does not exist. "
            "Make it with `nomad namespace apply`."
        )
    before = txn.state.find_job(job.namespace, job.id)
    _check_index(before, enforce_index)
    check_parent(txn.state, job)
    check_pool(txn.state, job)
    if before is None:
        uid = add_job(txn, job, submission)
    else:
        uid, old = before.record.uid, before.version.job
        if kind_of(old) != kind_of(job):
            raise ConflictError(
                f"cannot change the job {quote(job.id)} from type {kind_of(old)} to "
                f"{kind_of(job)}. Purge it first, or use another ID."
            )
        if preserve_counts:
            job = _with_valid_counts(job, counts_of(old))
        add_version(txn, uid, job, submission)
    _check_size(job, before, max_count)
    # A system job has no `reschedule`. What has failed is placed again when the job is submitted.
    outcome = evaluate(txn, uid, "job-register", force_reschedule=job.type == "system")
    return result_of(txn, uid, outcome, before)


def stop_job(
    txn: Transaction, namespace: str, job_id: str, *, purge: bool, no_delay: bool
) -> CommandResult:
    before = txn.state.job(namespace, job_id)
    uid, old = before.record.uid, before.version
    if not old.job.stop:
        stopped = attrs.evolve(old.job, stop=True)
        derive_version(txn, uid, stopped, old.submission, is_stable=old.is_stable)
    for alloc in txn.allocs.of(uid):
        if no_delay and alloc.is_live:
            txn.allocs.update(alloc.id, skip_shutdown_delay=True)
    if purge:
        txn.jobs.update(uid, is_purged=True, scaling_events=())
        for evaluation in txn.evals.of(uid):
            txn.evals.delete(evaluation.id)
        _drop_deployments(txn, uid)
    outcome = Outcome()
    with txn.isolating(uid, "stopping"):
        outcome = evaluate(txn, uid, "job-deregister")
    if uid in txn.faulted:  # Stopping it is how an operator gets rid of a job that raises.
        _stop_without_evaluating(txn, uid)
    return result_of(txn, uid, outcome, before)


def _stop_without_evaluating(txn: Transaction, uid: str) -> None:
    for alloc in txn.allocs.of(uid):
        if alloc.serves:
            txn.allocs.update(alloc.id, desired_status="stop", is_retired=True)
    txn.jobs.update(uid, status="dead", queued={}, wake_at_ns=None, launch_time_ns=None)


def scale(
    txn: Transaction,
    namespace: str,
    job_id: str,
    event: ScalingEvent,
    enforce_index: int | None,
    max_count: int,
) -> CommandResult:
    before = txn.state.job(namespace, job_id)
    _check_index(before, enforce_index)
    uid, job = before.record.uid, before.version.job
    counts = counts_of(job)
    if event.group not in counts:
        raise ConflictError(
            f"cannot scale the group {quote(event.group)}: the job has only {quote(list(counts))}"
        )
    outcome = Outcome()
    if event.count is not None:
        if _is_replacing(txn, uid):
            raise ConflictError(
                f"cannot scale the job {quote(job_id)}: a deployment is replacing its allocations. "
                "Wait for it, or promote or fail it."
            )
        scaled = _with_valid_counts(job, {event.group: event.count})
        _check_size(scaled, before, max_count)
        derive_version(txn, uid, scaled, None, is_stable=before.version.is_stable)
        outcome = evaluate(txn, uid, "job-scaling", force_reschedule=job.type == "system")
    event = attrs.evolve(
        event,
        previous_count=counts[event.group],
        eval_id=outcome.eval_id,
        create_time_ns=txn.time_ns,
    )
    events = (event, *before.record.scaling_events)[:_SCALING_EVENTS_KEPT]
    txn.jobs.update(uid, scaling_events=events)
    return result_of(txn, uid, outcome, before)


def reevaluate(txn: Transaction, namespace: str, job_id: str, *, force: bool) -> CommandResult:
    before = txn.state.job(namespace, job_id)
    uid = before.record.uid
    outcome = evaluate(txn, uid, "job-register", force_reschedule=force)
    return result_of(txn, uid, outcome, before)


def stop_alloc(txn: Transaction, alloc_id: str, *, no_delay: bool) -> CommandResult:
    """Stop an allocation. Its slot is filled again once it is over."""
    alloc = txn.state.alloc(alloc_id).record
    if not alloc.is_live:
        raise ConflictError(
            f"cannot stop the allocation {alloc_id}: it is already {alloc.status.client_status}"
        )
    why = alloc.desired_description or "alloc is being stopped on request"
    txn.stop_alloc(alloc_id, why, skip_shutdown_delay=alloc.skip_shutdown_delay or no_delay)
    # A stop goes ahead on a full disk, where nothing may be placed.
    outcome = evaluate(txn, alloc.uid, "alloc-stop", may_place=False)
    return result_of(txn, alloc.uid, outcome, txn.state.view_job(txn.state.jobs[alloc.uid]))


def put_namespace(txn: Transaction, name: str, description: str, meta: Mapping[str, str]) -> None:
    if not _NAMESPACE_NAME.fullmatch(name):
        raise ConflictError(
            f"cannot name a namespace {quote(name)}: use up to 128 letters, digits and dashes"
        )
    if txn.namespaces.get(name):
        txn.namespaces.update(name, description=description, meta=meta)
    else:
        txn.namespaces.add(Namespace(name=name, description=description, meta=meta))


def delete_namespace(txn: Transaction, name: str) -> None:
    """Delete a namespace, and purge its dead jobs."""
    if txn.state.namespace(name).name == DEFAULT_NAMESPACE.name:
        raise ConflictError("cannot delete the default namespace")
    for job in txn.state.list_jobs():
        if job.record.namespace != name:
            continue
        if job.record.status != "dead":
            raise ConflictError(
                # Terraform tries again only if it finds "has non-terminal jobs".
                f"cannot delete the namespace {quote(name)}: it has non-terminal jobs, as its job "
                f"{quote(job.record.id)} is {job.record.status}. Stop its jobs first."
            )
        txn.jobs.update(job.record.uid, is_purged=True)
        _drop_deployments(txn, job.record.uid)
    txn.namespaces.delete(name)


def kind_of(job: Job) -> str:
    blocks = {"periodic": job.periodic, "parameterized": job.parameterized_job}
    return " ".join([*(name for name, block in blocks.items() if block), job.type])


def _drop_deployments(txn: Transaction, uid: str) -> None:
    for deployment in txn.deployments.of(uid):
        txn.deployments.delete(deployment.id)


def _is_replacing(txn: Transaction, uid: str) -> bool:
    """Whether an active deployment still has old allocations to replace."""
    deployment = current_deployment(txn, uid)
    if deployment is None or not deployment.is_active:
        return False
    return any(alloc.serves and alloc.version != deployment.version for alloc in txn.allocs.of(uid))


def _check_index(before: JobView | None, wanted: int | None) -> None:
    actual = before.version.create_index if before else 0
    if wanted is not None and wanted != actual:
        why = f"job exists with conflicting job modify index: {actual}"
        if not (wanted and actual):
            why = "job already exists" if actual else "job does not exist"
        # The nomad CLI looks for the first four words.
        raise ConflictError(f"Enforcing job modify index {wanted}: {why}")


def _check_size(job: Job, before: JobView | None, max_count: int) -> None:
    """Refuse too many allocations. A job that is already over the limit may stay or shrink."""
    total = sum(counts_of(job).values())
    if total > max(max_count, sum(counts_of(before.version.job).values()) if before else 0):
        raise ConflictError(
            f"cannot run {total} allocations of one job: the agent's server.job_max_count is "
            f"{max_count}. Lower count, or raise that."
        )


def _with_valid_counts(job: Job, counts: dict[str, int]) -> Job:
    job = with_counts(job, counts)
    total = sum(counts_of(job).values())
    if total > MAX_COUNT:
        raise ConflictError(f"cannot run {total} allocations of one job: the most is {MAX_COUNT}")
    for group in job.task_groups:
        least, most, why = 0, MAX_COUNT, ""
        if group.scaling:
            least, most, why = group.scaling.min, group.scaling.max, "its scaling block allows"
        if job.type in ("system", "sysbatch") and most > 1:
            most, why = 1, f"a {job.type} job allows"
        if not least <= group.count <= most:
            raise ConflictError(
                f"cannot give the group {quote(group.name)} a count of {group.count}: "
                f"{why} from {least} to {most}"
            )
    return job
