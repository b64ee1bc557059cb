"""Moves a drain on, and follows changes to the node.

A drained allocation keeps its slot, which is filled again once the node is eligible. There is no
other node whose replacements a drain could wait for, so it stops all services at once. Batch work
may finish until the deadline, and system jobs stop last.
"""

import attrs

from corelet.model import Node
from corelet.scheduler.state._transaction import Transaction

_DRAINED = "alloc is being stopped, as its node is draining"


def advance_drain(txn: Transaction) -> set[str]:
    """Stop the allocations whose turn it is, or end the drain. Gives the jobs that lost one."""
    if (drain := txn.maintenance.drain) is None:
        return set()
    spared = ("system",) if drain.ignores_system_jobs else ()
    left = [alloc for alloc in txn.state.live.values() if alloc.job.type not in spared]
    if not left:
        ended = attrs.evolve(drain, status="complete", update_time_ns=txn.time_ns)
        txn.update_maintenance(last_drain=ended)
        txn.add_node_event("Drain", "Node drain complete")
        return set()
    is_due = drain.due_at_ns is not None and drain.due_at_ns <= txn.now_ns
    only_system = all(alloc.job.type == "system" for alloc in left)
    uids = set()
    for alloc in left:
        record = txn.allocs[alloc.id]
        has_turn = is_due or only_system or alloc.job.type == "service"
        if has_turn and record.desired_status == "run":
            txn.stop_alloc(alloc.id, _DRAINED, is_drained=True)
            uids.add(record.uid)
    return uids


def update_node(txn: Transaction, node: Node) -> None:
    """Take a new description of the node, with an event for each driver whose health changed."""
    before = txn.node.drivers
    txn.update_node(node)
    for name, driver in node.drivers.items():
        if name in before and before[name].healthy != driver.healthy:
            message = "Healthy" if driver.healthy else driver.description
            txn.add_node_event("Driver", message, {"driver": name})
