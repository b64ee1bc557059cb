"""Fits the ledger to a machine whose usable cpus have changed. It does no I/O.

An owner keeps the cpus that are left, and the rest are *missing*. They are all replaced from the
free cpus, or none is. Nobody else's cpus move, and `share` is not emptied for an owner's sake.
"""

from collections.abc import Callable, Iterable

import attrs

from corelet.cgroupslib import CpuAssignment, CpuSet, Ledger, Picker
from corelet.runtime.cores._run_cgroups import RunCgroup

_FIX = "Bring cpus back, or stop a job that holds cores."


@attrs.frozen
class Move:
    alloc_id: str
    task: str
    before: CpuSet
    after: CpuSet


@attrs.frozen
class Eviction:
    """A run that cannot have the cpus that it was promised."""

    run: RunCgroup
    why: str
    has_a_cpu: bool  # Without one it cannot even stop gracefully.


def reassign(
    ledger: Ledger,
    usable: CpuSet,
    pick: Picker,
    near: Callable[[CpuSet], CpuSet],
    *,
    must_leave_a_cpu: bool,
) -> Ledger:
    """Give the ledger for `usable`, with missing cpus replaced by `near` ones where possible."""
    assignments = {id_: _trim(old, usable) for id_, old in ledger.assignments.items()}
    free = Ledger(usable, assignments).split.share
    kept_free = must_leave_a_cpu or ledger.has_shared
    for old in sorted(assignments.values(), key=lambda assignment: assignment.stopping):
        cpus, missing = dict(old.cpus), dict(old.missing_cpus)
        for task, count in old.missing_cpus.items():
            if count + kept_free <= len(free):
                nearby = free & near(ledger.assignments[old.alloc_id].cpus[task])
                cpus[task] |= pick(nearby if count <= len(nearby) else free, missing.pop(task))
                free -= cpus[task]
        if missing != old.missing_cpus:
            assignments[old.alloc_id] = attrs.evolve(old, cpus=cpus, missing_cpus=missing)
    return attrs.evolve(ledger, usable=usable, assignments=assignments)


def _trim(old: CpuAssignment, usable: CpuSet) -> CpuAssignment:
    if old.all_cpus <= usable:
        return old
    missing = {
        task: count
        for task, cpus in old.cpus.items()
        if (count := old.missing_cpus.get(task, 0) + len(cpus - usable))
    }
    left = {task: cpus & usable for task, cpus in old.cpus.items()}
    moving = {task: cpus & usable for task, cpus in old.in_transit.items() if cpus & usable}
    return attrs.evolve(old, cpus=left, missing_cpus=missing, in_transit=moving)


def find_moves(before: Ledger, after: Ledger) -> list[Move]:
    return [
        Move(alloc_id, task, cpus, now)
        for alloc_id, assignment in before.assignments.items()
        for task, cpus in assignment.cpus.items()
        if cpus != (now := after.assignments[alloc_id].cpus[task])
    ]


def explain_missing_cpus(ledger: Ledger, alloc_id: str, task: str) -> str | None:
    """Say why the task cannot run, if it has lost cpus that were not replaced."""
    assignment = ledger.assignments.get(alloc_id)
    if assignment is None or not (missing := assignment.missing_cpus.get(task)):
        return None
    return (
        f"cannot run task {task}: it has lost {missing} of its "
        f"{missing + len(assignment.cpus[task])} reserved cpus, "
        f"and no other is free to replace them. {_FIX}"
    )


def find_evictions(ledger: Ledger, runs: Iterable[RunCgroup]) -> list[Eviction]:
    evictions = []
    for run in runs:
        if why := explain_missing_cpus(ledger, run.alloc_id, run.task):
            evictions.append(Eviction(run, why, has_a_cpu=bool(run.under(ledger).reserved)))
        elif run.is_shared and not ledger.split.share:
            why = f"cannot run task {run.task}: every cpu that shared tasks ran on is gone. {_FIX}"
            evictions.append(Eviction(run, why, has_a_cpu=False))
    return evictions
