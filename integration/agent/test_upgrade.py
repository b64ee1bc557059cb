"""An earlier release runs tasks of every kind, and this one takes them over as they are."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from integration.jobs.test_bridge import (  # noqa: F401 - `engine` and `world` are fixtures.
    CONFIG,
    DRIVERS,
    HOST,
    assert_nothing_left,
    bridged,
    engine,
    greeter,
    greeting,
    ports_of,
    wait_started,
    world,
)
from integration.support.agent import CORELET, has_ended, open_agent, wait_until
from integration.support.counter import CLEAN_START, ONE_CORE, Counter, shells_of, stat_of
from integration.support.releases import FORMAT_1, open_release, runs_tasks_of_format_1
from integration.support.running import IDLE, PATIENCE_S, job, mask_of, pids_of, task
from tests.support import require


@pytest.fixture(scope="module")
def release():
    with open_release(FORMAT_1) as through:
        yield through


def start_bridged(agent):
    network = "".join(f'port "{name}" {{ to = {8080 + i} }}\n' for i, name in enumerate(DRIVERS))
    tasks = [greeter(driver, driver) for driver in DRIVERS]
    alloc = wait_started(agent, bridged("mix", *tasks, network=network, type="service"))
    check_greetings(alloc)
    return alloc


def check_greetings(alloc):
    for name, port in ports_of(alloc).items():
        wait_until(lambda n=name, p=port: greeting(HOST, p) == n, f"{name} to answer")


def start_rendered(agent):
    """A task whose environment comes from a variable, and which restarts if that changes."""
    name = f"rendered-{uuid.uuid4().hex[:8]}"
    agent.call("PUT", f"/v1/var/nomad/jobs/{name}", {"Items": {"word": "old-secret"}})
    data = f'WORD={{{{ (nomadVar "nomad/jobs/{name}").word }}}}'
    template = f"""template {{
      data        = {json.dumps(data)}
      destination = "secrets/env"
      env         = true
    }}"""
    return agent.run(job(name, task("main", IDLE, driver="exec", body=template), type="service"))


def run_in(agent, alloc_id, task_name, script):
    command = ["alloc", "exec", "-i=false", f"-task={task_name}", alloc_id]
    return subprocess.check_output(
        [*CORELET, *command, "/bin/busybox", "sh", "-c", script],
        env={"NOMAD_ADDR": agent.address},
        text=True,
        timeout=PATIENCE_S,
    )


def tasks_of(alloc):
    """The first process of each task."""
    return wait_until(lambda: sorted(shells_of(alloc["JobID"])))


def events_of(agent, alloc):
    states = agent.get(f"/v1/allocation/{alloc['ID']}")["TaskStates"]
    return {
        name: [event["Type"] for event in state["Events"] if event["Type"] != "Driver"]
        for name, state in states.items()
    }


@runs_tasks_of_format_1
@pytest.mark.timeout(600)
def test_running_tasks_of_the_last_release_are_adopted_with_no_restart(release, engine):  # noqa: F811
    require(len(os.sched_getaffinity(0)) >= 2, "reserving a core beside a shared task takes two")

    def containers():
        return {one["Id"] for one in engine.client.containers(all=True)}

    with open_agent(start=False, config=CONFIG, docker_host=engine.host) as agent:
        agent.start(through=release)
        (keeper,) = agent.helpers("keeper")
        old_code = release[1].removeprefix("--chdir=")
        assert old_code in Path(f"/proc/{keeper}/cmdline").read_text()
        pinned = Counter.start(agent, "exec", ONE_CORE)
        counters = [pinned, *(Counter.start(agent, driver) for driver in DRIVERS)]
        mixed, rendered = start_bridged(agent), start_rendered(agent)
        pids, old_containers = [tasks_of(mixed), tasks_of(rendered)], containers()
        assert len(pids[0]) == len(DRIVERS)
        assert len(old_containers) >= 2
        assert agent.stop() == 0
        old_log = agent.log

        for _ in range(2):  # The second start reads what the first has converted.
            if agent.is_running:
                agent.kill()
            agent.start()
            for counter in counters:
                counter.check_undisturbed()
            check_greetings(mixed)
            assert [tasks_of(mixed), tasks_of(rendered)] == pids
            assert containers() == old_containers
        (keeper,) = agent.helpers("keeper")  # Whether it is the old one or has taken its place.
        for driver in DRIVERS:
            assert run_in(agent, mixed["ID"], driver, "echo $NOMAD_TASK_NAME") == f"{driver}\n"
        assert run_in(agent, rendered["ID"], "main", "echo $WORD") == "old-secret\n"
        assert events_of(agent, mixed) == dict.fromkeys(DRIVERS, CLEAN_START)
        assert events_of(agent, rendered) == {"main": CLEAN_START}

        # New tasks start through that keeper, and keep off the old owner's core.
        newcomers = [Counter.start(agent, driver) for driver in DRIVERS]
        assert int(stat_of(newcomers[0].pid)[1]) == keeper
        assert all(pinned.cpus.isdisjoint(mask_of(one.pid)) for one in newcomers)
        start_bridged(agent)

        for alloc, before in zip((mixed, rendered), pids, strict=True):
            agent.call("PUT", f"/v1/client/allocation/{alloc['ID']}/restart", {})
            wait_until(lambda b=before: all(map(has_ended, b)), "the old runs to end")
            wait_until(lambda a=alloc, b=before: len(tasks_of(a)) == len(b), "the new runs")
        check_greetings(mixed)

        for counter in *counters[1:], *newcomers:
            counter.end()
            counter.check_end()  # Its exit code, and every line of its log.
        agent.call("DELETE", f"/v1/job/{pinned.job_id}")
        wait_until(lambda: not pids_of(pinned.job_id), "the owner to stop")
        assert len(Counter.start(agent, "exec", ONE_CORE).cpus) == 1

        assert agent.helpers("keeper") == [keeper]
        agent.purge()
        assert_nothing_left(engine, agent.home)
        assert "[ERROR]" not in agent.log.removeprefix(old_log)
