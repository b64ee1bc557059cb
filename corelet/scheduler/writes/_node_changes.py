"""The commands that an operator gives for the node: its drain, its eligibility, and pools."""

from collections.abc import Mapping
from typing import ClassVar

import attrs

from corelet.errors import ConflictError
from corelet.scheduler.state._node_records import Drain
from corelet.scheduler.state._transaction import Transaction
from corelet.scheduler.writes import _node_pools


class NodeChange:
    """A request about the node that writes itself into a transaction."""

    is_stop: ClassVar[bool] = False  # Then it goes ahead on a full disk.

    def write(self, txn: Transaction) -> None:
        raise NotImplementedError


@attrs.frozen
class SetEligibility(NodeChange):
    is_eligible: bool

    def write(self, txn: Transaction) -> None:
        if self.is_eligible and txn.maintenance.drain:
            raise ConflictError(
                "cannot make the node eligible while it is draining. Use `node drain -disable`."
            )
        if self.is_eligible != txn.maintenance.is_eligible:
            txn.update_maintenance(is_eligible=self.is_eligible)
            word = "eligible" if self.is_eligible else "ineligible"
            txn.add_node_event("Cluster", f"Node marked as {word} for scheduling")


@attrs.frozen(kw_only=True)
class StartDrain(NodeChange):
    """Begin a drain, or change the terms of the one that is under way."""

    is_stop = True

    deadline_ns: int = 0  # Zero is no deadline, and less is at once.
    ignores_system_jobs: bool = False
    meta: Mapping[str, str] = attrs.field(factory=dict)

    def write(self, txn: Transaction) -> None:
        earlier, left_ns = txn.maintenance.drain, max(self.deadline_ns, 0)
        drain = Drain(
            deadline_ns=self.deadline_ns,
            ignores_system_jobs=self.ignores_system_jobs,
            due_at_ns=txn.now_ns + left_ns if self.deadline_ns else None,
            due_time_ns=txn.time_ns + left_ns if self.deadline_ns else 0,
            start_time_ns=earlier.start_time_ns if earlier else txn.time_ns,
            update_time_ns=txn.time_ns,
            meta=self.meta or (earlier.meta if earlier else {}),
        )
        txn.update_maintenance(is_eligible=False, last_drain=drain)
        txn.add_node_event("Drain", f"Node drain strategy {'updated' if earlier else 'set'}")


@attrs.frozen(kw_only=True)
class CancelDrain(NodeChange):
    makes_eligible: bool = True
    meta: Mapping[str, str] = attrs.field(factory=dict)

    def write(self, txn: Transaction) -> None:
        if drain := txn.maintenance.drain:
            ended = attrs.evolve(
                drain, status="canceled", update_time_ns=txn.time_ns, meta=self.meta or drain.meta
            )
            txn.update_maintenance(last_drain=ended)
            txn.add_node_event("Drain", "Node drain disabled")
        if self.makes_eligible:
            SetEligibility(is_eligible=True).write(txn)


@attrs.frozen
class PutNodePool(NodeChange):
    name: str
    description: str = ""
    meta: Mapping[str, str] = attrs.field(factory=dict)

    def write(self, txn: Transaction) -> None:
        _node_pools.put_pool(txn, self.name, self.description, self.meta)


@attrs.frozen
class DeleteNodePool(NodeChange):
    name: str

    def write(self, txn: Transaction) -> None:
        _node_pools.delete_pool(txn, self.name)
