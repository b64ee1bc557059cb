"""Stops an allocation that is over its `ephemeral_disk` size before it fills the data disk.

The kernel has no event for a disk that is filling, so this polls: one `statvfs`, the more often the
less is free. Allocations are measured only while the disk is low, and then once for each twentieth
of what is free that goes.
"""

import time
from pathlib import Path

import attrs
import structlog
import trio

from corelet.concurrency import Changes
from corelet.hooks._interface import AllocControl, AllocHook, AllocSetup
from corelet.hooks.storage._disk_pressure import Resource, Supply, Use, choose_victim, explain
from corelet.hooks.storage._disk_use import DiskMeasurement, measure, read_supplies
from corelet.model import EventType

_MEASURE_AGAIN_AT = 0.95
_CALM_S = 10.0  # After so long with room, an old measurement says nothing of what grows now.
_FILE_CLOCK_LAG_NS = 10_000_000

log = structlog.get_logger()


@attrs.frozen
class _Reading:
    supplies: dict[Resource, Supply]
    at: float
    wall_ns: int


@attrs.define(eq=False)
class DiskGuard(AllocHook):
    """Watches the data disk for all running allocations, while `serve` runs."""

    _allocs_dir: Path
    _controls: dict[str, AllocControl] = attrs.field(factory=dict, init=False)
    _alloc_added: Changes = attrs.field(factory=Changes, init=False)
    # Its own thread, since the others may all be waiting for this very disk.
    _thread: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(1), init=False)
    _measurements: dict[str, DiskMeasurement] = attrs.field(factory=dict, init=False)
    _most_free: dict[Resource, int] = attrs.field(factory=dict, init=False)  # Since then.
    _measuring_s: float = attrs.field(default=0, init=False)

    async def run_in_background(self, control: AllocControl) -> None:
        self._controls[control.setup.alloc.id] = control
        self._alloc_added.announce()

    async def postrun(self, setup: AllocSetup) -> None:
        self._controls.pop(setup.alloc.id, None)

    async def serve(self) -> None:
        before = await self._read(None)
        low_at = before.at
        while True:
            if not self._controls:
                await self._alloc_added.wait()
                before, self._measurements, self._most_free = await self._read(None), {}, {}
            intervals_s = (supply.interval_s for supply in before.supplies.values())
            await trio.sleep(min(intervals_s, default=60))
            now = await self._read(before)
            low = [s for s in now.supplies.values() if s.is_low(measuring_s=self._measuring_s)]
            if low:
                low_at = now.at
                await self._stop_worst_alloc(low, now, before)
            elif now.at - low_at > _CALM_S:
                self._measurements, self._most_free = {}, {}
            before = now

    async def _read(self, before: _Reading | None) -> _Reading:
        wall_ns = time.time_ns()
        found = await trio.to_thread.run_sync(read_supplies, self._allocs_dir, limiter=self._thread)
        at, supplies = trio.current_time(), {}
        for supply in found:
            rate = 0.0
            if before and (earlier := before.supplies.get(supply.resource)):
                rate = max(0, earlier.free - supply.free) / (at - before.at)
            supplies[supply.resource] = attrs.evolve(supply, fall_per_s=rate)
        return _Reading(supplies, at, wall_ns)

    async def _stop_worst_alloc(self, low: list[Supply], now: _Reading, before: _Reading) -> None:
        is_first = not self._most_free
        most_free = self._most_free = {
            resource: max(supply.free, self._most_free.get(resource, 0))
            for resource, supply in before.supplies.items()
        }
        if not (is_first or any(s.free < most_free[s.resource] * _MEASURE_AGAIN_AT for s in low)):
            return
        measurements = await trio.to_thread.run_sync(
            measure,
            self._allocs_dir,
            frozenset(self._controls),
            before.wall_ns - _FILE_CLOCK_LAG_NS,
            trio.from_thread.check_cancelled,
            limiter=self._thread,
        )
        self._measuring_s = trio.current_time() - now.at
        for supply in low:
            fall = most_free[supply.resource] - supply.free
            if fall > 0 and supply.is_about_to_fill(measuring_s=self._measuring_s):
                uses = {
                    alloc_id: self._use_of(alloc_id, measurement, supply, now)
                    for alloc_id, measurement in measurements.items()
                    if alloc_id in self._controls
                }
                if victim := choose_victim(uses, fall=fall):
                    self._stop(victim, uses[victim], supply)
        self._measurements = measurements
        self._most_free = {resource: supply.free for resource, supply in now.supplies.items()}

    def _use_of(self, alloc_id: str, found: DiskMeasurement, supply: Supply, now: _Reading) -> Use:
        resource = supply.resource
        size = self._controls[alloc_id].setup.alloc.group.ephemeral_disk.size_mb << 20
        allowed = size * supply.total // now.supplies[Resource.BYTES].total
        amount, growth = found.total[resource], 0
        if found.is_partial and resource is Resource.INODES:
            growth = amount  # The count has stopped at its limit, so it cannot show any.
        elif earlier := self._measurements.get(alloc_id):
            growth = amount - earlier.total[resource]
        elif supply.is_exhausted:  # It went too fast for two measurements.
            growth = found.recent[resource]
        return Use(amount=amount, allowed=allowed, growth=growth)

    def _stop(self, alloc_id: str, use: Use, supply: Supply) -> None:
        control = self._controls.pop(alloc_id)
        alloc = control.setup.alloc
        why = explain(use, supply, size_mb=alloc.group.ephemeral_disk.size_mb)
        log.warning("stopping an allocation that is filling the disk", alloc=alloc.name, why=why)
        control.abort(EventType.DISK_EXCEEDED, why)
