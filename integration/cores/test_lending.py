"""Lending, as the kernel shows it. The guest runs this file on every backend."""

import os
import uuid
from pathlib import Path

import attrs
import pytest

from corelet.cgroupslib import NO_CPUS, CgroupError, CpuSet, Split
from integration.cores.test_partitions import LIMITS, cgroups, masks, parent, run  # noqa: F401
from integration.support.agent import wait_until
from integration.support.counter import shells_of
from integration.support.running import IDLE, job, mask_of, task
from tests.support import require

SPIN = "while :; do :; done"
LENDS = 'resources {\ncores = 1\nmemory = 32\n}\nmeta { corelet_lend = "idle" }'
BORROWS = 'resources { memory = 32 }\nmeta { corelet_borrow = "idle" }'


def lend(bench, reserve, lent):
    bench.split = Split(bench.usable - reserve, reserve, lent)
    bench.partitions.apply(bench.split, bench.tasks)


def borrower_in(bench):
    planned = bench.partitions.plan(uuid.uuid4().hex, reserved=NO_CPUS, preferred=NO_CPUS)
    why_not = bench.partitions.prepare_lending(planned, bench.split)
    require(not why_not, why_not)
    bench.tasks.append(borrower := bench.partitions.as_borrower(planned))
    bench.partitions.create(borrower, LIMITS, bench.split)
    return borrower


def idle_file(bench, borrower):
    return bench.file_of(borrower, "cpu.idle").parent.parent / "cpu.idle"


def test_only_a_borrower_has_a_lent_cpu_and_only_while_it_is_lent(cgroups):  # noqa: F811
    borrower, shared = cgroups.spawn(borrower_in(cgroups)), cgroups.spawn(cgroups.create())
    lend(cgroups, cgroups.high, cgroups.high)
    owner = cgroups.spawn(cgroups.create(reserved=cgroups.high))
    assert [masks(one.pid) for one in (borrower, shared, owner)] == [
        {cgroups.usable},
        {cgroups.low},
        {cgroups.high},
    ]
    lend(cgroups, cgroups.high, NO_CPUS)
    assert masks(borrower.pid) == {cgroups.low}


def test_no_owner_is_made_on_a_cpu_that_borrowers_wrongly_have(cgroups):  # noqa: F811
    borrower_in(cgroups)
    lend(cgroups, cgroups.high, cgroups.high)
    cgroups.split = attrs.evolve(cgroups.split, lent=NO_CPUS)
    with pytest.raises(CgroupError, match="to itself"):
        cgroups.create(reserved=cgroups.high)


def test_idle_priority_outlasts_a_reload_a_restart_and_a_write_from_outside(cgroups):  # noqa: F811
    borrower = borrower_in(cgroups)
    process, idle = cgroups.spawn(borrower), idle_file(cgroups, borrower)
    lend(cgroups, cgroups.high, cgroups.high)
    if cgroups.partitions.backend == "systemd":
        run("systemctl", "daemon-reload")
    cgroups.reopen()
    assert cgroups.partitions.existing() == [borrower]
    assert cgroups.partitions.audit(cgroups.split, cgroups.tasks, {borrower.name: LIMITS}) == []
    assert idle.read_text() == "1\n"
    idle.write_text("0")
    [drift] = cgroups.partitions.audit(cgroups.split, cgroups.tasks, {})
    assert "cpu.idle was 0" in drift.description and idle.read_text() == "1\n"
    assert masks(process.pid) == {cgroups.usable}


def test_a_borrower_in_a_former_tree_gets_no_lent_cpu(cgroups):  # noqa: F811
    old = cgroups.spawn(borrower_in(cgroups))
    cgroups.reopen("_new", former_parents=cgroups.partitions.parents)
    new = cgroups.spawn(borrower_in(cgroups))
    lend(cgroups, cgroups.high, cgroups.high)
    assert (masks(old.pid), masks(new.pid)) == ({cgroups.low}, {cgroups.usable})
    assert "earlier parent" in cgroups.partitions.prepare_lending(cgroups.tasks[0], cgroups.split)


def start(agent, name, script, body, driver="raw_exec"):
    name = f"{name}-{uuid.uuid4().hex[:8]}"
    agent.run(job(name, task("t", script, driver=driver, body=body), type="service"))
    return name, wait_until(lambda: shells_of(name))[0]


def messages(agent, name):
    events = agent.allocs(name)[-1]["TaskStates"]["t"]["Events"]
    return "\n".join(event["DisplayMessage"] for event in events)


@pytest.fixture
def every_cpu():
    require(len(cpus := os.sched_getaffinity(0)) > 1, "needs two cpus")
    return cpus


def test_an_agent_lends_through_a_crash_and_stops_for_the_next_owner(agent, every_cpu):
    batch, borrower = start(agent, "batch", IDLE, BORROWS, "exec")
    require("Not borrowing" not in messages(agent, batch), messages(agent, batch))
    _, shared = start(agent, "web", IDLE, "resources { memory = 32 }")
    lender, owner = start(agent, "db", IDLE, LENDS)
    assert "borrow" in Path(f"/proc/{borrower}/cgroup").read_text()
    for _ in "before", "after":
        assert (mask_of(borrower), mask_of(shared)) == (every_cpu, every_cpu - mask_of(owner))
        agent.kill()
        agent.start()
    agent.call("DELETE", f"/v1/job/{lender}")
    agent.wait_alloc(lender, "complete")
    script = f"grep Cpus_allowed_list /proc/{borrower}/status /proc/self/status"
    alloc = agent.run(job("next", task("t", script, body="resources { cores = 1 }")), "complete")
    theirs, mine = (
        set(CpuSet.parse(line.split()[-1])) for line in agent.logs(alloc["ID"], "t").splitlines()
    )
    assert theirs == every_cpu - mine


@pytest.mark.full
def test_an_owner_that_waits_gets_its_cpu_back(agent, every_cpu):
    _, borrower = start(agent, "batch", IDLE, BORROWS)
    lender, owner = start(agent, "db", f"({SPIN}) & {SPIN}", LENDS)
    wait_until(lambda: "Took back the lent cpus" in messages(agent, lender))
    wait_until(lambda: mask_of(borrower) == every_cpu - mask_of(owner))
