"""Which cpus a running owner gains or keeps."""

import pytest

from corelet.cgroupslib import Ledger, begin_resize
from corelet.model import job_from_wire
from corelet.placement import Refusal, cpu_request_of, resize, resize_request_of
from tests.placement.machines import asking, holding, node_of, put, seat, topology

NODE = node_of(topology(nodes=2, cores=4))  # 0-7 and 8-15, with siblings side by side.


def live(cores, **settings):
    data = asking("j", cores, **settings)
    return data | {"Meta": data["Meta"] | {"corelet_resize": "live"}}


def after(first, then, taken="", **settings):
    alloc = put(live(first, **settings), NODE)
    others = [holding("other", taken)] if taken else []
    return resize(alloc, job_from_wire(live(then, **settings)), NODE, others)


@pytest.mark.parametrize(
    ("first", "then", "taken", "settings", "cpus"),
    [
        (1, 2, "", {}, "0-1"),  # Its own sibling.
        (2, 4, "2-3,8-13", {}, "0-1,4-5"),  # Its own node, though the other is fuller.
        (2, 4, "2-7", {}, "0-1,8-9"),
        (2, 4, "2-7", {"policy": "best-effort"}, "0-1,8-9"),
        (2, 4, "2,4", {"options": "whole-cores"}, "0-1,6-7"),
        (2, 4, "", {"options": "spread-cores"}, "0,2,4,6"),
        (10, 12, "", {"options": "spread-numa"}, "0-5,8-13"),
        (4, 2, "", {"options": "whole-cores"}, "0-1"),
        (3, 2, "", {}, "0-1"),
    ],
)
def test_it_keeps_its_cpus_and_its_alignment(first, then, taken, settings, cpus):
    assert seat(after(first, then, taken, **settings))[0] == cpus


def test_a_strict_policy_does_not_let_it_leave_its_node():
    refusal = after(2, 4, "2-6", policy="single-numa-node")
    assert isinstance(refusal, Refusal) and "to 4 cores on NUMA nodes 0" in refusal.message


def test_bound_memory_is_counted_again_and_must_fit_its_node():
    alloc = put(live(2, policy="single-numa-node"), NODE)
    fits, too_much = (
        resize(alloc, job_from_wire(live(2, policy="single-numa-node", MemoryMB=mb)), NODE, [])
        for mb in (4000, 4001)
    )
    assert (fits.bound_memory_mb, too_much.label) == ({0: 4000}, "numa-memory")


def test_a_shrink_is_let_through_on_a_node_that_is_over_its_limits():
    alloc, small = put(live(4, MemoryMB=900), NODE), node_of(NODE.topology, memory_mb=100)
    assert seat(resize(alloc, job_from_wire(live(2, MemoryMB=500)), small, []))[0] == "0-1"


def test_the_ledger_chooses_as_the_scheduler_does():
    alloc = put(live(2, policy="restricted", options="whole-cores"), NODE)
    ledger = Ledger(NODE.cpus)
    ledger = ledger.with_assignment(ledger.decide(cpu_request_of(alloc, NODE), pick=None))
    grown = after(2, 6, policy="restricted", options="whole-cores")
    step = begin_resize(ledger, resize_request_of(grown, NODE))
    assert step.cpus["t"] == alloc.resources["t"].cpus
    assert step.all_cpus == grown.resources["t"].cpus
