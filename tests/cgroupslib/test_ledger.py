import attrs
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from corelet.cgroupslib import (
    CpuAssignment,
    CpuRequest,
    CpuSet,
    Ledger,
    ResizeRequest,
    Shortage,
    begin_resize,
    with_transit_taken,
    without_transit,
)

cpu_sets = st.sets(st.integers(0, 11), max_size=12).map(CpuSet.of)


def lowest(free, count):
    return CpuSet.of(list(free)[:count])


def request_of(id, *, shared=False, proposed=None, **cores):
    return CpuRequest(
        alloc_id=id, label=id, cores=cores, has_shared=shared, proposed=proposed or {}
    )


class LedgerMachine(RuleBasedStateMachine):
    """Holds the ledger to a plain model: a dict from each cpu to its owner."""

    @initialize(usable=cpu_sets.filter(bool))
    def begin(self, usable):
        pairs = tuple(CpuSet.of([cpu, cpu + 1]) & usable for cpu in range(0, 12, 2))
        self.ledger = Ledger(usable, physical_cores=pairs)
        self.lenders, self.moving = set(), {}  # The second has each cpu in transit, and its step.
        self.owners, self.sharers, self.stopping, self.live = {}, set(), set(), []
        self.count = 0

    def has_room(self, wanted, shared, *, without=frozenset()):
        taken = sum(alloc_id not in without for alloc_id, _ in self.owners.values())
        keeps_one = shared or bool(self.sharers - without)
        return taken + wanted + keeps_one <= len(self.ledger.usable)

    @rule(
        cores=st.dictionaries(st.sampled_from("xyz"), st.integers(1, 4)),
        shared=st.booleans(),
        proposed=st.dictionaries(st.sampled_from("xyz"), cpu_sets),
        then_fails=st.booleans(),
    )
    def grant(self, cores, shared, proposed, then_fails):
        self.count += 1
        request = request_of(
            f"a{self.count}", shared=shared or not cores, proposed=proposed, **cores
        )
        decision = self.ledger.decide(request, lowest)
        need = sum(cores.values()), request.has_shared
        assert isinstance(decision, CpuAssignment) == self.has_room(*need)
        if isinstance(decision, Shortage):
            assert decision.will_pass == self.has_room(*need, without=self.stopping)
            return
        assert {task: len(cpus) for task, cpus in decision.cpus.items()} == cores
        self.ledger = self.ledger.with_assignment(decision)
        assert self.ledger.decide(request, lowest) == decision
        if then_fails:
            self.ledger = self.ledger.without(request.alloc_id)
            return
        for task, cpus in decision.cpus.items():
            for cpu in cpus:
                assert cpu not in self.owners
                self.owners[cpu] = request.alloc_id, task
        self.live.append(request.alloc_id)
        self.sharers |= {request.alloc_id} if request.has_shared else set()

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def begin_to_stop(self, data):
        held = self.ledger.assignments[data.draw(st.sampled_from(self.live))]
        self.ledger = self.ledger.with_assignment(attrs.evolve(held, stopping=True))
        self.stopping.add(held.alloc_id)

    @rule(number=st.integers(0, 12))
    def release_anyone(self, number):
        """Twice over, or of an allocation that never held anything."""
        id = f"a{number}"
        self.ledger = self.ledger.without(id)
        self.owners = {cpu: owner for cpu, owner in self.owners.items() if owner[0] != id}
        self.sharers.discard(id)
        self.lenders = {lender for lender in self.lenders if lender[0] != id}
        self.moving = {cpu: step for cpu, step in self.moving.items() if cpu in self.owners}
        self.live = [other for other in self.live if other != id]

    @precondition(lambda self: self.owners)
    @rule(data=st.data())
    def try_to_take_an_owned_cpu(self, data):
        cpus = CpuSet.of([data.draw(st.sampled_from(sorted(self.owners)))])
        thief = CpuAssignment(alloc_id="thief", label="thief", cpus={"t": cpus}, has_shared=False)
        with pytest.raises(ValueError, match="they have an owner"):
            self.ledger.with_assignment(thief)

    @precondition(lambda self: self.owners)
    @rule(data=st.data())
    def begin_or_end_lending(self, data):
        self.lenders ^= {data.draw(st.sampled_from(sorted(self.owners.values())))}
        self.ledger = attrs.evolve(self.ledger, lenders=frozenset(self.lenders))

    @precondition(lambda self: self.owners)
    @rule(data=st.data())
    def begin_to_resize(self, data):
        id, _ = data.draw(st.sampled_from(sorted(self.owners.values())))
        old = self.ledger.assignments[id]
        if old.in_transit:
            return
        cores = {task: data.draw(st.integers(1, 5)) for task in old.cpus}

        def choose(old, others):
            kept = {task: lowest(cpus, cores[task]) for task, cpus in old.cpus.items()}
            free = self.ledger.usable - CpuSet.union(
                [*kept.values(), *(o.all_cpus for o in others)]
            )
            for task in kept:
                kept[task] |= lowest(free, cores[task] - len(kept[task]))
                free -= kept[task]
            return attrs.evolve(old, cpus=kept)

        new = begin_resize(self.ledger, ResizeRequest(alloc_id=id, cores=cores, choose=choose))
        more = sum(cores.values()) - len(old.all_cpus)
        assert isinstance(new, CpuAssignment) == (more <= 0 or self.has_room(more, False))
        if isinstance(new, Shortage):
            return
        self.ledger = self.ledger.with_assignment(new)
        for task, moving in new.in_transit.items():
            assert len(moving) == abs(cores[task] - len(old.cpus[task]))
            for cpu in moving:
                is_lost = cores[task] < len(old.cpus[task])
                assert self.owners.get(cpu) == ((id, task) if is_lost else None)
                self.owners[cpu] = id, task
                self.moving[cpu] = without_transit if is_lost else with_transit_taken

    @precondition(lambda self: self.moving)
    @rule(data=st.data(), after_a_crash=st.booleans())
    def finish_resizing(self, data, after_a_crash):
        cpu = data.draw(st.sampled_from(sorted(self.moving)))
        id, step = self.owners[cpu][0], without_transit if after_a_crash else self.moving[cpu]
        self.ledger = self.ledger.with_assignment(step(self.ledger.assignments[id]))
        for cpu in [cpu for cpu in self.moving if self.owners[cpu][0] == id]:
            del self.moving[cpu]
            if step is without_transit:
                del self.owners[cpu]

    @invariant()
    def a_cpu_is_lent_only_if_every_owner_on_its_core_lends(self):
        def is_offered(cpu):
            return self.owners[cpu] in self.lenders and cpu not in self.moving

        lent = {
            cpu
            for cpu in self.owners
            if is_offered(cpu) and (cpu ^ 1 not in self.owners or is_offered(cpu ^ 1))
        }
        assert set(self.ledger.split.lent) == lent

    @invariant()
    def reserve_is_the_union_and_share_the_rest(self):
        split = self.ledger.split
        assert set(split.reserve) == set(self.owners) <= set(self.ledger.usable)
        assert set(split.share) == set(self.ledger.usable) - set(self.owners)

    @invariant()
    def every_cpu_stays_with_its_owner(self):
        for cpu, (id, task) in self.owners.items():
            held = self.ledger.assignments[id]
            assert cpu in (held.in_transit if cpu in self.moving else held.cpus)[task]
            assert (cpu in held.cpus[task]) == (cpu not in self.moving)

    @invariant()
    def share_keeps_a_cpu_for_shared_tasks(self):
        assert self.ledger.split.share or not self.sharers


