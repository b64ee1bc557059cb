"""A machine that changes under its tasks, through the real actors on the mock clock."""

import attrs
import inotify_simple
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from corelet.cgroupslib import (
    CgroupError,
    CpuAssignment,
    CpuSet,
    Drift,
    Ledger,
    Shortfall,
    TaskCgroup,
    Topology,
)
from corelet.runtime.cores._manager import AUDIT_EVERY_S
from corelet.runtime.cores._reassign import reassign
from corelet.runtime.node import _machine
from corelet.runtime.node._machine import (
    LONGEST_PAUSE_S,
    CpusetWrites,
    MachineMonitor,
    audit_until_quiet,
    is_hotplug,
)
from tests.runtime.harness import FakeHost, alloc, lowest, task

cpus = CpuSet.parse


async def change_to(host, online, *, seconds=0):
    host.kernel.online = cpus(online)
    await host.cores.audit()
    await host.pass_time(seconds)


def messages(host, name, id="a"):
    return [event.message for event in host.state(name, id).events]


def killed_allocs(host):
    return {name.partition(".")[0] for name in host.kernel.killed}


async def test_a_lost_cpu_is_replaced_in_place_and_nobody_else_moves(host, autojump_clock):
    await host.run(alloc(task("main", cores=2)))
    await host.run(alloc(task("other", cores=1), id="b"))
    undisturbed = host.statuses["b"]
    await change_to(host, "0,2-3")
    assert (host.cpus(), host.split()) == ({"main": "0,3"}, ("0,2-3", ""))
    assert host.kernel.cgroups[host.run_id("main")].reserved == cpus("0,3")
    assert messages(host, "main")[-1].startswith("Cpus 1 are no longer usable")
    assert (host.status(), len(host.calls("start"))) == ("running", 2)
    assert host.statuses["b"] == undisturbed
    await change_to(host, "0-3")
    assert (host.cpus(), host.split()) == ({"main": "0,3"}, ("0,2-3", "1"))
    assert (host.cores.counts().moves, host.cores.counts().machine_changes) == (1, 2)


async def test_the_periodic_audit_finds_a_change_that_no_event_told_of(host, autojump_clock):
    await host.run(alloc(task("main", cores=1)))
    host.kernel.online = cpus("1-5")
    await host.pass_time(AUDIT_EVERY_S)
    assert host.split() == ("1", "2-5")


async def test_a_replacement_is_on_the_same_node_if_it_can_be(autojump_clock):
    async with FakeHost("0-5").agent() as host:
        host.kernel.nodes = [cpus("0,4"), cpus("1-3,5")]
        await host.run(alloc(task("main", cores=1)))
        await change_to(host, "1-5")
        assert host.cpus() == {"main": "4"}


@pytest.mark.parametrize("policy", ["none", "best-effort"])
async def test_a_task_that_asks_for_alignment_is_told_that_it_may_be_lost(
    host, autojump_clock, policy
):
    await host.run(alloc(task("main", cores=1, fields={"meta": {"corelet_numa": policy}})))
    await change_to(host, "1-3")
    assert "reserved cpus are now 1" in messages(host, "main")[-1]
    assert ("may not be aligned" in messages(host, "main")[-1]) == (policy != "none")


async def test_the_next_run_is_born_on_the_new_cpus_and_told_of_them(host, autojump_clock):
    await host.run(alloc(task("main", cores=1)))
    await change_to(host, "1-3")
    await host.client.runners["a"].restart(frozenset({"main"}))
    await host.pass_time(10)
    handle = host.client.runners["a"].tasks["main"].run.task_run
    assert (handle.id[-2:], handle.cpus, handle.env["NOMAD_CPU_CORES"]) == (".2", cpus("1"), "1")


async def test_a_run_that_was_being_prepared_is_born_on_the_new_cpus(host, autojump_clock):
    await host.run(alloc(task("main", cores=1, prepare_for=5)))
    await change_to(host, "1-3", seconds=6)
    assert (host.status(), host.kernel.cgroups[host.run_id("main")].reserved) == (
        "running",
        cpus("1"),
    )


async def test_with_no_replacement_a_task_stops_in_order_on_what_is_left(host, autojump_clock):
    await host.run(alloc(task("main", cores=3, stop_for=3)))
    await host.run(alloc(task("shared"), id="b"))
    await change_to(host, "1-3")
    assert (host.split(), host.kernel.killed) == (("1-2", "3"), [])
    await host.pass_time(5)
    assert (host.status(), host.status("b"), host.split()) == ("failed", "running", ("", "1-3"))
    why = "it has lost 1 of its 3 reserved cpus, and no other is free to replace them"
    assert any(why in message for message in messages(host, "main"))


