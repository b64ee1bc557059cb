"""Carries a job's reconciliation into a draft: placements, stops, and the evaluations.

Each request gets an evaluation, complete at once. What is left over stays in open ones: at most
one `blocked`, for want of room; at most one `rolling-update`, while allocations that are to be
replaced still stop; and an `alloc-reschedule` for each failed allocation that waits out a delay.
"""

import random
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from corelet.model import Allocation, AllocStatus, DriverInfo, Job, Node, TaskGroup
from corelet.placement import Refusal, place
from corelet.scheduler._preemption import place_by_evicting
from corelet.scheduler._reconcile import Step, reconcile
from corelet.scheduler._records import AllocRecord, Evaluation, JobStatus, Trigger, Unplaced
from corelet.scheduler._rescheduling import next_history
from corelet.scheduler._state import Draft

_WHY_STOPPED = {
    "stop": "alloc not needed due to job update",
    "retire": "alloc not needed due to job update",
    "replace": "alloc is being updated due to job update",
}


@attrs.frozen
class Outcome:
    steps: Sequence[Step]
    unplaced: Mapping[str, Unplaced]
    eval_id: str  # Of the request, if there was one.
    victims: Sequence[Allocation] = ()


def new_id(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def evaluate(
    draft: Draft,
    uid: str,
    rng: random.Random,
    trigger: Trigger | None = None,
    *,
    force_reschedule: bool = False,
    may_place: bool = True,
) -> Outcome:
    """`trigger` is the request, or None when time, room or a status is all that has changed."""
    work = _Evaluator(draft, uid, rng, trigger)
    steps = list(
        reconcile(
            work.current,
            {version.number: version for version in draft.versions.of(uid)},
            draft.allocs.of(uid),
            now_ns=draft.now_ns,
            suits_node=lambda group: _suits(work.job, group, draft.node, rng),
            force_reschedule=force_reschedule,
        )
    )
    for step in steps:
        if step.action in ("place", "reschedule") and not may_place:
            work.queued[step.group] += 1
        else:
            work.take(step)
    work.conclude(steps)
    return Outcome(steps, work.unplaced, work.request_id, work.victims)


def _suits(job: Job, group: TaskGroup, node: Node, rng: random.Random) -> bool:
    # A driver's passing fault is no reason to stop what it runs.
    well = dict(node.drivers)
    for name in {task.driver for task in group.tasks}:
        attributes = well[name].attributes if name in well else {}
        well[name] = DriverInfo(detected=True, healthy=True, description="", attributes=attributes)
    result = place(job, group, 0, attrs.evolve(node, drivers=well), (), alloc_id="", rng=rng)
    return not (isinstance(result, Refusal) and result.kind == "constraint")


class _Evaluator:
    def __init__(self, draft: Draft, uid: str, rng: random.Random, trigger: Trigger | None) -> None:
        self._draft, self._uid, self._rng = draft, uid, rng
        self.current = draft.current_version(uid)
        self.job = self.current.job
        self._groups = {group.name: group for group in self.job.task_groups}
        self.unplaced: dict[str, Unplaced] = {}
        self.victims: list[Allocation] = []
        self.queued = Counter[str]()
        self._open = {one.id: one for one in draft.evals.of(uid) if one.is_open}
        self._still_open: set[str] = set()
        self.request_id = self._add_eval(trigger) if trigger else ""
        self._own_id = self.request_id

    def take(self, step: Step) -> None:
        allocs = self._draft.allocs
        if step.action in ("replace", "await"):
            self.queued[step.group] += 1
        if step.action in ("place", "reschedule"):
            self._place(step)
        elif step.alloc is None:
            return
        elif why := _WHY_STOPPED.get(step.action):
            allocs.update(step.alloc.id, desired_status="stop", desired_description=why)
        elif step.action == "update":
            eval_id = self.request_id or step.alloc.eval_id
            allocs.update(step.alloc.id, version=self.current.number, eval_id=eval_id)
        elif step.action == "reschedule-later":
            eval_id = step.alloc.followup_eval_id
            if eval_id not in self._open:
                until_ns = self._draft.time_ns + step.due_at_ns - self._draft.now_ns
                eval_id = self._add_eval(
                    "alloc-reschedule", status="pending", wait_until_time_ns=until_ns
                )
                allocs.update(step.alloc.id, followup_eval_id=eval_id)
            self._still_open.add(eval_id)

    def conclude(self, steps: Sequence[Step]) -> None:
        evals = self._draft.evals
        blocked_id = next_id = ""
        if self.unplaced:
            blocked_id = self._keep_open("queued-allocs", status="blocked", unplaced=self.unplaced)
        if any(step.action in ("replace", "await") for step in steps):
            next_id = self._keep_open("rolling-update", status="pending")
        result = {"unplaced": self.unplaced, "queued": dict(self.queued), "blocked_id": blocked_id}
        for eval_id in self._open.keys() - self._still_open:
            if self.request_id:
                evals.update(eval_id, status="canceled")
            else:
                evals.update(eval_id, status="complete", **result)
        if self._own_id:
            evals.update(self._own_id, next_id=next_id, **result)

        due = [step.due_at_ns for step in steps if step.action == "reschedule-later"]
        status: JobStatus = "pending" if self.queued or due else "dead"
        if not self.job.stop and any(one.is_live for one in self._draft.allocs.of(self._uid)):
            status = "running"
        self._draft.jobs.update(
            self._uid, status=status, queued=dict(self.queued), wake_at_ns=min(due, default=None)
        )

    def _place(self, step: Step) -> None:
        draft, group = self._draft, self._groups[step.group]
        if failed := self.unplaced.get(group.name):  # The next copy would fit no better.
            self._leave_unplaced(group, failed.refusal)
            return
        others = [*draft.state.live.values(), *draft.placed]
        alloc_id = new_id(self._rng)
        result = place(
            self.job, group, step.index, draft.node, others, alloc_id=alloc_id, rng=self._rng
        )
        starts_after: Sequence[str] = ()
        is_full = isinstance(result, Refusal) and result.kind == "exhausted"
        if is_full and self.job.type in draft.state.preemption.types:
            evicting = place_by_evicting(
                draft,
                self.job,
                group,
                step.index,
                alloc_id=alloc_id,
                rng=self._rng,
                earlier=self.victims,
            )
            result, starts_after = (
                evicting if isinstance(evicting, tuple) else (evicting or result, ())
            )
        if isinstance(result, Refusal):
            self._leave_unplaced(group, result)
            return
        record = AllocRecord(
            uid=self._uid,
            id=alloc_id,
            version=self.current.number,
            group=group.name,
            index=step.index,
            resources=result.resources,
            ports=result.ports,
            mbits=result.mbits,
            bound_memory_mb=result.bound_memory_mb,
            victims=result.preempts,
            starts_after=tuple(starts_after),
            status=AllocStatus(alloc_id=alloc_id),
            eval_id=self._eval_for(step),
        )
        if previous := step.alloc:
            record = attrs.evolve(record, previous_id=previous.id)
            draft.allocs.update(previous.id, next_id=alloc_id)
            if step.action == "reschedule":
                history = next_history(group.reschedule_policy, previous, draft.now_ns)
                record = attrs.evolve(record, reschedules=history)
                why = "alloc was rescheduled because it failed"
                draft.allocs.update(previous.id, desired_status="stop", desired_description=why)
        draft.allocs.add(record)
        draft.placed.append(result)

    def _leave_unplaced(self, group: TaskGroup, refusal: Refusal) -> None:
        count = self.unplaced[group.name].count if group.name in self.unplaced else 0
        self.unplaced[group.name] = Unplaced(refusal=refusal, count=count + 1)
        self.queued[group.name] += 1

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
        return next((one.id for one in self._open.values() if one.trigger == trigger), "")

    def _keep_open(self, trigger: Trigger, **fields: Any) -> str:
        """A request starts an open evaluation anew, so that it can be followed from there."""
        if not self.request_id and (eval_id := self._find_open(trigger)):
            self._still_open.add(eval_id)
            return self._draft.evals.update(eval_id, **fields).id
        return self._add_eval(trigger, previous_id=self._own_id, **fields)

    def _add_eval(self, trigger: Trigger, **fields: Any) -> str:
        evaluation = Evaluation(
            uid=self._uid,
            id=new_id(self._rng),
            namespace=self.job.namespace,
            job_id=self.job.id,
            job_type=self.job.type,
            priority=self.job.priority,
            job_modify_index=self.current.create_index,
            trigger=trigger,
            **fields,
        )
        return self._draft.evals.add(evaluation).id
