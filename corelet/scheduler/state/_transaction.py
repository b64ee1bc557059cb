"""A change to the state that nobody sees until it is applied, all at once."""

import contextlib
import random
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Generic

import attrs
import structlog

from corelet.model import Allocation, Node
from corelet.scheduler.state._node_records import Maintenance, NodeEvent, Subsystem
from corelet.scheduler.state._records import AllocRecord, JobVersion, version_key
from corelet.scheduler.state._state import NodeView, R, State, Table

_NODE_EVENTS_KEPT = 10  # As in Nomad.

log = structlog.get_logger()


@attrs.define(eq=False)
class TableTransaction(Generic[R]):
    """One table's part of a transaction. It reads as the table would with the changes made."""

    base: Table[R]
    _index: int
    _time_ns: int
    changes: dict[str, R | None] = attrs.Factory(dict)
    _added: dict[str, list[str]] = attrs.Factory(dict)  # New keys, by job.
    # For each write, the key and what `changes` had for it: nothing, or one row, or None.
    _journal: list[tuple[str, tuple[R | None, ...]]] = attrs.Factory(list)

    def get(self, key: str) -> R | None:
        return self.changes[key] if key in self.changes else self.base.get(key)

    def __getitem__(self, key: str) -> R:
        if (row := self.get(key)) is None:
            raise KeyError(key)
        return row

    def of(self, uid: str) -> list[R]:
        rows = [self.changes.get(row.key, row) for row in self.base.of(uid)]
        rows += [self.changes[key] for key in self._added.get(uid, ())]
        return [row for row in rows if row is not None]

    def add(self, row: R) -> R:
        row = self._put(row, create_index=self._index, create_time_ns=self._time_ns)
        self._added.setdefault(row.uid, []).append(row.key)
        return row

    def update(self, key: str, **changes: object) -> R:
        row = self[key]
        if all(getattr(row, name) == value for name, value in changes.items()):
            return row
        return self._put(row, **changes)

    def delete(self, key: str) -> None:
        self._write(key, None)

    def mark(self) -> int:
        """A point to which `roll_back` can return."""
        return len(self._journal)

    def roll_back(self, mark: int) -> None:
        while len(self._journal) > mark:
            key, before = self._journal.pop()
            if before:
                self.changes[key] = before[0]
            elif (row := self.changes.pop(key)) and key not in self.base:
                self._added[row.uid].remove(key)

    def _write(self, key: str, row: R | None) -> None:
        self._journal.append((key, (self.changes[key],) if key in self.changes else ()))
        self.changes[key] = row

    def _put(self, row: R, **changes: object) -> R:
        changes |= {"modify_index": self._index, "modify_time_ns": self._time_ns}
        new = attrs.evolve(row, **changes)  # type: ignore[arg-type]
        self._write(row.key, new)
        return new


class Transaction:
    """One change to the state, under one index. Dropping it changes nothing."""

    def __init__(self, state: State, now_ns: int, time_ns: int, rng: random.Random) -> None:
        self.state, self.now_ns, self.time_ns, self.rng = state, now_ns, time_ns, rng
        self.index = state.index + 1
        self.node_view = state.node
        self.namespaces = TableTransaction(state.namespaces, self.index, time_ns)
        self.jobs = TableTransaction(state.jobs, self.index, time_ns)
        self.versions = TableTransaction(state.versions, self.index, time_ns)
        self.allocs = TableTransaction(state.allocs, self.index, time_ns)
        self.evals = TableTransaction(state.evals, self.index, time_ns)
        self.deployments = TableTransaction(state.deployments, self.index, time_ns)
        self.node_pools = TableTransaction(state.node_pools, self.index, time_ns)
        self._maintenance = TableTransaction(state.maintenance, self.index, time_ns)
        self._tables: list[TableTransaction[Any]] = [self.namespaces, self.versions, self.jobs]
        self._tables += [self.allocs, self.evals, self.deployments]
        self._tables += [self.node_pools, self._maintenance]
        self.placed: list[Allocation] = []
        self.faulted: set[str] = set()  # The jobs whose changes were undone.

    @contextlib.contextmanager
    def isolating(self, uid: str, doing: str) -> Iterator[None]:
        """Keep an error in one job from the others: log it, and undo the block's changes."""
        marks, placed = [table.mark() for table in self._tables], len(self.placed)
        try:
            yield
        except Exception:
            job = self.jobs.get(uid)
            log.exception(f"unexpected error while {doing} a job", job_id=job.id if job else uid)
            for table, mark in zip(self._tables, marks, strict=True):
                table.roll_back(mark)
            del self.placed[placed:]
            self.faulted.add(uid)

    def apply(self) -> None:
        self.state.index, self.state.node = self.index, self.node_view
        for table, old, new in list(self.changes()):
            self.state.replace(table, old, new)

    def new_id(self) -> str:
        return str(uuid.UUID(int=self.rng.getrandbits(128), version=4))

    def live_allocs(self) -> list[Allocation]:
        """List the allocations that hold resources, with those just placed or resized."""
        return list((self.state.live | {alloc.id: alloc for alloc in self.placed}).values())

    @property
    def node(self) -> Node:
        return self.node_view.node

    def update_node(self, node: Node) -> None:
        if node is not self.node and node != self.node:
            self.node_view = NodeView(node, self.index, self.time_ns, self.maintenance)

    @property
    def maintenance(self) -> Maintenance:
        return self.node_view.maintenance

    def update_maintenance(self, **changes: object) -> None:
        """Call it outside `isolating`, which does not undo it."""
        if self._maintenance.get(key := self.maintenance.key) is None:
            self._maintenance.add(self.maintenance)
        row = self._maintenance.update(key, **changes)
        self.node_view = NodeView(self.node, self.index, self.time_ns, row)

    @property
    def changes_maintenance(self) -> bool:
        return bool(self._maintenance.changes)

    def add_node_event(
        self, subsystem: Subsystem, message: str, details: Mapping[str, str] = {}
    ) -> None:
        event = NodeEvent(
            subsystem=subsystem,
            message=message,
            details=details,
            index=self.index,
            time_ns=self.time_ns,
        )
        self.update_maintenance(events=(*self.maintenance.events, event)[-_NODE_EVENTS_KEPT:])

    @property
    def changes_node(self) -> bool:
        return self.node_view is not self.state.node

    def current_version(self, uid: str) -> JobVersion:
        return self.versions[version_key(uid, self.jobs[uid].version)]

    def version_of(self, alloc: AllocRecord) -> JobVersion:
        return self.versions[version_key(alloc.uid, alloc.version)]

    def has_live_alloc(self, uid: str) -> bool:
        return any(alloc.is_live for alloc in self.allocs.of(uid))

    def stop_alloc(self, alloc_id: str, why: str, **changes: object) -> None:
        self.allocs.update(alloc_id, desired_status="stop", desired_description=why, **changes)

    def changes(self) -> Iterator[tuple[Table[Any], Any, Any]]:
        """Give each changed row as (table, old, new), with None for no row. Versions lead jobs."""
        for table in self._tables:
            for key, new in table.changes.items():
                if (old := table.base.get(key)) is not new:
                    yield table.base, old, new

    @property
    def is_empty(self) -> bool:
        return not self.changes_node and next(self.changes(), None) is None
