"""Decides and records who owns which cpu. The caller saves the result, and applies it.

A *grant* is the act of giving cpus, a `CpuAssignment` is its record, and an *owner* is a task that
has them. `share` keeps a cpu while any allocation has a shared task. A *lender* is an owner whose
cpus borrowers may use while they are idle.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import attrs

from corelet.cgroupslib._cpuset import NO_CPUS, CpuSet
from corelet.cgroupslib._partitions import Split

Picker = Callable[[CpuSet, int], CpuSet]  # Chooses that many of the free cpus.
# Makes a whole assignment, given the other assignments and the cpus that its tasks already run on.
Chooser = Callable[[Sequence["CpuAssignment"], Mapping[str, CpuSet]], "CpuAssignment | Shortage"]

_NAMED_IN_MESSAGES = 8
_RECORDED_HOLDERS = 32  # Otherwise the records of a full machine would grow with its size squared.


@attrs.frozen(kw_only=True)
class Rules:
    """The NUMA policy and cpu options of one task, after the agent's defaults."""

    policy: str = "none"
    scope: str = "task"
    options: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class DecisionRecord:
    """What was known at a grant. It is saved with the assignment, and decides nothing."""

    time_ns: int  # Since the Unix epoch.
    usable: CpuSet
    free: CpuSet
    holders: tuple[tuple[str, CpuSet], ...]  # Labels and cpus of the largest other allocations.
    # These three are by task.
    rules: Mapping[str, Rules]
    proposed: Mapping[str, CpuSet]
    granted: Mapping[str, CpuSet]
    waited_s: float = 0.0
    waited_because: str = ""  # Empty if it did not wait.
    preempted: tuple[str, ...] = ()  # Allocation ids.
    resized: Mapping[str, CpuSet] = attrs.field(factory=dict)  # By task, after its latest resize.


@attrs.frozen(kw_only=True)
class CpuRequest:
    alloc_id: str
    label: str  # How messages name the allocation.
    cores: Mapping[str, int]  # Every task that reserves, whatever its lifecycle.
    has_shared: bool
    proposed: Mapping[str, CpuSet] = attrs.field(factory=dict)  # Taken only if they are free.
    has_devices: bool = False
    after: frozenset[str] = frozenset()  # It waits until these allocations hold nothing.
    choose: Chooser | None = None  # For a request that is more than a count.
    rules: Mapping[str, Rules] = attrs.field(factory=dict)  # By task, for the record only.
    resizable: frozenset[str] = frozenset()  # Tasks that may be running at another size.


@attrs.frozen(kw_only=True)
class CpuAssignment:
    """The cpus and devices that one allocation has been granted."""

    alloc_id: str
    label: str
    cpus: Mapping[str, CpuSet]  # By task.
    has_shared: bool
    stopping: bool = False  # Worth waiting for. It still owns everything.
    mems: Mapping[str, CpuSet] = attrs.field(factory=dict)  # By task, where memory is bound.
    bound_memory_mb: Mapping[int, int] = attrs.field(factory=dict)  # By NUMA node.
    devices: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)  # Instance ids, by task.
    # By task, how many cpus it has lost with the machine and not yet had replaced.
    missing_cpus: Mapping[str, int] = attrs.field(factory=dict)
    # By task, cpus that are reserved for it and that it is not to run on, during a resize.
    in_transit: Mapping[str, CpuSet] = attrs.field(factory=dict)
    decision: DecisionRecord | None = attrs.field(default=None, eq=False)

    @property
    def all_devices(self) -> set[str]:
        return {id_ for ids in self.devices.values() for id_ in ids}

    @functools.cached_property
    def all_cpus(self) -> CpuSet:
        return CpuSet.union([*self.cpus.values(), *self.in_transit.values()])


@attrs.frozen
class Shortage:
    """Why a request cannot be granted now."""

    kind: Literal["too-few-cpus", "share-needs-a-cpu", "share-is-empty", "too-early", "no-choice"]
    message: str
    will_pass: bool = False  # There is room once those that are stopping have gone.


