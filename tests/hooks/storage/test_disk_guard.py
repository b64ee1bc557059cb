"""Whom the guard stops, and when, on a pretend disk of 10 GB."""

import contextlib
import types

import pytest
import trio

from corelet.concurrency import keep_running
from corelet.hooks.storage import _disk_guard
from corelet.hooks.storage._disk_pressure import Resource, Supply
from corelet.hooks.storage._disk_use import DiskMeasurement
from corelet.model import EphemeralDisk, EventType
from tests.runtime.harness import alloc, inline, task

MB = 1 << 20
TOTALS = {Resource.BYTES: 10_000 * MB, Resource.INODES: 100_000}


class Disk:
    def __init__(self, nursery):
        self.guard, self.nursery = _disk_guard.DiskGuard(None), nursery
        self.writers, self.stopped, self.measurements, self.faults = {}, {}, 0, 0

    def write(self, name, *, has, per_s=0, size_mb=300, resource=Resource.BYTES):
        """With no size, the writer is not an allocation."""
        began = trio.current_time()

        def used(wanted):
            ended = self.stopped[name].at if name in self.stopped else trio.current_time()
            return int(has + per_s * (ended - began)) if wanted is resource else 0

        def abort(event, message):
            at, free = trio.current_time(), self.free(resource)
            self.stopped[name] = types.SimpleNamespace(event=event, why=message, at=at, free=free)

        self.writers[name] = used
        if size_mb:
            one = alloc(task("t"), id=name, ephemeral_disk=EphemeralDisk(size_mb=size_mb))
            control = types.SimpleNamespace(setup=types.SimpleNamespace(alloc=one), abort=abort)
            self.nursery.start_soon(self.guard.run_in_background, control)

    def free(self, resource):
        return max(0, TOTALS[resource] - sum(used(resource) for used in self.writers.values()))

    def read_supplies(self, _directory):
        return [Supply(resource=one, total=TOTALS[one], free=self.free(one)) for one in Resource]

    def measure(self, _directory, alloc_ids, *_):
        self.measurements += 1
        if self.measurements <= self.faults:
            raise ZeroDivisionError
        measurements = {name: DiskMeasurement(0, 0) for name in alloc_ids}
        for name, measurement in measurements.items():
            measurement.total.update({one: self.writers[name](one) for one in Resource})
        return measurements


@pytest.fixture
def open_disk(monkeypatch):
    @contextlib.asynccontextmanager
    async def open_disk():
        async with trio.open_nursery() as nursery:
            disk = Disk(nursery)
            monkeypatch.setattr(trio.to_thread, "run_sync", inline)
            monkeypatch.setattr(_disk_guard, "read_supplies", disk.read_supplies)
            monkeypatch.setattr(_disk_guard, "measure", disk.measure)
            nursery.start_soon(keep_running, "the disk guard", disk.guard.serve)
            yield disk
            nursery.cancel_scope.cancel()

    return open_disk


async def test_with_room_nothing_is_measured_or_stopped(open_disk, autojump_clock):
    async with open_disk() as disk:
        disk.write("large", has=3000 * MB, per_s=10 * MB)
        await trio.sleep(300)
    assert (disk.measurements, disk.stopped) == (0, {})


async def test_a_low_disk_that_does_not_change_is_measured_once(open_disk, autojump_clock):
    async with open_disk() as disk:
        disk.write("large", has=9500 * MB)
        await trio.sleep(20)
    assert (disk.measurements, disk.stopped) == (1, {})


@pytest.mark.parametrize("mb_per_s", [5, 200, 2000])
async def test_a_writer_is_stopped_before_the_disk_fills_however_fast(
    open_disk, autojump_clock, mb_per_s
):
    async with open_disk() as disk:
        disk.write("writer", has=(8900 if mb_per_s == 5 else 0) * MB, per_s=mb_per_s * MB)
        await trio.sleep(60)
    stop = disk.stopped["writer"]
    assert stop.event == EventType.DISK_EXCEEDED and stop.free > 500 * MB
    assert "over its ephemeral_disk size of 300 MB" in stop.why


async def test_the_furthest_over_goes_first_and_only_those_over_and_growing_go(
    open_disk, autojump_clock
):
    async with open_disk() as disk:
        disk.write("idle", has=3000 * MB)
        disk.write("logging", has=2500 * MB, per_s=1000)
        disk.write("within", has=1500 * MB, per_s=10 * MB, size_mb=3000)
        disk.write("over", has=1100 * MB, per_s=20 * MB, size_mb=1000)
        disk.write("far over", has=700 * MB, per_s=10 * MB, size_mb=10)
        await trio.sleep(40)
    assert list(disk.stopped) == ["far over", "over"]


async def test_nobody_is_stopped_for_another_programs_writing(open_disk, autojump_clock):
    async with open_disk() as disk:
        disk.write("large", has=5000 * MB)
        disk.write("backup", has=0, per_s=500 * MB, size_mb=None)
        await trio.sleep(20)
    assert disk.free(Resource.BYTES) == 0 and disk.stopped == {}


async def test_an_allocation_that_is_over_is_not_stopped(open_disk, autojump_clock):
    async with open_disk() as disk:
        disk.write("over", has=3000 * MB, per_s=100 * MB)
        await trio.sleep(1)
        await disk.guard.postrun(types.SimpleNamespace(alloc=alloc(task("t"), id="over")))
        await trio.sleep(300)
    assert disk.stopped == {}


async def test_inodes_are_guarded_too(open_disk, autojump_clock):
    async with open_disk() as disk:
        disk.write("many", has=0, per_s=5000, resource=Resource.INODES)
        await trio.sleep(30)
    assert disk.stopped["many"].free > 5000
    assert "inodes, over the 3000 that go with" in disk.stopped["many"].why


async def test_the_guard_carries_on_after_a_fault(open_disk, autojump_clock):
    async with open_disk() as disk:
        disk.faults = 1
        disk.write("writer", has=5000 * MB, per_s=200 * MB)
        await trio.sleep(30)
    assert disk.stopped["writer"].free > 0
