"""Makes the child jobs of periodic and parameterized jobs.

A launch and the time of the next are one change, so a crash can neither lose nor repeat it.
"""

import attrs
import structlog

from corelet.errors import ConflictError
from corelet.model import Job, next_launch_ns, quote
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes._versions import add_job

MAX_UNFINISHED_CHILDREN = 10_000

log = structlog.get_logger()


def launch_if_due(txn: Transaction, uid: str) -> str | None:
    """Launch a child if one is due, and give its uid. All missed times make one launch."""
    record, version = txn.jobs[uid], txn.current_version(uid)
    job, due_ns = version.job, record.launch_time_ns
    if job.periodic is None or job.stop or job.awaits_dispatch:
        txn.jobs.update(uid, launch_time_ns=None)
        return None
    is_due = due_ns is not None and due_ns <= txn.time_ns and job.periodic.enabled
    # Otherwise keep the time: on a clock that was set back, a new one could repeat a launch.
    if is_due or due_ns is None or version.create_index == txn.index:
        txn.jobs.update(uid, launch_time_ns=next_launch_ns(job.periodic, txn.time_ns))
    if due_ns is not None and is_due:
        try:
            if job.periodic.prohibit_overlap and _unfinished_children(txn, job):
                raise ConflictError("an earlier launch has not ended, and prohibit_overlap is set")
            return launch(txn, job, due_ns)
        except ConflictError as error:
            log.warning("skipped a periodic launch", job_id=job.id, reason=str(error))
    return None


def launch(txn: Transaction, parent: Job, time_ns: int) -> str:
    time_s = time_ns // 10**9
    while txn.state.find_job(parent.namespace, child_id := f"{parent.id}/periodic-{time_s}"):
        time_s += 1  # One was forced in the same second.
    return add_child(txn, parent, attrs.evolve(parent, id=child_id, periodic=None))


def add_child(txn: Transaction, parent: Job, child: Job) -> str:
    may_be_full = txn.state.count_children(parent.namespace, parent.id) >= MAX_UNFINISHED_CHILDREN
    if may_be_full and _unfinished_children(txn, parent) >= MAX_UNFINISHED_CHILDREN:
        raise ConflictError(
            f"cannot start another job from {quote(parent.id)}: {MAX_UNFINISHED_CHILDREN} have not "
            "ended. Wait for them, or stop some."
        )
    number = txn.state.job(parent.namespace, parent.id).record.version
    return add_job(txn, attrs.evolve(child, name=child.id, parent_id=parent.id), None, number)


def _unfinished_children(txn: Transaction, parent: Job) -> int:
    """Count the children that have not ended. A stopped one is dead before its tasks end."""
    uids = (child.uid for child in txn.state.children_of(parent.namespace, parent.id))
    return sum(txn.jobs[uid].status != "dead" or txn.has_live_alloc(uid) for uid in uids)
