"""The record of where each run is, and rebuilding a lost or outdated ledger from those records."""

from collections.abc import Awaitable, Callable, Container, Iterable

import attrs

from corelet.cgroupslib import NO_CPUS, CpuAssignment, CpuSet, Ledger, Limits, TaskCgroup
from corelet.runtime.runners._run_records import RUNS
from corelet.store import Kind, Store

_UNRECORDED = "stray:"  # Starts the made-up allocation id of a cgroup that no record explains.


@attrs.frozen
class RunCgroup:
    """One run's cgroup, and whose it is.

    The cpus in it are evidence of where the run was put, for a restore whose ledger is lost or
    out of date. To learn which cpus the run may use, ask `under`.
    """

    alloc_id: str
    task: str
    cgroup: TaskCgroup
    limits: Limits | None = None  # What was written to the cgroup, once it is made.
    lends: bool = False  # Its task consents to lend, and could when the run began.

    @classmethod
    def unrecorded(cls, cgroup: TaskCgroup) -> "RunCgroup":
        return cls(_UNRECORDED + cgroup.name, cgroup.name, cgroup)

    @property
    def is_unrecorded(self) -> bool:
        return self.alloc_id.startswith(_UNRECORDED)

    @property
    def id(self) -> str:
        return self.cgroup.name

    @property
    def is_shared(self) -> bool:
        return self.cgroup.partition != "reserve"

    @property
    def borrows(self) -> bool:
        return self.cgroup.partition == "borrow"

    def under(self, ledger: Ledger) -> TaskCgroup:
        """The cgroup, with the reserved cpus that the ledger gives its task. There may be none."""
        if self.is_shared:
            return self.cgroup
        assignment = ledger.assignments.get(self.alloc_id)
        cpus = assignment.cpus.get(self.task, NO_CPUS) if assignment else NO_CPUS
        return attrs.evolve(self.cgroup, reserved=cpus)

    def to_apply(self, ledger: Ledger) -> TaskCgroup:
        """The cgroup for a backend to put in force.

        An owner to which the ledger gives nothing stays where it was. The backend then refuses to
        share those cpus for as long as a process is left on them.
        """
        cgroup = self.under(ledger)
        return cgroup if cgroup.reserved else self.cgroup

    def to_record(self, ledger: Ledger) -> TaskCgroup:
        """The cgroup as evidence. A shrinking run may be on its old cpus until they are freed."""
        cgroup, assignment = self.to_apply(ledger), ledger.assignments.get(self.alloc_id)
        if assignment and (moving := assignment.in_transit.get(self.task)):
            return attrs.evolve(cgroup, reserved=cgroup.reserved | self.cgroup.reserved & moving)
        return cgroup

    def agrees_with(self, ledger: Ledger) -> bool:
        """Whether the ledger has the run where it was put."""
        if not (assignment := ledger.assignments.get(self.alloc_id)):
            return False
        if self.is_shared:
            return assignment.has_shared
        cpus, moving = self.under(ledger).reserved, assignment.in_transit.get(self.task, NO_CPUS)
        return cpus <= self.cgroup.reserved <= cpus | moving


RUN_CGROUPS = Kind("run-cgroup", RunCgroup)


async def load_run_cgroups(
    store: Store,
    inventory: Store,
    existing_but: Callable[[Container[str]], Awaitable[list[TaskCgroup]]],
) -> tuple[dict[str, RunCgroup], frozenset[str]]:
    """Load every run that the state, the inventory or the kernel has, and the inventory's ids."""
    runs = await store.load(RUN_CGROUPS)
    inventoried = await inventory.load(RUN_CGROUPS)
    for run_id, run in inventoried.items():  # The inventory is the newer, if the two differ.
        runs[run_id] = attrs.evolve(run, limits=run.limits or runs.get(run_id, run).limits)
    if existing := await existing_but(runs):
        present = {cgroup.name: cgroup.reserved for cgroup in existing}
        for key, spec in (await store.load(RUNS)).items():
            alloc_id, _, task = key.partition("/")
            cpus = present.get(spec.id) or spec.cgroup.reserved  # It may have been resized since.
            cgroup = attrs.evolve(spec.cgroup, reserved=cpus)
            runs.setdefault(spec.id, RunCgroup(alloc_id, task, cgroup))
    for cgroup in existing:
        runs.setdefault(cgroup.name, RunCgroup.unrecorded(cgroup))
    return runs, frozenset(inventoried)


def _possibly_live(
    seen: list[RunCgroup], unseen: list[RunCgroup], usable: CpuSet
) -> list[RunCgroup]:
    """The runs that have processes, and those others that could be running beside them."""
    live = list(seen)
    reserve = CpuSet.union(run.cgroup.reserved for run in seen)
    has_shared = any(run.is_shared for run in seen)
    for run in unseen:
        cpus, needs_share = run.cgroup.reserved, has_shared or run.is_shared
        if not cpus & reserve and not (needs_share and usable <= reserve | cpus):
            live.append(run)
            reserve, has_shared = reserve | cpus, needs_share
    return live


def reconcile(
    ledger: Ledger, seen: list[RunCgroup], unseen: list[RunCgroup], *, must_leave_a_cpu: bool
) -> Ledger:
    """Make the ledger agree with what really runs.

    An assignment that contradicts a live run is out of date. Its allocation keeps only the cpus
    that its own live runs are on, and asks again for the rest.
    """
    live = _possibly_live(seen, unseen, ledger.usable)
    conflicts = [run for run in live if not run.agrees_with(ledger)]
    taken = CpuSet.union(run.cgroup.reserved for run in conflicts)
    outdated = {run.alloc_id for run in conflicts}
    kept = {
        alloc_id: assignment
        for alloc_id, assignment in ledger.assignments.items()
        if alloc_id not in outdated and not assignment.all_cpus & taken
    }
    repaired = account_for(Ledger(ledger.usable, kept), live)
    if conflicts and (must_leave_a_cpu or repaired.has_shared) and not repaired.split.share:
        return account_for(Ledger(ledger.usable), live)
    return repaired


def account_for(ledger: Ledger, runs: Iterable[RunCgroup]) -> Ledger:
    """Make up an assignment for the runs that have lost theirs, so that they keep their cpus."""
    recorded = set(ledger.assignments)
    for run in runs:
        if run.alloc_id not in recorded:
            label = f"cgroup {run.id}, which has no record,"
            blank = CpuAssignment(alloc_id=run.alloc_id, label=label, cpus={}, has_shared=False)
            assignment = ledger.assignments.get(run.alloc_id, blank)
            if run.is_shared:
                assignment = attrs.evolve(assignment, has_shared=True)
            elif not run.cgroup.reserved & ledger.split.reserve:
                mems = {run.task: run.cgroup.mems} if run.cgroup.mems else {}
                cpus = {**assignment.cpus, run.task: run.cgroup.reserved}
                assignment = attrs.evolve(assignment, cpus=cpus, mems={**assignment.mems, **mems})
            ledger = ledger.with_assignment(assignment)
    return ledger
