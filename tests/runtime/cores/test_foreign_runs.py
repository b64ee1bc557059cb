"""An owner waits for the starts that a driver with cgroups of its own has in flight."""

import attrs
import pytest
import trio

from corelet.cgroupslib import ForeignPlace
from corelet.drivers import Capabilities, Started
from corelet.drivers.testing import ScriptedDriver
from corelet.runtime.cores import _foreign_runs
from tests.runtime.harness import alloc, task


class Engine(ScriptedDriver):
    capabilities = Capabilities(cgroup="own")
    pull_s = 0

    async def start(self, run):
        await trio.sleep(self.pull_s if run.task_name == "neighbour" else 0)
        return attrs.evolve(await super().start(run), pid=1)

    async def recover(self, run):
        return await super().recover(run) and Started(1)


@pytest.fixture
def places(machine, monkeypatch):
    """Where shared tasks are found. Owners are always adopted."""
    machine.driver, found = Engine(machine.world), {"kind": "adopted"}

    def find(cgroup, pid, born_on):
        if cgroup.reserved or found["kind"] == "adopted":
            return ForeignPlace("adopted")
        return ForeignPlace("unseen", cpus=born_on)

    monkeypatch.setattr(_foreign_runs, "find_foreign_place", find)
    monkeypatch.setattr(_foreign_runs, "place_foreign", lambda cgroup, split: None)
    return found


async def test_an_owner_starts_only_once_its_neighbours_start_has_returned(
    machine, places, autojump_clock
):
    machine.driver.pull_s = 60
    async with machine.agent():
        await machine.run(alloc(task("neighbour")), seconds=1)
        await machine.run(alloc(task("owner", cores=1), id="b"), seconds=100)
        assert machine.calls("start") == [(60, "neighbour"), (60, "owner")]
        assert "is being started on cpus 0" in str(machine.state("owner", "b").events)


async def test_an_owner_gives_up_on_a_start_that_does_not_end(machine, places, autojump_clock):
    machine.driver.pull_s = 1000
    async with machine.agent():
        await machine.run(alloc(task("neighbour")), seconds=1)
        await machine.run(alloc(task("owner", cores=1), id="b"), seconds=400)
        assert machine.status("b") == "failed" and machine.split() == ("", "0-3")
        assert machine.calls("start") == []


async def test_a_start_that_does_not_name_the_cpus_holds_up_no_owner(
    machine, places, autojump_clock
):
    places["kind"], machine.driver.pull_s = "unseen", 60
    async with machine.agent():
        await machine.run(alloc(task("owner", cores=1), task("neighbour")), seconds=100)
        assert machine.calls("start") == [(0, "owner"), (60, "neighbour")]


async def test_a_neighbour_that_cannot_be_moved_fails_an_owner_also_after_a_restart(
    machine, places, autojump_clock
):
    places["kind"] = "unseen"
    async with machine.agent():
        await machine.run(alloc(task("neighbour")), seconds=1)
    machine.store.commit()
    async with machine.agent():
        await machine.run(alloc(task("owner", cores=1), id="b"), seconds=1)
        assert machine.status("b") == "failed" and machine.status("a") == "running"
        assert "cannot find or move it" in str(machine.state("owner", "b").events)
