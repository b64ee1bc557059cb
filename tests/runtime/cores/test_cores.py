"""The rules for cores, through the real actors on the mock clock."""

import attrs
import pytest
import trio

from corelet import hooks
from corelet.cgroupslib import NO_CPUS, CgroupError, CpuSet, Split, TaskCgroup
from corelet.drivers import DriverError
from corelet.model import RestartPolicy
from corelet.runtime.cores import _manager
from corelet.runtime.cores._manager import AUDIT_EVERY_S, WAIT_FOR_CPUS_S
from tests.runtime.harness import SECOND, FakeHost, alloc, task

PATIENT = {"kill_timeout_ns": 9999 * SECOND}


def failure(host, id):
    assert host.status(id) == "failed"
    return next(e.message for e in host.state("main", id).events if e.type == "Setup Failure")


async def test_two_jobs_with_poststart_sidecars_get_four_disjoint_sets(autojump_clock):
    tasks = task("main", cores=4), task("side", "poststart", sidecar=True, cores=4)
    async with FakeHost("0-19").agent() as host:
        await host.run(alloc(*tasks, id="a"))
        await host.run(alloc(*tasks, id="b"), alloc(task("neighbour"), id="c"))
        assert host.cpus("a") == {"main": "0-3", "side": "4-7"}
        assert host.cpus("b") == {"main": "8-11", "side": "12-15"}
        assert host.split() == ("0-15", "16-19")
        await host.stop("a")
        assert host.split() == ("8-15", "0-7,16-19")


async def test_cores_are_held_from_before_prestart_until_after_poststop(host, autojump_clock):
    init, clean = task("init", "prestart", cores=1, run_for=5), task("clean", "poststop", run_for=5)
    await host.run(alloc(init, task("main", cores=2, run_for=5), clean, type="batch"))
    for _ in range(3):
        assert host.split() == ("0-2", "3")
        await host.pass_time(5)
    assert (host.status(), host.split()) == ("complete", ("", "0-3"))


async def test_a_grant_is_durable_before_the_kernel_hears_of_it(host, autojump_clock):
    saved_when_applied = []
    host.kernel.apply = lambda split, tasks: saved_when_applied.append(
        ("grant", "a") in host.store.durable
    )
    await host.run(alloc(task("main", cores=1, prepare_for=9)))
    await host.stop()
    assert saved_when_applied == [True, True]  # And it is deleted only after the release.


async def test_all_cpus_may_be_reserved_and_then_nothing_joins_share(host, autojump_clock):
    await host.run(alloc(task("main", cores=4)))
    await host.run(alloc(task("main"), id="b"))
    assert (host.status(), host.split()) == ("running", ("0-3", ""))
    assert "all 4 cpus are reserved; job-a.g[0] holds cpus 0-3" in failure(host, "b")


async def test_share_keeps_a_cpu_even_for_a_task_that_has_yet_to_run(host, autojump_clock):
    await host.run(alloc(task("main", cores=4), task("clean", "poststop")))
    assert "shared tasks must keep one" in failure(host, "a")
    assert host.calls("start") == []


async def test_a_grant_is_all_or_nothing(host, autojump_clock):
    await host.run(alloc(task("main", cores=2)))
    await host.run(alloc(task("main", cores=1), task("other", cores=2), id="b"))
    assert "cannot reserve 3 of the 4 usable cpus: 2 free" in failure(host, "b")
    assert host.split() == ("0-1", "2-3")


async def test_a_replacement_waits_for_the_cpus_and_holds_nothing_meanwhile(host, autojump_clock):
    old = alloc(task("old", cores=3, stop_for=20, fields=PATIENT))
    await host.run(old)
    await host.run(attrs.evolve(old, desired_status="stop"), alloc(task("main", cores=2), id="b"))
    assert (host.status("b"), host.split()) == ("pending", ("0-2", "3"))
    assert "job-a.g[0] holds cpus 0-2" in host.state("main", "b").events[-1].message
    await host.pass_time(30)
    assert host.calls("destroy", "start")[1:] == [(20, "old"), (20, "main")]


