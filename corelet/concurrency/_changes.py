"""Ways for a task to wait until something has changed."""

import math
from collections.abc import Callable

import attrs
import trio


@attrs.define(eq=False)
class Changes:
    """Wakes every task that is waiting. A change while nobody waits is not remembered."""

    _waiters: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)

    def announce(self) -> None:
        self._waiters.unpark_all()

    async def wait(self) -> None:
        await self._waiters.park()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        await trio.lowlevel.checkpoint()
        while not condition():
            await self._waiters.park()


@attrs.define(eq=False)
class Conditions:
    """Wakes only the tasks whose conditions have come true, for when many wait and few are due.

    `announce` tests the conditions, so call it once the change is whole.
    """

    _waiters: dict[trio.Event, Callable[[], object]] = attrs.Factory(dict)

    def announce(self) -> None:
        for event, condition in self._waiters.items():
            try:
                if condition():
                    event.set()
            except Exception:  # The waiter tests it again, and the error is its own.
                event.set()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        await trio.lowlevel.checkpoint()
        while not condition():
            self._waiters[event := trio.Event()] = condition
            try:
                await event.wait()
            finally:
                del self._waiters[event]


@attrs.define(eq=False)
class Wakeup:
    """Tells one worker that it has work. It stays set until the worker has waited for it."""

    _event: trio.Event = attrs.Factory(trio.Event)
    _due_at: float = math.inf
    _timer: trio.CancelScope | None = None

    def set(self) -> None:
        self._event.set()

    def set_within(self, delay_s: float) -> None:
        """Set it for work that is not urgent, so that more may come and be done in one go."""
        self._due_at = min(self._due_at, trio.current_time() + delay_s)
        if self._timer:
            self._timer.deadline = self._due_at

    def clear(self) -> None:
        """Forget any `set` so far. Only the worker may call it."""
        if self._event.is_set():
            self._event = trio.Event()

    async def wait(self) -> None:
        with trio.CancelScope(deadline=self._due_at) as self._timer:
            await self._event.wait()
        self._event, self._due_at, self._timer = trio.Event(), math.inf, None
