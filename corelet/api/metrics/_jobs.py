"""The metrics of a lone host's jobs, with the names and labels of Nomad's servers."""

from collections import Counter
from collections.abc import Iterator

from corelet.api.metrics._samples import Sample
from corelet.api.metrics._tasks import child_labels
from corelet.model import ClientStatus
from corelet.scheduler import JobView, State

_COLUMNS: dict[str, ClientStatus] = {
    "starting": "pending",
    "running": "running",
    "complete": "complete",
    "failed": "failed",
}
_BLOCKED = "nomad.nomad.blocked_evals"


def job_samples(state: State, *, with_dispatched: bool) -> Iterator[Sample]:
    views = [view for view in state.list_jobs() if not view.record.is_purged]
    statuses = Counter(view.record.status for view in views)
    for status in ("pending", "running", "dead"):
        yield Sample(f"nomad.nomad.job_status.{status}", statuses[status], {})
    for view in views:
        if with_dispatched or not view.version.job.dispatched:
            yield from _summary(state, view)
    yield from _blocked(state, [view for view in views if any(view.record.queued.values())])


def _summary(state: State, view: JobView) -> Iterator[Sample]:
    job, counts = view.version.job, state.counts(view.record.uid)
    for group in job.task_groups:
        labels = {"namespace": job.namespace, "job": job.id, "task_group": group.name}
        labels |= child_labels(job)
        for column, count in {
            "queued": view.record.queued.get(group.name, 0),
            **{column: counts.get((group.name, key), 0) for column, key in _COLUMNS.items()},
            "lost": 0,  # A lone host never loses its node.
            "unknown": 0,
        }.items():
            yield Sample(f"nomad.nomad.job_summary.{column}", count, labels)


def _blocked(state: State, views: list[JobView]) -> Iterator[Sample]:
    """Give how many jobs wait for room, and the MHz and MB that they wait for."""
    node, totals = state.node.node, Counter({"cpu": 0, "memory": 0})
    mhz_per_core = node.cpu_mhz // max(len(node.cpus), 1)
    for view in views:
        job, wanted = view.version.job, Counter({"cpu": 0, "memory": 0})
        for group in job.task_groups:
            count = view.record.queued.get(group.name, 0)
            for asked in (task.resources for task in group.tasks):
                wanted["cpu"] += count * (asked.cores * mhz_per_core or asked.cpu)
                wanted["memory"] += count * asked.memory_mb
        totals.update(wanted)
        for name, amount in wanted.items():
            yield Sample(
                f"{_BLOCKED}.job.{name}", amount, {"namespace": job.namespace, "job": job.id}
            )
    labels = {
        "datacenter": node.datacenter,
        "node_class": node.node_class,
        "node_pool": node.node_pool,
    }
    for name, amount in totals.items():
        yield Sample(f"{_BLOCKED}.{name}", amount, labels)
    for name, count in (("blocked", len(views)), ("escaped", 0), ("quota_limit", 0)):
        yield Sample(f"{_BLOCKED}.total_{name}", count, {})
