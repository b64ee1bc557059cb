"""Lets new allocations begin a few at a time.

If hundreds began at once, all would take each step before any took the next. The agent and the
keeper would then take turns to idle, no task would run until nearly all did, and the memory of all
those half-done starts would never be given back.
"""

import attrs
import trio

from corelet.concurrency import Wakeup

AT_ONCE = 8
TURN_S = 0.1  # An allocation that takes longer is waiting for something, such as an image.


@attrs.define(eq=False)
class Pacer:
    """Gives out turns in the order in which they are asked for."""

    _queue: trio.StrictFIFOLock = attrs.Factory(trio.StrictFIFOLock)
    _turns: dict[str, float] = attrs.Factory(dict)  # When each is over at the latest, oldest first.
    _ended: Wakeup = attrs.Factory(Wakeup)

    async def wait_turn(self, alloc_id: str) -> None:
        async with self._queue:
            while len(self._turns) >= AT_ONCE:
                oldest, over_at = next(iter(self._turns.items()))
                with trio.move_on_at(over_at) as timeout:
                    await self._ended.wait()
                if timeout.cancelled_caught:
                    self._turns.pop(oldest, None)
            self._turns[alloc_id] = trio.current_time() + TURN_S

    def end_turn(self, alloc_id: str) -> None:
        if self._turns.pop(alloc_id, None) is not None:
            self._ended.set()
