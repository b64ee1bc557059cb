"""A storm that finds nothing means something only if each of its checks can fail."""

import contextlib
import os
import subprocess
import sys
import uuid

import attrs
import pytest

from integration.chaos.churn import Churn
from integration.chaos.jobs import Event, Kill, Outcome, Plan, judge
from integration.chaos.leftovers import count_descriptors, find_leftovers
from integration.chaos.observer import CORES, MARK, Judge, Reading, observing, read_process
from integration.support.agent import open_agent, wait_until
from tests.support import require

OWNER = Reading("owner", 1, frozenset({0}), 1, frozenset({0}))
ASIDE = Reading("other", 2, frozenset({1}), 0, frozenset())
WIDE = ASIDE._replace(mask=frozenset({0, 1}))
HEIR = OWNER._replace(task="heir", thread=3)
NEXT_RUN = ASIDE._replace(thread=4, run="next")
LENDER = OWNER._replace(run="/p/reserve/a", slot="a", joins_lending=True)
BORROWER = WIDE._replace(run="/p/borrow/b", slot="b", joins_lending=True)
UNWILLING = LENDER._replace(joins_lending=False)
SMALL = OWNER._replace(most_cores=2)
GROWN = SMALL._replace(mask=WIDE.mask)


def kinds(findings):
    return sorted({finding.partition(":")[0] for finding in findings})


@pytest.mark.parametrize(
    ("readings", "found"),
    [
        pytest.param([OWNER, ASIDE, OWNER], [], id="apart"),
        pytest.param([WIDE, OWNER, ASIDE, OWNER], [], id="granted in mid-sweep"),
        pytest.param([OWNER, ASIDE, OWNER, WIDE, WIDE], [], id="released in mid-sweep"),
        pytest.param([OWNER, OWNER, HEIR, HEIR], [], id="handed on in mid-sweep"),
        pytest.param([OWNER, ASIDE, WIDE, ASIDE, OWNER], ["overlap"], id="for one reading"),
        pytest.param([OWNER, HEIR, OWNER], ["overlap"], id="two owners"),
        pytest.param([OWNER._replace(mask=WIDE.mask)], ["astray"], id="a wide owner"),
        pytest.param([OWNER._replace(cores=2)], ["astray"], id="too few cpus"),
        pytest.param([LENDER, BORROWER, LENDER], [], id="lent"),
        pytest.param([UNWILLING, BORROWER, UNWILLING], ["overlap"], id="not lent"),
        pytest.param([LENDER, WIDE, LENDER], ["overlap"], id="not a borrower"),
        pytest.param(
            [LENDER, BORROWER._replace(run="/q/borrow/b"), LENDER], ["overlap"], id="another tree"
        ),
        pytest.param([SMALL, ASIDE, GROWN, GROWN, ASIDE, SMALL], [], id="resized in mid-sweep"),
        pytest.param([GROWN, ASIDE, GROWN], ["overlap"], id="grown onto a neighbour"),
        pytest.param([GROWN._replace(most_cores=1)], ["astray"], id="grown too far"),
        pytest.param([ASIDE, ASIDE, NEXT_RUN, NEXT_RUN], [], id="restarted in mid-sweep"),
        pytest.param([ASIDE, NEXT_RUN, ASIDE], ["doubled task"], id="two runs at once"),
    ],
)
def test_readings_that_are_not_of_one_instant(readings, found):
    observer = Judge()
    for reading in readings:
        observer.see(reading)
    assert kinds(observer.findings) == found


