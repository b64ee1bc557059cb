"""Evaluates a job: writes the steps of `reconcile` as placements, stops and evaluations.

Each request gets an evaluation, complete at once. What is left over stays in open ones: at most
one `blocked`, for lack of room; at most one `rolling-update`, while allocations that are to be
replaced still stop; and an `alloc-reschedule` for each failed allocation that waits out a delay.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from corelet.model import Allocation, AllocStatus, Job, TaskGroup
from corelet.placement import Refusal
from corelet.scheduler.decisions._reconcile import Step, has_canary_slots, reconcile
from corelet.scheduler.decisions._rescheduling import next_history
from corelet.scheduler.state._records import (
    AllocRecord,
    Evaluation,
    JobStatus,
    Trigger,
    Unplaced,
    allocated_to,
    version_key,
)
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes import _children, _deployments
from corelet.scheduler.writes._placing import Placer, suits_node
from corelet.scheduler.writes._resizing import resize_in_place
from corelet.scheduler.writes._sticky_disks import disk_holders

_NOT_NEEDED = "alloc not needed due to job update"
_UPDATED = "alloc is being updated due to job update"


@attrs.frozen
class Outcome:
    steps: Sequence[Step] = ()
    unplaced: Mapping[str, Unplaced] = attrs.Factory(dict)
    eval_id: str = ""  # Of the request, if there was one.
    victims: Sequence[Allocation] = ()


def evaluate(
    txn: Transaction,
    uid: str,
    trigger: Trigger | None = None,
    *,
    force_reschedule: bool = False,
    may_place: bool = True,
) -> Outcome:
    """Evaluate one job. `trigger` is the request, or None after a timer, a status or new room."""
    if (job := txn.current_version(uid).job).is_parent:
        txn.jobs.update(uid, status="dead" if job.stop else "running")
        if child := _children.launch_if_due(txn, uid):
            evaluate(txn, child, "periodic-job")
        # The nomad CLI follows an evaluation after a stop, and expects none after a submission.
        if not job.stop or trigger is None:
            return Outcome()
    evaluator = _Evaluator(txn, uid, trigger)
    steps = list(
        reconcile(
            evaluator.current,
            {version.number: version for version in txn.versions.of(uid)},
            txn.allocs.of(uid),
            evaluator.deployment,
            now_ns=txn.now_ns,
            suits_node=lambda group: suits_node(txn, evaluator.job, group),
            force_reschedule=force_reschedule,
        )
    )
    # Replacements go last, so that their dry runs see all the other placements.
    for step in sorted(steps, key=lambda step: step.action == "replace"):
        if step.action in ("place", "reschedule") and not may_place:
            evaluator.queued[step.group] += 1
        else:
            evaluator.take(step)
    evaluator.conclude(steps)
    return Outcome(steps, evaluator.unplaced, evaluator.request_id, evaluator.placer.victims)


def evaluate_jobs(txn: Transaction, uids: Iterable[str]) -> None:
    """Evaluate several jobs. One that raises writes nothing, and joins `txn.faulted`."""
    for uid in by_priority(txn, uids):
        with txn.isolating(uid, "scheduling"):
            evaluate(txn, uid)


def by_priority(txn: Transaction, uids: Iterable[str]) -> list[str]:
    """Order jobs by priority and age, after any that has just freed room for a replacement."""

    def rank(uid: str) -> tuple[bool, int, int]:
        is_rolling = "rolling-update" in (row.trigger for row in txn.evals.of(uid) if row.is_open)
        has_freed = is_rolling and any(
            alloc.desired_status == "stop"
            and not (alloc.is_live or alloc.is_retired or alloc.next_id)
            for alloc in txn.allocs.of(uid)
        )
        return not has_freed, -txn.current_version(uid).job.priority, txn.jobs[uid].create_index

    ranks = {}
    for uid in uids:
        with txn.isolating(uid, "scheduling"):
            ranks[uid] = rank(uid)
    return sorted(ranks, key=ranks.__getitem__)


class _Evaluator:
    def __init__(self, txn: Transaction, uid: str, trigger: Trigger | None) -> None:
        self._txn, self._uid = txn, uid
        self.deployment = deployment = _deployments.advance(txn, uid)
        self._deployment_id = deployment.id if deployment and deployment.is_active else ""
        self.current = txn.current_version(uid)
        self.job = self.current.job
        self._refusals: dict[tuple[str, int], Refusal] = {}  # By group and version.
        self.placer = Placer(txn, self.job.type in txn.state.preemption.types)
        self.unplaced: dict[str, Unplaced] = {}
        self.queued = Counter[str]()
        self._is_rolling = False
        self._open = {row.id: row for row in txn.evals.of(uid) if row.is_open}
        self._still_open: set[str] = set()
        self.request_id = self._add_eval(trigger) if trigger else ""
        self._own_id = self.request_id

    def take(self, step: Step) -> None:
        allocs = self._txn.allocs
        if step.action == "replace" and not self._is_extra(step) and not self._has_room_for(step):
            return
        if step.action in ("replace", "await"):
            self.queued[step.group] += 1
            self._is_rolling = True
        if step.action == "await" and step.alloc:
            self.placer.expect_replacement(step.alloc, *self._source(step))
        if step.action in ("place", "reschedule"):
            self._place(step)
        elif step.alloc is None:
            return
        elif step.action in ("stop", "retire"):
            self._txn.stop_alloc(step.alloc.id, _NOT_NEEDED, is_retired=True)
        elif step.action == "replace":
            self._txn.stop_alloc(step.alloc.id, _UPDATED, is_retired=False)
        elif step.action == "update":
            if refusal := resize_in_place(self._txn, step.alloc, self.job):
                self._leave_unplaced(step, refusal)
                return
            allocs.update(
                step.alloc.id,
                version=self.current.number,
                eval_id=self.request_id or step.alloc.eval_id,
                deployment_id=self._deployment_of(step.group) or step.alloc.deployment_id,
                is_canary=step.is_canary,
            )
        elif step.action == "reschedule-later":
            eval_id = step.alloc.followup_eval_id
            if eval_id not in self._open:
                until_ns = self._txn.time_ns + step.due_at_ns - self._txn.now_ns
                eval_id = self._add_eval(
                    "alloc-reschedule", status="pending", wait_until_time_ns=until_ns
                )
                allocs.update(step.alloc.id, followup_eval_id=eval_id)
            self._still_open.add(eval_id)

    def conclude(self, steps: Sequence[Step]) -> None:
        txn, evals, queued = self._txn, self._txn.evals, dict(self.queued)
        blocked_id = next_id = ""
        if self.unplaced:
            blocked_id = self._keep_open("queued-allocs", status="blocked", unplaced=self.unplaced)
        if self._is_rolling:
            next_id = self._keep_open("rolling-update", status="pending")
        result = {"unplaced": self.unplaced, "queued": queued, "blocked_id": blocked_id}
        for eval_id in self._open.keys() - self._still_open:
            if self.request_id:
                evals.update(eval_id, status="canceled")
            else:
                evals.update(eval_id, status="complete", **result)
        if self._own_id:
            evals.update(self._own_id, next_id=next_id, **result)

        due = [step.due_at_ns for step in steps if step.action == "reschedule-later"]
        if self._deployment_id:
            groups = _deployments.recount(txn, txn.deployments[self._deployment_id]).groups
            due += [group.due_at_ns for group in groups.values() if group.due_at_ns is not None]
        status: JobStatus = "pending" if self.queued or due or self._deployment_id else "dead"
        if not self.job.stop and (txn.has_live_alloc(self._uid) or self.job.type == "system"):
            status = "running"
        txn.jobs.update(self._uid, status=status, queued=queued, wake_at_ns=min(due, default=None))

    def _is_extra(self, step: Step) -> bool:
        return step.is_canary and has_canary_slots(self.job)

    def _source(self, step: Step) -> tuple[Job, TaskGroup]:
        job = self._txn.versions[version_key(self._uid, step.version)].job
        return job, next(group for group in job.task_groups if group.name == step.group)

    def _deployment_of(self, group: str) -> str:
        return self._deployment_id if self.deployment and group in self.deployment.groups else ""

    def _has_room_for(self, step: Step) -> bool:
        """Whether the replacement would fit. If not, the old allocation keeps running."""
        assert step.alloc is not None
        refusal = self._refusals.get((step.group, step.version))
        refusal = refusal or self.placer.dry_run_replacement(step.alloc, *self._source(step))
        # A constraint is how a system job is taken off a node.
        may_leave = self.job.type == "system" and self._txn.maintenance.is_eligible
        if refusal is None or (refusal.kind == "constraint" and may_leave):
            return True
        self._leave_unplaced(step, refusal)
        return False

    def _place(self, step: Step) -> None:
        txn, (job, group) = self._txn, self._source(step)
        # Once one copy of a group is refused, the next would fit no better.
        refusal = self._refusals.get((step.group, step.version))
        result = refusal or self.placer.place(job, group, step.index)
        if isinstance(result, Refusal):
            self._leave_unplaced(step, result)
            return
        alloc, starts_after = result
        takes_disk = group.is_sticky and not self._is_extra(step)
        record = AllocRecord(
            uid=self._uid,
            id=alloc.id,
            version=step.version,
            deployment_id=self._deployment_of(step.group) if job is self.job else "",
            is_canary=step.is_canary,
            disk_from=disk_holders(txn, step.alloc) if step.alloc and takes_disk else (),
            group=group.name,
            index=step.index,
            allocated=allocated_to(alloc),
            victims=alloc.preempts,
            starts_after=tuple(starts_after),
            status=AllocStatus(alloc_id=alloc.id),
            eval_id=self._eval_for(step),
        )
        if previous := step.alloc:
            record = attrs.evolve(record, previous_id=previous.id)
            txn.allocs.update(previous.id, next_id=alloc.id)
            if step.action == "reschedule":
                history = next_history(group.reschedule_policy, previous, txn.now_ns)
                record = attrs.evolve(record, reschedules=history)
                txn.stop_alloc(previous.id, "alloc was rescheduled because it failed")
            elif previous.holds_slot and job.type == "service":
                txn.stop_alloc(previous.id, _UPDATED)
        txn.allocs.add(record)
        txn.placed.append(alloc)

    def _leave_unplaced(self, step: Step, refusal: Refusal) -> None:
        self._refusals[step.group, step.version] = refusal
        count = self.unplaced[step.group].count if step.group in self.unplaced else 0
        self.unplaced[step.group] = Unplaced(refusal=refusal, count=count + 1)
        self.queued[step.group] += 1

    def _eval_for(self, step: Step) -> str:
        """The evaluation that gets the credit for a placement."""
        if not self._own_id:
            if step.alloc and step.alloc.followup_eval_id in self._open:
                return step.alloc.followup_eval_id
            if eval_id := self._find_open("rolling-update") or self._find_open("queued-allocs"):
                return eval_id
            is_retry = step.action == "reschedule"
            self._own_id = self._add_eval("alloc-reschedule" if is_retry else "queued-allocs")
        return self._own_id

    def _find_open(self, trigger: Trigger) -> str:
        return next((row.id for row in self._open.values() if row.trigger == trigger), "")

    def _keep_open(self, trigger: Trigger, **fields: Any) -> str:
        """Reuse or add an open evaluation. A request gets a new one, so a CLI can follow it."""
        if not self.request_id and (eval_id := self._find_open(trigger)):
            self._still_open.add(eval_id)
            return self._txn.evals.update(eval_id, **fields).id
        return self._add_eval(trigger, previous_id=self._own_id, **fields)

    def _add_eval(self, trigger: Trigger, **fields: Any) -> str:
        evaluation = Evaluation(
            uid=self._uid,
            id=self._txn.new_id(),
            namespace=self.job.namespace,
            job_id=self.job.id,
            job_type=self.job.type,
            priority=self.job.priority,
            job_modify_index=self.current.create_index,
            trigger=trigger,
            deployment_id=self._deployment_id,
            **fields,
        )
        return self._txn.evals.add(evaluation).id
