"""The scheduler's calls to `corelet.placement`: placements, evictions and dry runs."""

from collections.abc import Sequence
from functools import partial

import attrs

from corelet.model import Allocation, DriverInfo, Job, TaskGroup
from corelet.placement import Refusal, place
from corelet.scheduler.state._records import AllocRecord
from corelet.scheduler.state._transaction import Transaction

_INELIGIBLE = Refusal(
    kind="constraint",
    label="node eligibility",
    message="cannot place it: the node is ineligible, by request or for a drain. Open it with "
    "`node drain -self -disable`.",
)


def suits_node(txn: Transaction, job: Job, group: TaskGroup) -> bool:
    """Whether the group's constraints hold. A driver that is down for now does not count."""
    drivers = dict(txn.node.drivers)
    for name in {task.driver for task in group.tasks}:
        known = drivers[name].attributes if name in drivers else {}
        drivers[name] = DriverInfo(detected=True, healthy=True, description="", attributes=known)
    node = attrs.evolve(txn.node, drivers=drivers)
    result = place(job, group, 0, node, (), alloc_id="", rng=txn.rng)
    return not (isinstance(result, Refusal) and result.kind == "constraint")


@attrs.define(eq=False)
class Placer:
    """Places the allocations of one evaluation, and remembers which others it evicted."""

    _txn: Transaction
    _may_evict: bool
    victims: list[Allocation] = attrs.Factory(list)
    _expected: list[tuple[AllocRecord, Job, TaskGroup]] = attrs.Factory(list)
    _successors: dict[str, Allocation] = attrs.Factory(dict)  # By the allocation each replaces.

    def place(
        self, job: Job, group: TaskGroup, index: int
    ) -> tuple[Allocation, Sequence[str]] | Refusal:
        """Give a new allocation, and the ids of those that must be over before it starts."""
        if not self._txn.maintenance.is_eligible:
            return _INELIGIBLE
        txn, alloc_id = self._txn, self._txn.new_id()
        attempt = partial(place, job, group, index, txn.node, alloc_id=alloc_id, rng=txn.rng)
        plain = attempt(txn.live_allocs())
        if not isinstance(plain, Refusal):
            return plain, ()
        if plain.kind != "exhausted" or not self._may_evict:
            return plain
        staying = {alloc.id: alloc for alloc in txn.live_allocs()}
        stopping = [id_ for id_ in staying if txn.allocs[id_].desired_status != "run"]
        for id_ in stopping:
            del staying[id_]
        result = attempt(list(staying.values()), preempt=True, preempted=self.victims)
        if isinstance(result, Refusal):
            return result
        if not result.preempts:  # Those that are stopping will leave enough room.
            return plain
        why = f"Preempted by alloc ID {alloc_id} ({result.name}, priority {job.priority})"
        for id_ in result.preempts:
            txn.allocs.update(
                id_, desired_status="evict", desired_description=why, preempted_by=alloc_id
            )
            self.victims.append(staying[id_])
        return result, (*result.preempts, *stopping)

    def expect_replacement(self, old: AllocRecord, job: Job, group: TaskGroup) -> None:
        """Make later dry runs leave room for a replacement that is under way already."""
        self._expected.append((old, job, group))

    def dry_run_replacement(self, old: AllocRecord, job: Job, group: TaskGroup) -> Refusal | None:
        """Say why a replacement would not fit once `old` is over, and write nothing."""
        if not self._txn.maintenance.is_eligible:
            return _INELIGIBLE
        while self._expected:
            self._dry_run(*self._expected.pop())
        return self._dry_run(old, job, group)

    def _dry_run(self, old: AllocRecord, job: Job, group: TaskGroup) -> Refusal | None:
        txn = self._txn
        staying = (alloc for alloc in txn.live_allocs() if alloc.id != old.id)
        others = [self._successors.get(alloc.id, alloc) for alloc in staying]
        evicts = job.type in txn.state.preemption.types
        result = place(
            job, group, old.index, txn.node, others, alloc_id=old.id, rng=txn.rng, preempt=evicts
        )
        if isinstance(result, Refusal):
            return result
        self._successors[old.id] = result
        return None