async def test_waiters_are_served_in_order(host, autojump_clock):
    await host.run(alloc(task("old", cores=3, stop_for=20, fields=PATIENT)))
    await host.stop()
    await host.run(alloc(task("big", cores=2), id="b"), seconds=1)
    await host.run(alloc(task("small", cores=1), id="c"), alloc(task("shared"), id="d"), seconds=30)
    assert sorted(host.calls("start")[1:]) == [(1, "shared"), (20, "big"), (20, "small")]


async def test_a_stopping_shared_task_causes_a_wait_and_not_a_refusal(host, autojump_clock):
    await host.run(alloc(task("old", stop_for=4)))
    await host.stop()
    await host.run(alloc(task("main", cores=4), id="b"), seconds=9)
    assert host.calls("start")[-1] == (4, "main")


async def test_a_wait_fails_at_its_deadline_naming_the_holder(host, autojump_clock):
    await host.run(alloc(task("old", cores=4, ignores_stop=True, fields=PATIENT)))
    await host.stop()
    await host.run(alloc(task("main", cores=1), id="b"), seconds=WAIT_FOR_CPUS_S + 1)
    assert "job-a.g[0] holds cpus 0-3" in failure(host, "b")


async def test_a_waiter_that_is_stopped_never_gets_the_cpus(host, autojump_clock):
    await host.run(alloc(task("old", cores=4, stop_for=4)))
    await host.stop()
    await host.run(alloc(task("main", cores=1), task("clean", "poststop"), id="b"))
    await host.stop("b", seconds=9)
    assert (host.status("b"), host.split(), len(host.calls("start"))) == (
        "complete",
        ("", "0-3"),
        1,
    )


async def test_a_grant_that_the_kernel_refuses_is_undone(host, autojump_clock):
    host.kernel.refuses = True
    await host.run(alloc(task("main", cores=1)))
    host.store.commit()
    assert "cannot write cpuset.cpus" in failure(host, "a")
    assert not host.cores.statistics().assignments and ("grant", "a") not in host.store.durable


async def test_a_grant_that_cannot_be_saved_is_refused(host, autojump_clock):
    host.store.is_full = True
    await host.run(alloc(task("main", cores=1)))
    assert "the disk is full" in failure(host, "a")
    assert host.split() == ("", "0-3")


async def test_cores_stay_held_until_the_driver_confirms_destroy(host, autojump_clock):
    async def refuse(run):
        raise DriverError("the engine is away")

    await host.run(alloc(task("main", cores=2)))
    host.driver.destroy = refuse
    await host.stop(seconds=100)
    assert (host.status(), host.split()) == ("failed", ("0-1", "2-3"))
    del host.driver.destroy
    await host.pass_time(100)
    assert host.split() == ("", "0-3")


async def test_cores_stay_held_until_the_cgroup_is_empty(host, autojump_clock):
    await host.run(alloc(task("main", cores=2)))
    host.kernel.squatters = set(host.kernel.cgroups)
    await host.stop(seconds=100)
    assert host.split() == ("0-1", "2-3")
    host.kernel.squatters = set()
    await host.pass_time(100)
    assert host.split() == ("", "0-3")


async def test_a_populated_cgroup_with_no_record_keeps_its_cpus(machine, autojump_clock):
    machine.kernel.cgroups["lost"] = TaskCgroup(name="lost", reserved=CpuSet.parse("0-1"))
    machine.kernel.cgroups["empty"] = TaskCgroup(name="empty", reserved=CpuSet.parse("2"))
    machine.kernel.squatters = {"lost"}
    async with machine.agent():
        await machine.run(alloc(task("main", cores=1)))
        assert (machine.cpus(), machine.split()) == ({"main": "2"}, ("0-2", "3"))
        machine.kernel.squatters = set()
        await machine.pass_time(AUDIT_EVERY_S)
        assert machine.split() == ("2", "0-1,3")