@attrs.frozen
class Ledger:
    """Every assignment. `reserve` is the union of their cpus, and `share` is the rest."""

    usable: CpuSet
    assignments: Mapping[str, CpuAssignment] = attrs.field(factory=dict)
    lenders: frozenset[tuple[str, str]] = frozenset()  # Allocation ids and tasks.
    physical_cores: tuple[CpuSet, ...] = ()  # Groups of sibling threads.

    @functools.cached_property
    def split(self) -> Split:
        owners = [one for one in self.assignments.values() if one.cpus or one.in_transit]
        reserve = CpuSet.union(owner.all_cpus for owner in owners)
        return Split(share=self.usable - reserve, reserve=reserve, lent=self._lent(reserve))

    def _lent(self, reserve: CpuSet) -> CpuSet:
        """The lenders' cpus, less those whose sibling thread has an owner that does not lend."""
        offered = CpuSet.union(
            self.assignments[alloc_id].cpus.get(task, NO_CPUS)
            for alloc_id, task in self.lenders
            if alloc_id in self.assignments
        )
        closed = reserve - offered
        return offered - CpuSet.union(core for core in self.physical_cores if core & closed)

    @property
    def has_shared(self) -> bool:
        return any(assignment.has_shared for assignment in self.assignments.values())

    def decide(self, request: CpuRequest, pick: Picker) -> CpuAssignment | Shortage:
        """Choose all that is requested, or nothing. Asking again gives the same assignment."""
        if old := self.assignments.get(request.alloc_id):
            has = old.cpus.keys(), old.has_shared, bool(old.devices)
            if has == (request.cores.keys(), request.has_shared, request.has_devices):
                return old
            # It was rebuilt from the kernel, so it lacks the tasks that are not running.
            sizes = {task: len(old.cpus[task]) for task in request.resizable & old.cpus.keys()}
            cores = {task: sizes.get(task) or count for task, count in request.cores.items()}
            again = attrs.evolve(request, cores=cores, proposed=old.cpus, after=frozenset())
            return self.without(request.alloc_id)._decide(again, pick, old.cpus)
        if ahead := sorted(request.after & self.assignments.keys()):
            labels = [self.assignments[alloc_id].label for alloc_id in ahead]
            return Shortage("too-early", f"others must stop first{_name(labels)}", True)
        return self._decide(request, pick, {})

    def _decide(
        self, request: CpuRequest, pick: Picker, running: Mapping[str, CpuSet]
    ) -> CpuAssignment | Shortage:
        if not self._fits(request):
            return self._shortage(request)
        if request.choose:
            choice = request.choose(list(self.assignments.values()), running)
            if isinstance(choice, CpuAssignment):
                return choice
            later = request.choose(list(self._after_stops().assignments.values()), running)
            return attrs.evolve(choice, will_pass=isinstance(later, CpuAssignment))
        cpus, free = {}, self.split.share
        for task in sorted(request.cores, key=lambda task: task not in request.proposed):
            count, chosen = request.cores[task], request.proposed.get(task, NO_CPUS)
            if len(chosen) != count or not chosen <= free:
                chosen = pick(free, count)
            if len(chosen) != count or not chosen <= free:
                raise ValueError(f"cannot grant cpus {chosen}: they are not {count} of {free}")
            cpus[task] = chosen
            free -= chosen
        return CpuAssignment(
            alloc_id=request.alloc_id, label=request.label, cpus=cpus, has_shared=request.has_shared
        )

    def with_decision(
        self, new: CpuAssignment, request: CpuRequest, time_ns: int, waited_s: float, why: str
    ) -> CpuAssignment:
        """Attach to an assignment the facts that it was decided from, if it has cpus."""
        if not new.cpus:
            return new
        others = self.without(request.alloc_id)
        holders = sorted(others._holders(), key=lambda holder: -len(holder[1]))
        record = DecisionRecord(
            time_ns=time_ns,
            usable=self.usable,
            free=others.split.share,
            holders=tuple(holders[:_RECORDED_HOLDERS]),
            rules=request.rules,
            proposed=request.proposed,
            granted=new.cpus,
            waited_s=waited_s,
            waited_because=why,
            preempted=tuple(sorted(request.after)),
        )
        return attrs.evolve(new, decision=record)

    def with_assignment(self, new: CpuAssignment) -> "Ledger":
        if taken := new.all_cpus and self.without(new.alloc_id).split.reserve & new.all_cpus:
            raise ValueError(f"cannot give cpus {taken} to {new.label}: they have an owner")
        for other in self.without(new.alloc_id).assignments.values() if new.devices else ():
            if both := sorted(other.all_devices & new.all_devices):
                raise ValueError(f"cannot give {both} to {new.label}: {other.label} has them")
        return attrs.evolve(self, assignments={**self.assignments, new.alloc_id: new})

    def without(self, alloc_id: str) -> "Ledger":
        assignments = dict(self.assignments)
        assignments.pop(alloc_id, None)
        lenders = frozenset(lender for lender in self.lenders if lender[0] != alloc_id)
        return attrs.evolve(self, assignments=assignments, lenders=lenders)

    def _after_stops(self) -> "Ledger":
        """The ledger as it will be once the allocations that are stopping have gone."""
        staying = {id_: other for id_, other in self.assignments.items() if not other.stopping}
        return Ledger(self.usable, staying)

    def _holders(self) -> list[tuple[str, CpuSet]]:
        return [(other.label, other.all_cpus) for other in self.assignments.values() if other.cpus]

    def _fits(self, request: CpuRequest) -> bool:
        share_needs_a_cpu = request.has_shared or self.has_shared
        return sum(request.cores.values()) + share_needs_a_cpu <= len(self.split.share)

    def _shortage(self, request: CpuRequest) -> Shortage:
        wanted, free = sum(request.cores.values()), len(self.split.share)
        will_pass = self._after_stops()._fits(request)
        owners = _name([f"{label} holds cpus {cpus}" for label, cpus in self._holders()])
        if not wanted:
            message = f"cannot run a shared task: all {len(self.usable)} cpus are reserved{owners}"
            return Shortage("share-is-empty", message, will_pass)
        start = f"cannot reserve {wanted} of the {len(self.usable)} usable cpus: {free} free"
        if wanted > free:
            return Shortage("too-few-cpus", start + owners, will_pass)
        allocs: list[CpuRequest | CpuAssignment] = [request, *self.assignments.values()]
        sharers = [f"{alloc.label} shares" for alloc in allocs if alloc.has_shared]
        message = f"{start}, and shared tasks must keep one{_name(sharers)}{owners}"
        return Shortage("share-needs-a-cpu", message, will_pass)


def _name(facts: Sequence[str]) -> str:
    return f"; {list_some(facts)}" if facts else ""


def list_some(names: Sequence[str]) -> str:
    """Join the first few names with commas, and count the rest."""
    rest = len(names) - _NAMED_IN_MESSAGES
    return ", ".join(names[:_NAMED_IN_MESSAGES]) + (f" and {rest} more" if rest > 0 else "")
