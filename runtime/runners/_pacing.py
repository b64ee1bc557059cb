"""Starts the allocations' runners a few at a time.

If hundreds began at once, all would take each step before any took the next. The agent and the
keeper would then take turns to idle, no task would run until nearly all did, and the memory of all
that half-done work would never be given back.
"""

import functools
from collections.abc import Awaitable, Callable

import attrs
import trio

from corelet.concurrency import Mailbox, Wakeup

AT_ONCE = 8
TURN_S = 0.1  # An allocation that takes longer is waiting for something, such as an image.

Work = Callable[[Callable[[], None]], Awaitable[None]]  # It is given the call that ends its turn.


@attrs.define(eq=False)
class Pacer:
    """Starts each piece of work when its turn comes, in the order in which they were added."""

    _queue: Mailbox[Work] = attrs.Factory(Mailbox)
    _turns: dict[object, float] = attrs.Factory(dict)  # When each is over at last, oldest first.
    _ended: Wakeup = attrs.Factory(Wakeup)

    def add(self, work: Work) -> None:
        self._queue.send(work)

    async def serve(self, nursery: trio.Nursery) -> None:
        while work := await self._queue.receive():
            while len(self._turns) >= AT_ONCE:
                oldest, over_at = next(iter(self._turns.items()))
                with trio.move_on_at(over_at) as timeout:
                    await self._ended.wait()
                if timeout.cancelled_caught:
                    self._end(oldest)
            self._turns[turn := object()] = trio.current_time() + TURN_S
            nursery.start_soon(work, functools.partial(self._end, turn))

    def _end(self, turn: object) -> None:
        if self._turns.pop(turn, None) is not None:
            self._ended.set()
