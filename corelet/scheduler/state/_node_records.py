"""The records of what an operator has asked of the node, and of node pools."""

from collections.abc import Mapping
from typing import Literal

import attrs

from corelet.scheduler.state._records import Row

Subsystem = Literal["Cluster", "Drain", "Driver"]


@attrs.frozen(kw_only=True)
class NodeEvent:
    subsystem: Subsystem
    message: str
    details: Mapping[str, str] = attrs.field(factory=dict)
    index: int
    time_ns: int


@attrs.frozen(kw_only=True)
class Drain:
    """The node's present drain, or its last."""

    status: Literal["draining", "complete", "canceled"] = "draining"
    deadline_ns: int  # As it was asked for: 0 is no deadline, and less is at once.
    ignores_system_jobs: bool
    due_at_ns: int | None  # When all that is left is stopped.
    due_time_ns: int  # The same on the wall clock, or 0.
    start_time_ns: int
    update_time_ns: int
    meta: Mapping[str, str] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Maintenance(Row):
    """Whether the node takes new allocations, its drain, and its latest events. There is one."""

    is_eligible: bool = True
    last_drain: Drain | None = None
    events: tuple[NodeEvent, ...] = ()

    @property
    def key(self) -> str:
        return "node"

    @property
    def drain(self) -> Drain | None:
        """The drain that is under way."""
        last = self.last_drain
        return last if last and last.status == "draining" else None


@attrs.frozen(kw_only=True)
class NodePool(Row):
    name: str
    description: str = ""
    meta: Mapping[str, str] = attrs.field(factory=dict)

    @property
    def key(self) -> str:
        return self.name


BUILT_IN_POOLS = {"all": "Every node.", "default": "The nodes that name no pool."}
