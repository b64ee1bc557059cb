"""Gives an owner its lent cpus back when its run-queue wait rises."""

from collections.abc import Awaitable, Callable

import attrs
import trio

from corelet.cgroupslib import RunQueueTimes
from corelet.concurrency import Backoff, Changes

READ_EVERY_S = 1.0
READINGS_IN_A_ROW = 3  # One bad second is more often the host's doing than a borrower's.
PAUSES = Backoff(first_s=60, most_s=3600)

_LEAST_PART_OF_THE_TIME = 0.01
_LEAST_MEAN_WAIT_NS = 250_000  # Taking a cpu from an idle-priority thread costs microseconds.


def mean_wait_ns(times: RunQueueTimes) -> float:
    return times.wait_ns / max(times.timeslices, 1)


def is_held_up(times: RunQueueTimes, seconds: float, usual_ns: float) -> bool:
    """Judge one interval. `usual_ns` is the mean wait with nothing lent, or 0 if it is unknown."""
    is_long = mean_wait_ns(times) > max(_LEAST_MEAN_WAIT_NS, 2 * usual_ns)
    return is_long and times.wait_ns >= _LEAST_PART_OF_THE_TIME * seconds * 1e9


@attrs.frozen(kw_only=True)
class LenderWatch:
    """Watches one run. It reads nothing while no borrower can be on the run's cpus."""

    _changed: Changes
    _is_over: Callable[[], bool]
    _is_borrowed: Callable[[], bool]
    _read: Callable[[], Awaitable[RunQueueTimes]]  # Totals.
    _pause: Callable[[str], Awaitable[None]]
    _resume: Callable[[], Awaitable[None]]

    async def serve(self) -> None:
        usual_ns, pauses = 0.0, 0
        await self._resume()  # A fault may have cut a pause short.
        while not self._is_over():
            await self._changed.wait_until(lambda: self._is_over() or self._is_borrowed())
            if (times := await self._wait_held_up(usual_ns)) is None:
                continue
            pause_s = PAUSES.delay_s(pauses := pauses + 1)
            await self._pause(
                f"Took back the lent cpus for {pause_s / 60:.0f} min: the task waited "
                f"{mean_wait_ns(times) / 1e6:.2f} ms on average for a cpu"
            )
            before = await self._read()
            with trio.move_on_after(pause_s):
                await self._changed.wait_until(self._is_over)
                return
            usual_ns = mean_wait_ns(await self._read() - before)
            await self._resume()

    async def _wait_held_up(self, usual_ns: float) -> RunQueueTimes | None:
        """Give the last of the bad intervals, or None once the cpus are no longer borrowed."""
        before, began, bad = await self._read(), trio.current_time(), 0
        while True:
            await trio.sleep(READ_EVERY_S)
            if not self._is_borrowed():
                return None
            total, now = await self._read(), trio.current_time()
            bad = bad + 1 if is_held_up(total - before, now - began, usual_ns) else 0
            if bad == READINGS_IN_A_ROW:
                return total - before
            before, began = total, now
