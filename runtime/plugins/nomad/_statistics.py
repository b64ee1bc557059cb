"""A task's counters, from the rates that its plugin reports, where no cgroup has them."""

import attrs
import trio

from corelet.drivers import DriverError, Usage
from corelet.runtime.plugins.grpc import Channel, GrpcError, Message
from corelet.runtime.plugins.nomad import _protocol as protocol

_MOST_READINGS = 5  # A plugin's first ones may be empty.


@attrs.define(eq=False)
class Meter:
    """Adds the rates up over time."""

    _last: Usage = Usage()
    _last_at: float | None = None

    async def read(self, channel: Channel, task_id: str) -> Usage:
        try:
            usage = await _first_reading(channel, task_id)
        except GrpcError as error:
            raise DriverError(f"cannot measure the task: {error!s:.200}") from None
        now = trio.current_time()
        ns_per_percent = 0 if self._last_at is None else (now - self._last_at) * 1e7
        user, system = (
            round(percent * ns_per_percent) if 0 < percent < 1e9 else 0
            for percent in (usage.cpu.user_percent, usage.cpu.system_percent)
        )
        self._last_at = now
        self._last = Usage(
            user_ns=self._last.user_ns + user,
            system_ns=self._last.system_ns + system,
            throttled_ns=usage.cpu.throttled_ns,
            throttled_periods=usage.cpu.throttled_periods,
            memory_bytes=usage.memory.total or usage.memory.rss,
            rss_bytes=usage.memory.rss,
            cache_bytes=usage.memory.cache,
            swap_bytes=usage.memory.swap,
            peak_bytes=usage.memory.peak,
        )
        return self._last


async def _first_reading(channel: Channel, task_id: str) -> Message:
    with channel.open(protocol.TASK_STATS) as call:
        # Each second, since podman's plugin looks for a task's end only as often as this.
        await call.send(id=task_id, interval={"seconds": 1}, is_last=True)
        for _ in range(_MOST_READINGS):
            if (reply := await call.receive()) is None:
                raise DriverError("cannot measure the task: its plugin gave no reading")
            if reply.stats.usage.memory.total or reply.stats.usage.memory.rss:
                break
        return reply.stats.usage  # type: ignore[union-attr]