async def test_after_a_reboot_nothing_starts_until_the_kernel_has_the_grants(
    machine, autojump_clock
):
    restart = RestartPolicy(attempts=5, delay_ns=SECOND)
    owner, shared = task("main", cores=1, restart=restart), task("main", restart=restart)
    async with machine.agent():
        await machine.run(alloc(owner), alloc(shared, id="b"))
        machine.store.commit()
    machine.boot_id, machine.kernel.cgroups = "second boot", {}
    machine.world.processes.clear()
    machine.kernel.split, machine.kernel.refuses = Split(machine.kernel.usable, NO_CPUS), True
    async with machine.agent():
        await machine.pass_time(0.5)
        assert not machine.world.processes
        for id in "ab":
            assert any("cannot write" in one.message for one in machine.state("main", id).events)
        machine.kernel.refuses = False
        await machine.pass_time(2)
        assert len(machine.world.processes) == 2 and machine.split() == ("0", "1-3")


async def test_the_audit_repairs_drift(host, autojump_clock):
    await host.run(alloc(task("main", cores=1)))
    host.kernel.split = Split(host.kernel.usable, NO_CPUS)
    await host.pass_time(AUDIT_EVERY_S)
    assert host.split() == ("0", "1-3")


async def test_with_no_cgroup_an_owner_waits_for_a_neighbour_that_is_starting(host, autojump_clock):
    pins = []

    async def pin(run, cpus):
        await trio.sleep(1)
        pins.append((trio.current_time(), str(cpus)))

    host.driver.pin = pin
    host.kernel.plan = lambda name, reserved, preferred: TaskCgroup(name=name, reserved=reserved)
    await host.run(alloc(task("neighbour", start_for=5)), seconds=1)
    await host.run(alloc(task("owner", cores=1), id="b"), seconds=9)
    assert (pins, host.calls("start")[-1]) == ([(6, "1-3")], (6, "owner"))
    await host.stop("b", seconds=9)
    assert pins[-1] == (11, "0-3")


async def test_a_stop_while_a_cgroup_is_being_chosen_leaves_no_cpu_held(host, autojump_clock):
    class HoldsUpTheActor(hooks.TaskHook):
        async def prestart(self, setup):
            host.cores._calls.post(trio.sleep, 5)
            return setup

    host.context.task_hooks.append(HoldsUpTheActor())
    await host.run(alloc(task("main", cores=1)), seconds=1)
    await host.stop(seconds=10)
    assert (host.status(), host.split(), host.cores.run_cgroups()) == ("complete", ("", "0-3"), [])


async def test_a_cgroup_that_cannot_be_read_costs_no_exit_code(host, autojump_clock):
    def refuse(task):
        raise CgroupError("cannot read memory.events: Too many open files")

    host.kernel.oom_kills = refuse
    await host.run(alloc(task("main", run_for=1, exit_codes=[7])), seconds=2)
    assert host.state("main").events[3].details["exit_code"] == "7"


async def test_only_a_process_that_seems_out_of_place_waits_for_the_actor(
    host, autojump_clock, monkeypatch
):
    await host.run(alloc(task("main")))
    (run,) = host.cores.run_cgroups()
    answers = [None, "during a change", None, "during a change", "for good"]
    monkeypatch.setattr(_manager, "find_escape", lambda *arguments: answers.pop(0))
    host.cores._calls.post(trio.sleep, 9)
    began = trio.current_time()
    assert (await host.cores.find_escape(run.cgroup, 1), trio.current_time() - began) == (None, 0)
    assert await host.cores.find_escape(run.cgroup, 1) is None
    assert trio.current_time() - began == pytest.approx(9)
    assert await host.cores.find_escape(run.cgroup, 1) == "for good"
