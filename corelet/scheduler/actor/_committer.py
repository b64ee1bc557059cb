"""Begins transactions and commits them, in one of three ways.

- `commit` applies a transaction only once it is durable. It is for anything that starts work.
- `commit_nowait` applies at once, and the store saves soon. It is for collection, and for
  statuses, which the runtime would report again after a crash.
- `commit_regardless` applies at once, and then waits for the disk. So a stop works on a full disk.
"""

from collections.abc import Callable, Sequence

import attrs

from corelet.concurrency import Conditions
from corelet.runtime import Clock
from corelet.scheduler.actor._events import Event, EventBatch, EventLog, events_of
from corelet.scheduler.actor._saving import stage, unstage
from corelet.scheduler.state._state import State
from corelet.scheduler.state._transaction import Transaction
from corelet.store import Store, StoreError


@attrs.define(eq=False)
class Committer:
    """Carries each transaction into the store, the state and the log of events."""

    _store: Store
    _state: State
    _clock: Clock
    _on_applied: Callable[[Transaction], None]
    events: EventLog = attrs.Factory(EventLog)
    changes: Conditions = attrs.Factory(Conditions)

    def begin(self) -> Transaction:
        now, rng = self._clock.now(), self._clock.rng
        return Transaction(self._state, int(now.steady_s * 1e9), now.wall_ns, rng)

    async def commit(self, txn: Transaction) -> None:
        if not txn.is_empty:
            await self.apply_once_durable(txn, self.prepare(txn))

    def commit_nowait(self, txn: Transaction) -> None:
        if not txn.is_empty:
            self._apply(txn, self.prepare(txn))

    async def commit_regardless(self, txn: Transaction) -> None:
        self.commit_nowait(txn)
        try:
            await self._store.flush()
        except StoreError as error:
            raise StoreError(
                f"{error} The request is being carried out all the same, and is saved once there "
                "is room. If the agent restarts before then, repeat it."
            ) from error

    def prepare(self, txn: Transaction) -> list[Event]:
        """Do all that a bad record could make fail, before anything is applied."""
        events = events_of(txn)
        stage(self._store, txn)
        return events

    async def apply_once_durable(self, txn: Transaction, events: Sequence[Event]) -> None:
        try:
            await self._store.flush()
        except StoreError:
            unstage(self._store, txn)
            raise
        self._apply(txn, events)

    def _apply(self, txn: Transaction, events: Sequence[Event]) -> None:
        if events:
            self.events.append(EventBatch(txn.index, events))
        txn.apply()
        self.changes.announce()
        self._on_applied(txn)
