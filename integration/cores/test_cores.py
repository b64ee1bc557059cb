"""`corelet cores`, against a real agent."""

import json
import os
import signal
from pathlib import Path

import pytest

from corelet.cgroupslib import CpuSet, read_layout
from integration.cli.test_cli import SMALL, Cli
from integration.support.agent import CORELET, open_agent, read_until, wait_until
from integration.support.running import IDLE, job, task
from integration.support.terminal import on_a_terminal
from tests.support import require

WITH_A_CHILD = f"sleep 600 & echo $!; {IDLE}"


@pytest.fixture(scope="module")
def agent():
    require(len(os.sched_getaffinity(0)) > 1, "one cpu cannot be both reserved and shared")
    with open_agent() as agent:
        first = task("first", "true", body=f'lifecycle {{ hook = "prestart" }}\n{SMALL}')
        owner = task("main", WITH_A_CHILD, body="resources { cores = 1 }")
        agent.alloc_id = agent.run(job("db", first, owner, type="service"))["ID"]
        agent.run(job("web", task("server", IDLE, body=SMALL), type="service"))

        def has_written():
            state = agent.allocs("db")[0]["TaskStates"]["main"]["State"]
            return state == "running" and agent.logs(agent.alloc_id, "main")

        agent.child = int(wait_until(has_written).split()[0])
        [agent.cpu] = os.sched_getaffinity(agent.child)
        yield agent


@pytest.fixture
def cli(agent, tmp_path):
    return Cli(CORELET, agent.address, tmp_path)


def test_the_map_shows_the_cpu_that_the_kernel_gives(agent, cli):
    piped = cli.text("cores")
    assert f"{agent.cpu} A" in piped and "db.g[0]/main" in piped and "web.g[0]/server" in piped
    assert "\x1b" not in piped
    assert "\x1b[" in on_a_terminal(agent, "cores")
    assert "\x1b" not in on_a_terminal(agent, "cores", NO_COLOR="1")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["why"], "Write: why TASK_OR_CPU"),
        (["why", "nobody"], "cannot find 'nobody'"),
        (["--watch", "--verify"], "Keep one"),
    ],
)
def test_mistakes(cli, words, message):
    assert message in cli.text("cores", *words, status=1)


def test_watching_goes_on_until_ctrl_c(agent, cli):
    with cli.started("cores", "--watch", "--json") as process:
        for _ in range(2):
            assert json.loads(process.stdout.readline())["Reserved"]["Cpus"] == str(agent.cpu)
    ours, theirs = os.openpty()
    with open(ours), open(theirs), cli.started("cores", "--watch", stdout=theirs) as process:
        read_until(ours, b"db.g[0]/main")
        process.send_signal(signal.SIGINT)
        read_until(ours, b"\x1b[?1049l")  # The screen is given back.
        assert process.wait() == 130


def test_verify_fails_while_a_process_is_off_its_cpus(agent, cli):
    assert "The kernel agrees" in cli.text("cores", "--verify")
    # Out of the task's cgroup, where no audit will put it right before we look.
    layout = read_layout()
    is_v1 = bool(top := layout.v1_top("cpuset"))
    top = top or layout.v2.top
    lines = Path(f"/proc/{agent.child}/cgroup").read_text().splitlines()
    [home] = [one.split(":")[2] for one in lines if ("cpuset" if is_v1 else "0::") in one]
    (top / "cgroup.procs").write_text(str(agent.child))
    try:
        os.sched_setaffinity(agent.child, os.sched_getaffinity(0))
        mask = CpuSet.of(os.sched_getaffinity(agent.child))
        told = " ".join(cli.text("cores", "--verify", status=2).split())
        assert f"{agent.child} may run on cpus {mask}, but the ledger allows {agent.cpu}." in told
    finally:
        Path(f"{top}{home}/cgroup.procs").write_text(str(agent.child))
    assert {one["Verdict"] for one in agent.get("/v1/corelet/cores/verify")} == {"ok"}


def test_after_a_restart_why_is_the_same(agent, cli):
    before = cli.text("cores", "why", "db/main")
    assert f"owns cpu {agent.cpu}." in before and "Free then" in before
    agent.stop()
    agent.config = "acl { enabled = true }"
    agent.start()
    assert cli.text("cores", "why", "db/main", f"-token={agent.token}") == before
