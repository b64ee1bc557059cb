import attrs

from corelet.api.cores._map import map_to_wire
from corelet.api.cores._reasons import _explain_cpu
from corelet.cgroupslib import CpuSet
from tests.api.cores.machines import filled, server
from tests.placement.machines import asking


def test_a_cpu_that_a_resize_is_moving_is_its_owners():
    facts = filled(server(1, 1, 1, 4), asking("db", 2))
    ((alloc_id, assignment),) = facts.ledger.assignments.items()
    ((task, cpus),) = assignment.cpus.items()
    kept, moving = (CpuSet.of([cpu]) for cpu in cpus)
    shrinking = attrs.evolve(assignment, cpus={task: kept}, in_transit={task: moving})
    ledger = attrs.evolve(facts.ledger, assignments={alloc_id: shrinking})
    facts = attrs.evolve(facts, ledger=ledger)
    assert "unusable" not in str(map_to_wire(facts, {}))
    assert "is reserved by" in str(_explain_cpu(facts, min(moving)))