@contextlib.contextmanager
def pretend_task(mark, name, cpus, *, owns="", thread_on=None):
    script = f"""
import os, sys, threading
os.sched_setaffinity(0, {cpus})
def stray():
    os.sched_setaffinity(0, {thread_on or cpus})
    print(flush=True)
    sys.stdin.read()
threading.Thread(target=stray).start()
"""
    env = {MARK: mark, CORES: str(int(bool(owns))), "NOMAD_CPU_CORES": owns}
    env |= {"NOMAD_JOB_ID": name, "NOMAD_ALLOC_ID": "a", "NOMAD_ALLOC_INDEX": "0"}
    env |= {"NOMAD_TASK_NAME": "t"}
    with subprocess.Popen(
        [sys.executable, "-S", "-c", script],
        env=env,
        preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        yield process


@pytest.mark.parametrize("is_astray", [False, True])
def test_the_observer_finds_one_thread_on_an_owners_cpu(is_astray):
    require(len(os.sched_getaffinity(0)) > 1, "an owner and its neighbour need two cpus")
    mark, (mine, theirs, *_) = uuid.uuid4().hex, os.sched_getaffinity(0)
    with contextlib.ExitStack() as tasks, observing(mark) as seen:
        tasks.enter_context(pretend_task(mark, "owner", {mine}, owns=str(mine)))
        thread_on = {mine if is_astray else theirs}
        tasks.enter_context(pretend_task(mark, "other", {theirs}, thread_on=thread_on))
    assert kinds(seen["findings"]) == ["overlap"] * is_astray
    assert seen["comparisons"]


def test_a_zombie_keeps_a_mask_and_is_not_counted():
    mark = uuid.uuid4().hex
    with pretend_task(mark, "task", os.sched_getaffinity(0)) as process:
        assert len(list(read_process(process.pid, mark))) == 2
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert os.sched_getaffinity(process.pid)
        assert list(read_process(process.pid, mark)) == []


PLAN = Plan(name="j", driver="docker", cores=1, ending="exits", ticks=1, exit_code=5)
LINES = ["10.0 begin", "15.0 1", "20.0 end"]
STARTED = Event("Started", 10)
SOUND = Outcome(
    allocations=1,
    events=[STARTED, Event("Terminated", 30, exit_code=5)],
    log=LINES,
    witness=LINES,
    edges=["theirs 1", "mine 0"],
)
GAP = {"log": LINES[::2]}
IN_DOUBT = "Exit status unknown: Docker gives 0, as it also does for a code that it lost in a crash"
UNKNOWN = {"events": [STARTED, Event("Terminated", 30, IN_DOUBT, -1)]}
MADE_UP = {"events": [STARTED, Event("Terminated", 30, "Exit Code: 0, lost in a crash", 0)]}
CUT = {
    "events": [
        Event("Task Setup", 5),
        Event("Driver Failure", 9, "cannot start the container: the Docker Engine ..."),
    ],
    "log": [],
    "witness": [],
}
CUT_AND_STOPPED = CUT | {
    "events": [CUT["events"][0], Event("Killing", 8), CUT["events"][1], Event("Killed", 10)]
}


def killed(at_s, *victims):
    return [Kill(victim, at_s, at_s + 1) for victim in victims]


@pytest.mark.parametrize(
    ("changes", "kills", "found"),
    [
        ({}, [], []),
        ({"allocations": 2}, [], ["doubled task"]),
        ({"witness": ["1.0 begin", *LINES], "log": ["1.0 begin", *LINES]}, [], ["doubled task"]),
        ({"witness": LINES[:2], "log": LINES[:2]}, [], ["lost task"]),
        ({"events": [STARTED]}, [], ["lost exit code"]),
        (UNKNOWN, killed(18, "agent") + killed(22, "engine"), []),
        (UNKNOWN, killed(18, "agent") + killed(26, "engine"), ["lost exit code"]),
        (UNKNOWN, killed(18, "agent") + killed(24, "agent") + killed(28, "engine"), []),
        (UNKNOWN, killed(18, "agent"), ["lost exit code"]),
        (
            {"events": [Event("Terminated", 30, exit_code=-1)]},
            killed(20, "engine"),
            ["lost exit code"],
        ),
        ({"log": [*LINES, LINES[-1]]}, [], ["garbled log"]),
        ({"log": LINES[::-1]}, [], ["garbled log"]),
        ({"edges": ["theirs 0-1", "theirs 1", "mine 0"]}, [], ["overlap"]),
        (GAP, killed(15, "engine"), []),
        (GAP, killed(18, "engine"), ["lost line"]),
        (GAP, killed(15, "agent", "keeper"), ["lost line"]),
        (UNKNOWN, killed(20, "engine"), []),
        (UNKNOWN, killed(15, "engine"), ["lost exit code"]),
        (UNKNOWN, killed(20, "agent") + killed(25, "engine"), []),
        (UNKNOWN, killed(25, "engine"), ["lost exit code"]),
        (UNKNOWN, killed(20, "agent") + killed(35, "engine"), ["lost exit code"]),
        (MADE_UP, killed(20, "engine"), ["lost exit code"]),
        (CUT, killed(7, "engine"), []),
        (CUT, killed(4, "engine"), ["lost task"]),
        (CUT, killed(7, "agent"), ["lost task"]),
        (CUT_AND_STOPPED | {"witness": ["6.5 begin", "9.5 1"]}, killed(7, "engine"), []),
        (CUT_AND_STOPPED | {"witness": ["6.5 begin", "11 1"]}, killed(7, "engine"), ["lost line"]),
    ],
)
def test_a_loss_is_found_unless_a_kill_that_the_docs_name_explains_it(changes, kills, found):
    findings, _ = judge(PLAN, attrs.evolve(SOUND, **changes), kills)
    assert kinds(findings) == found


def test_an_unknown_status_is_no_excuse_for_a_restart_that_never_came():
    plan, outcome = attrs.evolve(PLAN, ending="restarts once"), attrs.evolve(SOUND, **UNKNOWN)
    assert kinds(judge(plan, outcome, killed(20, "engine"))[0]) == ["lost task"]


@pytest.mark.parametrize(
    ("log", "kills", "found"),
    [
        (LINES[:2], killed(20, "agent", "keeper"), []),
        (LINES[:2], killed(20, "keeper", "engine"), ["lost line"]),
        (LINES[::2], killed(15, "agent", "keeper"), ["lost line"]),
    ],
)
def test_a_process_may_lose_only_its_last_lines_and_only_to_both(log, kills, found):
    findings, _ = judge(attrs.evolve(PLAN, driver="exec"), attrs.evolve(SOUND, log=log), kills)
    assert kinds(findings) == found


@pytest.mark.full
def test_all_that_a_running_task_has_would_be_found_left_over(docker_engine):
    with open_agent(docker_host=docker_engine.host) as agent:
        churn, when_new = Churn(agent, uuid.uuid4().hex, 0.05), count_descriptors(agent)
        plan = attrs.evolve(PLAN, cores=0, ending="is stopped")

        def find():
            return kinds(find_leftovers(agent, docker_engine, churn.mark, when_new))

        agent.wait_driver("docker")
        churn.submit(plan)
        churn.wait_begun(plan)
        left = ["cgroup", "container", "descriptor", "file", "mount", "process"]
        assert find() == [f"leftover {kind}" for kind in left]
        churn.finish(plan)
        wait_until(lambda: not find(), "nothing to be left")
        assert churn.verdicts([]) == ([], {})