TestLedger = LedgerMachine.TestCase
TestLedger.settings = settings(max_examples=100, stateful_step_count=30)


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (request_of("a", t=3), request_of("b", t=2), "too-few-cpus"),
        (request_of("a", shared=True), request_of("b", t=4), "share-needs-a-cpu"),
        (request_of("a", t=1), request_of("b", shared=True, t=3), "share-needs-a-cpu"),
        (request_of("a", t=4), request_of("b", shared=True), "share-is-empty"),
    ],
)
def test_a_refusal_says_which_rule_it_is(first, second, kind):
    ledger = Ledger(CpuSet.parse("0-3"))
    ledger = ledger.with_assignment(ledger.decide(first, lowest))
    assert ledger.decide(second, lowest).kind == kind


def test_proposed_cpus_are_taken_only_while_free():
    both = {"x": CpuSet.parse("4-5"), "y": CpuSet.parse("4-5")}
    assignment = Ledger(CpuSet.parse("0-7")).decide(
        request_of("a", proposed=both, x=2, y=2), lowest
    )
    assert assignment.cpus == {"x": CpuSet.parse("4-5"), "y": CpuSet.parse("0-1")}


def test_a_picker_cannot_hand_out_a_cpu_that_is_not_free():
    with pytest.raises(ValueError, match="cannot grant cpus 9"):
        Ledger(CpuSet.parse("0-3")).decide(request_of("a", t=1), lambda free, count: CpuSet.of([9]))
