import pytest
import trio

from corelet.cgroupslib import CpuSet, RunQueueTimes, allowed_cpus
from corelet.runtime.cores._lender_watch import is_held_up
from tests.runtime.harness import FakeHost, alloc, task

LENDS, BORROWS = {"meta": {"corelet_lend": "idle"}}, {"meta": {"corelet_borrow": "idle"}}
LENDER = alloc(task("db", cores=1, fields=LENDS))
BORROWER = alloc(task("batch", fields=BORROWS), id="b")


def cpus_of(host, name, id):
    return str(allowed_cpus(host.kernel.cgroups[host.run_id(name, id)], host.kernel.split))


def lent(host):
    return str(host.kernel.split.lent)


def waiting(part_of_the_time, mean_ms):
    def totals():
        wait_ns = int(trio.current_time() * part_of_the_time * 1e9)
        return RunQueueTimes(wait_ns=wait_ns, timeslices=int(wait_ns / mean_ms / 1e6))

    return totals


async def test_it_takes_the_consent_of_both_sides(autojump_clock):
    async with FakeHost().agent() as host:
        others = alloc(task("closed", cores=1), task("web"), id="c")
        await host.run(LENDER, BORROWER)
        await host.run(others)
        assert (cpus_of(host, "batch", "b"), cpus_of(host, "web", "c")) == ("0,2-3", "2-3")
        assert "Lending the idle time of cpus 0" in host.messages("db")
        assert "idle priority" in host.messages("batch", "b")


async def test_a_groups_keys_go_to_the_tasks_that_they_fit_and_a_task_may_opt_out(autojump_clock):
    meta = LENDS["meta"] | BORROWS["meta"]
    closed = task("closed", cores=1, fields={"meta": {"corelet_lend": "none"}})
    async with FakeHost().agent() as host:
        await host.run(alloc(task("db", cores=1), closed, task("batch"), meta=meta))
        assert cpus_of(host, "batch", "a") == "0,2-3"


async def test_lending_ends_before_the_next_owner_starts(autojump_clock):
    async with FakeHost().agent() as host:
        await host.run(LENDER, BORROWER)
        await host.stop(seconds=10)
        await host.run(alloc(task("next", cores=1), id="c"))
        assert host.cpus("c") == {"next": "0"} and cpus_of(host, "batch", "b") == "1-3"


async def test_no_owner_starts_while_the_kernel_refuses_to_end_lending(autojump_clock):
    async with FakeHost().agent() as host:
        await host.run(LENDER, BORROWER)
        host.kernel.refuses = True
        await host.stop(seconds=10)
        await host.run(alloc(task("next", cores=1), id="c"))
        assert host.status("c") == "failed"


async def test_a_cpu_is_not_lent_beside_an_owner_that_does_not_lend(autojump_clock):
    host = FakeHost()
    host.kernel.physical_cores = (CpuSet.parse("0-1"), CpuSet.parse("2-3"))
    async with host.agent():
        await host.run(LENDER, BORROWER)
        await host.run(alloc(task("sibling", cores=1), id="c"))
        assert lent(host) == "" and "Not lending cpus 0: each shares" in host.messages("db")
        await host.stop("c", seconds=10)
        assert lent(host) == "0"


async def test_where_the_host_cannot_lend_both_sides_run_and_are_told_why(autojump_clock):
    host = FakeHost()
    host.kernel.why_no_lending = "the kernel is too old"
    async with host.agent():
        await host.run(LENDER, BORROWER)
        assert (host.status(), host.status("b"), lent(host)) == ("running", "running", "")
        assert "Not lending cpus: the kernel is too old" in host.messages("db")
        assert "any shared task: the kernel is too old" in host.messages("batch", "b")


async def test_a_new_agent_goes_on_lending_with_no_new_event(autojump_clock):
    async with FakeHost().agent() as host:
        await host.run(LENDER, BORROWER)
        events = host.events("db")
        host.store.commit()
    async with host.agent():
        assert lent(host) == "0"
        await host.pass_time(60)
        assert lent(host) == "0" and host.events("db") == events


async def test_an_owner_that_is_held_up_gets_its_cpus_back_for_longer_each_time(autojump_clock):
    async with FakeHost().agent() as host:
        host.kernel.waits = waiting(0.2, mean_ms=2)
        await host.run(LENDER, BORROWER, seconds=2.5)
        assert lent(host) == "0"
        await host.pass_time(1)
        assert lent(host) == "" and "for 1 min: the task waited 2.00 ms" in host.messages("db")
        so_far = host.kernel.total
        host.kernel.waits = lambda: so_far  # So the borrower was to blame.
        await host.pass_time(60)
        assert lent(host) == "0"
        host.kernel.waits = waiting(0.2, mean_ms=2)
        await host.pass_time(5)
        assert "for 2 min" in host.messages("db") and host.cores.counts().reclaims == 2


async def test_an_owner_that_waits_for_its_own_threads_goes_on_lending(autojump_clock):
    async with FakeHost().agent() as host:
        host.kernel.waits = waiting(0.2, mean_ms=2)
        await host.run(LENDER, BORROWER, seconds=600)
        assert lent(host) == "0" and host.cores.counts().reclaims == 1


async def test_nothing_is_read_while_nobody_borrows(autojump_clock):
    async with FakeHost().agent() as host:
        await host.run(LENDER, seconds=100)
        assert host.kernel.wait_readings == 0
        await host.run(BORROWER, seconds=10)
        await host.stop("b", seconds=10)
        assert (readings := host.kernel.wait_readings) >= 10
        await host.pass_time(100)
        assert host.kernel.wait_readings == readings


@pytest.mark.parametrize(
    ("wait_ms", "timeslices", "verdict"),
    [(50, 10_000, False), (4, 1, False), (20, 10, True), (0, 0, False)],
)
def test_only_waits_that_are_both_long_and_many_count(wait_ms, timeslices, verdict):
    times = RunQueueTimes(wait_ns=wait_ms * 10**6, timeslices=timeslices)
    assert is_held_up(times, 1.0, 0) is verdict