async def test_a_task_with_no_cpu_left_is_killed_at_once(host, autojump_clock):
    await host.run(alloc(task("main", cores=1, stop_for=3)))
    await host.run(alloc(task("other", cores=3), id="b"))
    await change_to(host, "1-3")
    assert killed_allocs(host) == {"a"}
    await host.cores.audit()
    await host.pass_time(5)
    assert (host.status(), host.status("b"), host.split()) == ("failed", "running", ("1-3", ""))
    assert host.events("main").count("Setup Failure") == host.cores.counts().evictions == 1


async def test_shared_tasks_that_lose_their_last_cpu_never_get_an_owners(host, autojump_clock):
    await host.run(alloc(task("init", "prestart", run_for=1), task("main", cores=3)), seconds=2)
    await host.run(alloc(task("shared", stop_for=3), id="b"))
    host.kernel.killed.clear()
    await change_to(host, "0-2")
    assert killed_allocs(host) == {"b"}
    await host.pass_time(5)
    assert (host.status(), host.status("b"), host.cpus()) == ("running", "failed", {"main": "0-2"})


@pytest.mark.parametrize(("online", "status"), [("0-2", "failed"), ("0-3", "complete")])
async def test_a_task_yet_to_run_needs_its_cpu_back_by_then(host, autojump_clock, online, status):
    tasks = task("main", cores=3, run_for=10), task("clean", "poststop", cores=1, run_for=1)
    await host.run(alloc(*tasks, type="batch"))
    await change_to(host, "0-2", seconds=1)
    assert (host.status(), host.cpus()) == ("running", {"main": "0-2", "clean": ""})
    await change_to(host, online, seconds=20)
    assert host.status() == status
    assert len(host.calls("start")) == (2 if status == "complete" else 1)


async def test_new_cpus_can_be_reserved(host, autojump_clock):
    await change_to(host, "0-7")
    await host.run(alloc(task("main", cores=6)))
    assert host.split() == ("0-5", "6-7")


@pytest.mark.parametrize(("usable", "status"), [("1-3", "running"), ("1-2", "failed")])
async def test_a_restart_with_fewer_cpus(machine, autojump_clock, usable, status):
    async with machine.agent():
        await machine.run(alloc(task("main", cores=1)))
        await machine.run(alloc(task("other", cores=2), id="b"))
    machine.store.commit()
    machine.kernel.usable = machine.kernel.online = cpus(usable)
    async with machine.agent():
        await machine.pass_time(10)
        assert (machine.status(), machine.status("b")) == (status, "running")
        assert machine.cpus("b") == {"other": "1-2"}
        assert machine.split() == (usable, "")
        assert len(machine.calls("start")) == 2


async def test_a_move_outlives_a_crash(machine, autojump_clock):
    async with machine.agent():
        await machine.run(alloc(task("main", cores=1)))
        await change_to(machine, "1-3")
    machine.store.staged.clear()
    machine.kernel.usable = machine.kernel.online = cpus("0-3")
    async with machine.agent():
        await machine.pass_time(1)
        assert (machine.cpus(), machine.split()) == ({"main": "1"}, ("1", "0,2-3"))
        assert machine.kernel.cgroups[machine.run_id("main")].reserved == cpus("1")


async def test_a_full_disk_does_not_hold_up_a_move(host, autojump_clock):
    await host.run(alloc(task("main", cores=1)))
    host.store.is_full = True
    await change_to(host, "1-3")
    assert host.split() == ("1", "2-3")


async def test_an_owner_with_no_cgroup_is_moved_by_its_driver(host, autojump_clock):
    pins = []

    async def pin(run, cpus):
        pins.append(str(cpus))

    host.driver.pin = pin
    host.kernel.plan = lambda name, reserved, preferred: TaskCgroup(name=name, reserved=reserved)
    await host.run(alloc(task("main", cores=2)))
    await change_to(host, "1-3")
    assert pins == ["1-2"]


async def test_drift_is_counted_and_told_once_to_its_task_alone(host, autojump_clock):
    await host.run(alloc(task("main", cores=1), task("other")))
    drift = Drift(host.run_id("main"), "its cgroup had cpus 0-3 instead of 0")
    host.kernel.audit = lambda split, tasks, limits: [drift]
    await host.pass_time(2 * AUDIT_EVERY_S + 1)
    assert sum("made from outside" in one for one in messages(host, "main")) == 1
    assert not any("made from outside" in one for one in messages(host, "other"))
    assert host.cores.counts().drifts == 2


async def test_a_repair_that_fails_is_counted(host, autojump_clock):
    def refuse(split, tasks, limits):
        raise CgroupError("cannot write")

    host.kernel.audit = refuse
    await host.cores.audit()
    assert host.cores.counts().failed_repairs == 1


