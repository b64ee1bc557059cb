"""The groups that a lone host's scheduler cannot place, and that need cores."""

from collections.abc import Callable, Iterator

from corelet.api.cores._facts import Wire
from corelet.scheduler import State


def blocked_groups(state: State, may_read: Callable[[str], bool]) -> Iterator[Wire]:
    """Give each with the reason that `job status` has. `may_read` is asked about a namespace."""
    views = [state.view_job(state.jobs[uid]) for uid in state.waiting]
    for view in sorted(views, key=lambda view: (view.record.namespace, view.record.id)):
        job, evaluations = view.version.job, state.evals.of(view.record.uid)
        failed = [evaluation for evaluation in evaluations if evaluation.unplaced]
        if not failed or not may_read(job.namespace):
            continue
        if not any(evaluation.status == "blocked" for evaluation in evaluations):
            continue
        latest = max(failed, key=lambda evaluation: evaluation.create_index)
        for group in job.task_groups:
            unplaced = latest.unplaced.get(group.name)
            reserves = any(task.resources.cores for task in group.tasks)
            # A shared task waits for cores too, while every cpu is reserved.
            if unplaced and (reserves or unplaced.refusal.label == "cores"):
                yield {
                    "Namespace": job.namespace,
                    "JobID": job.id,
                    "Group": group.name,
                    "Count": unplaced.count,
                    "Reason": unplaced.refusal.message,
                }
