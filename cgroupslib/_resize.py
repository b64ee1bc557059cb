"""The steps by which an owner's cpus change while it runs. Each gives the assignment to save next.

A cpu is *in transit* while it is reserved for a task that is not to run on it. A new cpu is in
transit until every shared task has left it, and an old one until the task has. So each step is a
ledger without overlap, and a crash between two leaves each task its old size or its new one.

    growth:  begin_resize (in transit)  ->  with_transit_taken
    shrink:  begin_resize (in transit)  ->  without_transit
"""

from collections.abc import Callable, Mapping, Sequence

import attrs

from corelet.cgroupslib._cpuset import NO_CPUS
from corelet.cgroupslib._ledger import CpuAssignment, Ledger, Shortage

# Gives the assignment at its new size, from the present one and everybody else's.
SizeChooser = Callable[[CpuAssignment, Sequence[CpuAssignment]], CpuAssignment | Shortage]


@attrs.frozen(kw_only=True)
class ResizeRequest:
    alloc_id: str
    cores: Mapping[str, int]  # Of the owners that may be resized.
    choose: SizeChooser

    def is_met_by(self, assignment: CpuAssignment) -> bool:
        return not assignment.in_transit and all(
            len(assignment.cpus[task]) + assignment.missing_cpus.get(task, 0) == count
            for task, count in self.cores.items()
        )


def begin_resize(ledger: Ledger, request: ResizeRequest) -> CpuAssignment | Shortage:
    """Give the first step, if the whole request fits. Nothing may be in transit.

    Where some tasks shrink and others grow, the step only shrinks: ask again afterwards.
    """
    old, free = ledger.assignments[request.alloc_id], ledger.split.share
    if old.missing_cpus:
        return Shortage("too-few-cpus", "cannot resize it until its lost cpus are replaced")
    more = sum(count - len(old.cpus[task]) for task, count in request.cores.items())
    if more > 0 and more + ledger.has_shared > len(free):
        why = (
            f"cannot reserve {more} more of the {len(ledger.usable)} usable cpus: {len(free)} free"
        )
        if more > len(free):
            return Shortage("too-few-cpus", why)
        return Shortage("share-needs-a-cpu", f"{why}, and shared tasks must keep one")
    new = request.choose(old, list(ledger.without(old.alloc_id).assignments.values()))
    if isinstance(new, Shortage):
        return new
    for task, count in request.cores.items():
        was, cpus = old.cpus[task], new.cpus[task]
        if len(cpus) != count or not (cpus <= was or was <= cpus <= free | old.all_cpus):
            raise ValueError(f"cannot resize task {task} from cpus {was} to {cpus}")
    if losses := {task: lost for task, was in old.cpus.items() if (lost := was - new.cpus[task])}:
        cpus_kept = {task: was & new.cpus[task] for task, was in old.cpus.items()}
        return attrs.evolve(new, cpus=cpus_kept, in_transit=losses)
    gains = {task: won for task, was in old.cpus.items() if (won := new.cpus[task] - was)}
    return attrs.evolve(new, cpus=old.cpus, in_transit=gains)


def with_transit_taken(old: CpuAssignment) -> CpuAssignment:
    cpus = {task: was | old.in_transit.get(task, NO_CPUS) for task, was in old.cpus.items()}
    return attrs.evolve(old, cpus=cpus, in_transit={})


def without_transit(old: CpuAssignment) -> CpuAssignment:
    return attrs.evolve(old, in_transit={})
