"""The watch over the real runners, with a made-up /proc/stat."""

import contextlib
import itertools
import types

import pytest
import trio

from corelet.hooks import CheckResults
from corelet.runtime.noise import _kernel
from corelet.runtime.noise._kernel import CpuCounters, CpuUse, HostCounters
from corelet.runtime.operations import Operations
from tests.runtime.harness import FakeHost, alloc, inline, task


@pytest.fixture
def machine(monkeypatch):
    """Strangers use `load` of every cpu. `reads` has the time of each reading."""
    state = types.SimpleNamespace(load=0, idle_s=0, reads=[])

    def read_host(_):
        now_s = trio.current_time()
        state.idle_s += (now_s - max(state.reads, default=0)) * (1 - state.load)
        state.reads.append(now_s)
        return HostCounters(now_s, dict.fromkeys(range(4), CpuCounters(idle_s=state.idle_s)))

    monkeypatch.setattr(_kernel, "read_host", read_host)
    monkeypatch.setattr(_kernel, "read_cpu_use", lambda _: CpuUse())
    monkeypatch.setattr(Operations, "_blocking", staticmethod(inline))
    return state


@contextlib.asynccontextmanager
async def watching(*tasks):
    host = FakeHost()
    async with host.agent(), trio.open_nursery() as nursery:
        operations = Operations(host.client, host.context, None, CheckResults(host.store))
        nursery.start_soon(operations.noise.intrusions.serve)
        await host.run(alloc(*tasks))
        yield operations
        nursery.cancel_scope.cancel()


def told(operations):
    [(_, status)] = operations.allocations()
    return [event.message for event in status.tasks["db"].events if "noisy" in event.message]


async def test_a_lasting_intrusion_adds_one_event_and_a_short_one_none(machine, autojump_clock):
    async with watching(task("db", cores=1)) as operations:
        for machine.load, seconds in (0.9, 40), (0.04, 300):
            await trio.sleep(seconds)
        assert (told(operations), operations.noise.intrusions.noisy) == ([], {})
        for machine.load, seconds in (0.3, 300), (0, 120), (0.3, 300):
            await trio.sleep(seconds)
        [message] = told(operations)
        assert "cpu 0 has been noisy for a minute: other processes took 30%" in message
        assert operations.noise.intrusions.noisy == {0: ["others"]}
        machine.load = 0
        await trio.sleep(700)
        assert operations.noise.intrusions.noisy == {}
        machine.load = 0.5
        await trio.sleep(90)
        assert len(told(operations)) == 2
    assert min(b - a for a, b in itertools.pairwise(machine.reads)) >= 15


async def test_nothing_is_read_with_no_reserved_cpu(machine, autojump_clock):
    async with watching(task("db")) as operations:
        await trio.sleep(600)
        assert await operations.noise.cpus.totals() == {}
    assert machine.reads == []


async def test_the_totals_count_the_time_between_requests(machine, autojump_clock):
    machine.load = 0.25
    async with watching(task("db", cores=1)) as operations:
        before = (await operations.noise.cpus.totals())[0].others
        await trio.sleep(1000)
        assert (await operations.noise.cpus.totals())[0].others - before == pytest.approx(
            250, abs=1
        )
