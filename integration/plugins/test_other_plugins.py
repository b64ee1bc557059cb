"""Plugins that put their tasks elsewhere than podman does, or that misbehave."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from integration.plugins.test_podman import (
    ALL,
    CORE,
    ONCE,
    corelet,
    events,
    first_pid,
    named,
    the_end,
)
from integration.support.agent import has_ended, open_agent, wait_until
from integration.support.running import IDLE, MY_CPUS, job, mask_of, parse_cpus, pids_of, task
from tests.support import REPOSITORY, require

pytestmark = pytest.mark.full


def install(folder, name, command):
    (path := folder / name).write_text(f'#!/bin/sh\ncd {REPOSITORY}; exec {command} "$@"\n')
    path.chmod(0o755)


@pytest.fixture
def plugin_dir(tmp_path):
    require(len(ALL) >= 2, "needs two cpus")
    install(tmp_path, "nomad-driver-x", f"{sys.executable} -m integration.plugins.fake_plugin")
    return tmp_path


@pytest.fixture
def agent(plugin_dir, request):
    args = json.dumps(getattr(request, "param", []))
    config = f'plugin_dir = "{plugin_dir}"\nplugin "nomad-driver-x" {{ args = {args} }}'
    with open_agent(config=config) as running:
        running.wait_driver("fake")
        yield running
        running.purge()


def fake_job(name, script, place, *, more="", body=""):
    text = json.dumps(script).replace("${", "$${")
    config = f'config {{\nscript = {text}\nplace = "{place}"\n{more}\n}}'
    return job(named(name), f'task "t" {{\ndriver = "fake"\n{config}\n{body}\n}}', group=ONCE)


def owner_job():
    return job(named("owner"), task("t", f"echo {MY_CPUS}; {IDLE}", body=CORE), group=ONCE)


def messages(agent, alloc):
    return "\n".join(event["DisplayMessage"] for event in events(agent, alloc))


def plugin_pid(agent):
    record = json.loads((agent.data_dir / "corelet/drivers/fake/plugin.json").read_text())
    return record["process"]["id"]["pid"]


def test_a_driver_is_at_affinity_until_a_start_shows_that_it_uses_our_cgroup(agent):
    attributes = agent.node()["Attributes"]
    assert (attributes["driver.fake.isolation"], attributes["driver.fake.ok"]) == (
        "affinity",
        "true",
    )
    assert attributes["kernel.name"] == "linux"
    alloc = agent.run(fake_job("in", f"echo {MY_CPUS}; {IDLE}", "inside", body=CORE))
    assert len(parse_cpus(wait_until(lambda: agent.logs(alloc["ID"], "t")))) == 1
    assert "Isolation level cpuset" in messages(agent, alloc)
    wait_until(lambda: "driver.fake.isolation" not in agent.node()["Attributes"], "the level")

    strict = 'meta { corelet_isolation = "cpuset" }'
    loose = agent.run(fake_job("strict", IDLE, "loose", body=strict), "failed")
    assert "it would get affinity" in messages(agent, loose)
    assert not pids_of(loose["JobID"])


def test_a_task_with_no_cgroup_of_its_own_is_pinned(agent):
    alloc = agent.run(fake_job("loose", IDLE, "loose"))
    pid = first_pid(alloc)
    assert "level affinity, as its driver gives a task no cpuset" in messages(agent, alloc)
    owner = agent.run(owner_job())
    assert mask_of(pid) == ALL - mask_of(first_pid(owner))
    agent.call("DELETE", f"/v1/job/{owner['JobID']}")
    wait_until(lambda: mask_of(pid) == ALL, "the released cpu")


def test_a_task_that_cannot_be_found_fails_a_later_owner_of_its_cpus(agent):
    hidden = agent.run(fake_job("hidden", IDLE, "hidden"))
    usage = agent.get(f"/v1/client/allocation/{hidden['ID']}/stats")["ResourceUsage"]
    assert usage["MemoryStats"]["RSS"] == 12345, "only its plugin can measure it"
    agent.kill()
    agent.start()
    owner = agent.run(owner_job(), "failed")
    assert f"task t of {hidden['Name']} was started on them" in messages(agent, owner)
    assert not pids_of(owner["JobID"])


def test_an_owner_waits_for_a_shared_start_in_flight(agent, tmp_path):
    gate = tmp_path / "gate"
    agent.submit(fake_job("slow", IDLE, "loose", more=f'gate = "{gate}"'))
    wait_until(Path(f"{gate}.waiting").exists, "the start")
    owner_id = agent.submit(owner_job())
    wait_until(
        lambda: "is being started on cpus" in json.dumps(agent.allocs(owner_id)), "its event"
    )
    assert not pids_of(owner_id)
    gate.touch()
    owner = agent.wait_alloc(owner_id)
    assert mask_of(pids_of(named("slow"))[0]) == ALL - mask_of(first_pid(owner))


@pytest.mark.parametrize("ends_in_time", [True, False])
def test_a_start_in_flight_as_the_agent_dies_is_adopted_or_called_off(
    agent, tmp_path, ends_in_time
):
    gate, plugin = tmp_path / "gate", plugin_pid(agent)
    job_id = agent.submit(fake_job("cut", IDLE, "loose", more=f'gate = "{gate}"'))
    wait_until(Path(f"{gate}.waiting").exists, "the start")
    agent.kill()
    if ends_in_time:
        gate.touch()
        pid = wait_until(lambda: pids_of(job_id))[0]
    agent.start()
    alloc = agent.wait_alloc(job_id, "running" if ends_in_time else "failed")
    assert has_ended(plugin) != ends_in_time
    if ends_in_time:
        assert first_pid(alloc) == pid
    else:
        assert "ended while the task was starting" in messages(agent, alloc)


def test_an_end_that_is_reported_too_soon_is_unknown_and_not_zero(agent):
    alloc = agent.run(fake_job("lie", "sleep 6; exit 3", "loose", more="lies = true"), "failed")
    assert the_end(agent, alloc)["DisplayMessage"].startswith("Exit status unknown")


@pytest.mark.parametrize("agent", [["deaf"]], indirect=True)
def test_a_plugin_with_neither_signals_nor_streaming_commands(agent):
    alloc = agent.run(
        fake_job("deaf", "trap 'exit 5' INT; echo up; while :; do sleep 0.1; done", "loose")
    )
    wait_until(lambda: agent.logs(alloc["ID"], "t"))
    done = corelet(agent, "alloc", "exec", alloc["ID"], "sh", "-c", "exit 4")
    assert (done.returncode, done.stdout) == (4, "whole")
    agent.call("DELETE", f"/v1/job/{alloc['JobID']}")
    assert the_end(agent, alloc)["Details"]["exit_code"] == "5"


def test_a_plugin_that_hangs_is_replaced_and_harms_no_other_task(agent):
    alloc, plugin = agent.run(fake_job("kept", IDLE, "loose")), plugin_pid(agent)
    pid = first_pid(alloc)
    os.kill(plugin, signal.SIGSTOP)
    owner = agent.run(owner_job())
    assert mask_of(pid) == ALL - mask_of(first_pid(owner))
    agent.wait_log("did not answer for 30s")
    wait_until(lambda: plugin_pid(agent) != plugin, "a new plugin")
    assert has_ended(plugin) and not has_ended(pid)
    agent.call("DELETE", f"/v1/job/{alloc['JobID']}")
    assert the_end(agent, alloc)["DisplayMessage"].startswith("Exit status unknown")


def test_what_is_not_a_driver_is_refused_by_name_and_the_agent_starts(plugin_dir):
    require(shutil.which("nomad"), "no nomad: `make test` installs it")
    install(plugin_dir, "logmon", f"{shutil.which('nomad')} logmon")
    install(plugin_dir, "hello", "echo hello")
    install(plugin_dir, "unnamed", f"touch {plugin_dir}/was-run")
    config = f"""
        plugin_dir = "{plugin_dir}"
        plugin "nomad-driver-x" {{ args = ["device"] }}
        plugin "logmon" {{}}
        plugin "hello" {{}}
    """
    with open_agent(config=config) as agent:
        reasons = {
            name: agent.wait_driver(name, healthy=False)["HealthDescription"]
            for name in ("x", "logmon", "hello")
        }
        agent.run(job(named("fine"), task("t", "true")), "complete")
        agent.purge()
        assert '"unnamed" in plugin_dir (no plugin block names it)' in agent.log
    assert "it is a device plugin" in reasons["x"]
    assert "it is not a Nomad driver" in reasons["logmon"]
    assert "it printed 'hello' for its handshake" in reasons["hello"]
    assert not (plugin_dir / "was-run").exists()