async def test_waits_are_counted(host, autojump_clock):
    await host.run(alloc(task("old", cores=4, stop_for=4)))
    await host.stop()
    await host.run(alloc(task("main", cores=1), id="b"))
    assert (host.cores.counts().waiting, host.cores.counts().waits) == (1, 1)
    await host.pass_time(9)
    assert (host.cores.counts().waiting, host.cores.counts().waited_s) == (0, 4)


async def test_owners_are_told_when_the_level_falls_and_returns(machine, autojump_clock):
    machine.kernel.level = "host"
    async with machine.agent():
        await machine.run(alloc(task("main", cores=1)))
        overlap = Shortfall("host-cpus-overlap", "a sibling overlaps", cost="Cpus are open")
        for level, shortfalls in ("cpuset", (overlap,)), ("host", ()):
            machine.kernel.level, machine.kernel.shortfalls = level, shortfalls
            await machine.pass_time(2 * AUDIT_EVERY_S)
        assert messages(machine, "main")[-2:] == [
            "Isolation level is now cpuset. Cpus are open: a sibling overlaps.",
            "Isolation level is now host.",
        ]


async def test_the_host_level_never_takes_the_machines_last_cpu(host, autojump_clock):
    host.kernel.must_leave_a_cpu = True
    await host.run(alloc(task("main", cores=3)))
    await host.run(alloc(task("main", cores=1), id="b"))
    assert (host.status("b"), host.split()) == ("failed", ("0-2", "3"))
    assert any("the rest of the machine" in one for one in messages(host, "main", "b"))


@given(
    st.lists(st.integers(1, 3), max_size=4),
    st.booleans(),
    st.lists(st.sets(st.integers(0, 15)).map(CpuSet.of), min_size=1, max_size=4),
)
def test_reassigning_never_shares_a_cpu_nor_takes_one_that_is_left(counts, has_shared, machines):
    ledger = Ledger(cpus("0-12"))
    for index, count in enumerate(counts):
        held = CpuAssignment(alloc_id=str(index), label="", cpus={}, has_shared=has_shared)
        held = attrs.evolve(held, cpus={"t": lowest(ledger.split.share, count)})
        ledger = ledger.with_assignment(held)
    for usable in machines:
        before = ledger
        ledger = reassign(before, usable, lowest, lambda cpus: cpus, must_leave_a_cpu=False)
        assignments = list(ledger.assignments.values())
        assert ledger.split.reserve <= usable
        assert sum(len(held.all_cpus) for held in assignments) == len(ledger.split.reserve)
        assert [
            len(held.all_cpus) + held.missing_cpus.get("t", 0) for held in assignments
        ] == counts
        for held in assignments:
            assert before.assignments[held.alloc_id].all_cpus & usable <= held.all_cpus
        if has_shared and usable - before.split.reserve:
            assert ledger.split.share


async def test_a_fight_over_a_cgroup_slows_the_audits_down(autojump_clock):
    times = []

    async def audit():
        times.append(trio.current_time())

    await audit_until_quiet(lambda: len(times) < 10, audit)
    assert times[0] == 0
    assert times[-1] - times[-2] == pytest.approx(LONGEST_PAUSE_S)


def test_after_a_write_the_topology_is_read_again_only_if_other_cpus_are_online(monkeypatch):
    online, readings = cpus("0-3"), []

    def read_topology():
        readings.append(str(online))
        return Topology(cpus=online, cores=())

    monkeypatch.setattr(_machine, "read_topology", read_topology)
    monkeypatch.setattr(_machine, "read_online_cpus", lambda: online)
    monkeypatch.setattr(_machine, "own_cpus", lambda topology: topology.cpus)
    machine = MachineMonitor(
        topology=read_topology(), parents=tuple, allowed=lambda all: all, claim=lambda all: all
    )
    assert (machine.recheck_usable_cpus(), readings) == (online, ["0-3"])
    online = cpus("0-2")
    assert (machine.recheck_usable_cpus(), readings) == (online, ["0-3", "0-2"])


def test_only_writes_to_cpusets_count_even_in_new_cgroups(tmp_path):
    with inotify_simple.INotify() as inotify:
        writes = CpusetWrites(inotify)
        writes.add_tree(tmp_path)
        (tmp_path / "task").mkdir()
        assert not writes.has_changed()
        (tmp_path / "task/memory.events").write_text("max 1")
        assert not writes.has_changed()
        (tmp_path / "task/cpuset.mems").write_text("0")
        assert writes.has_changed()


@pytest.mark.parametrize(
    ("uevent", "counts"),
    [
        (b"offline@/devices/system/cpu/cpu3\0ACTION=offline", True),
        (b"online@/devices/system/memory/memory9\0ACTION=online", True),
        (b"add@/devices/virtual/net/veth0\0ACTION=add", False),
    ],
)
def test_which_uevents_count(uevent, counts):
    assert is_hotplug(uevent) == counts
