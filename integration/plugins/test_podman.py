"""Nomad's stock podman plugin under a real agent. Cpus are read from the kernel."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from integration.plugins.podman_proxy import failing_the_first_inspection
from integration.support.agent import CORELET, has_ended, open_agent, wait_until
from integration.support.podman import IMAGE, open_podman, podman_task
from integration.support.running import IDLE, MY_CPUS, cgroup_of, job, mask_of, parse_cpus, task
from integration.support.running import pids_of as _pids_of
from tests.support import require

ALL = set(os.sched_getaffinity(0))
CORE = "resources {\ncores = 1\nmemory = 64\n}"
ONCE = "reschedule {\nattempts = 0\nunlimited = false\n}"
PRESTART = 'lifecycle { hook = "prestart" }'
UNTIL_GATE = "until [ -e /local/gate ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def shared_agent(podman):
    require(len(ALL) >= 2, "needs two cpus")
    with open_agent(config=podman.config()) as agent:
        agent.wait_driver("podman")
        yield agent
        if not agent.is_running:
            agent.start()
        agent.purge()
    assert not podman.plugin_pids(), "a plugin with no tasks ends with its agent"
    assert not podman.containers()


@pytest.fixture
def agent(shared_agent):
    yield shared_agent
    if not shared_agent.is_running:
        shared_agent.start()
    shared_agent.purge()


def named(name):
    return f"{name}{os.getpid()}"


def first_pid(alloc):
    return wait_until(lambda: _pids_of(alloc["JobID"]), "the task's process")[0]


def run(agent, name, script, *, status="running", group="", **options):
    tasks = podman_task("t", script, **options)
    return agent.run(job(named(name), tasks, group=f"{ONCE}\n{group}"), status)


def events(agent, alloc):
    return agent.get(f"/v1/allocation/{alloc['ID']}")["TaskStates"]["t"]["Events"]


def the_end(agent, alloc):
    def ends():
        return [event for event in events(agent, alloc) if event["Type"] == "Terminated"]

    return wait_until(ends, "the task to end")[0]


def open_gate(agent, alloc):
    (agent.data_dir / "alloc" / alloc["ID"] / "t/local/gate").touch()


def corelet(agent, *arguments):
    env = {**agent.env, "NOMAD_ADDR": agent.address}
    return subprocess.run(
        [*CORELET, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def kill_plugin(podman):
    (pid,) = podman.plugin_pids()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_ended(pid), "the plugin to end")


def test_cores_are_exact_and_an_exit_while_the_agent_is_dead_is_reported(agent, podman):
    script = f"echo before; echo complaint >&2; {UNTIL_GATE}; echo after; exit 42"
    shared = run(agent, "shared", script)
    pid, (plugin,) = first_pid(shared), podman.plugin_pids()
    assert mask_of(pid) == ALL and "libpod-" in str(cgroup_of(pid, "cpuset"))
    assert "Isolation level cpuset" in json.dumps(events(agent, shared))

    owner = run(agent, "owner", f"echo {MY_CPUS}; {IDLE}", body=CORE)
    owned = parse_cpus(wait_until(lambda: agent.logs(owner["ID"], "t")))
    assert len(owned) == 1 and mask_of(first_pid(owner)) == owned
    assert mask_of(pid) == mask_of(plugin) == ALL - owned

    agent.kill()
    open_gate(agent, shared)
    wait_until(lambda: has_ended(pid), "the task to end")
    agent.start()
    assert the_end(agent, shared)["Details"]["exit_code"] == "42"
    agent.wait_alloc(shared["JobID"], "failed")
    assert agent.logs(shared["ID"], "t") == "before\nafter\n"
    assert agent.logs(shared["ID"], "t", "stderr") == "complaint\n"
    assert podman.plugin_pids() == [plugin], "it is dialled again"
    assert mask_of(first_pid(owner)) == owned


@pytest.mark.full
def test_a_task_that_clears_its_environment_is_moved_audited_and_verified(agent):
    shared = run(agent, "bare", "exec env -i sh -c 'while :; do sleep 1; done'")
    command = ("alloc", "exec", shared["ID"], "cat", "/proc/self/status")
    (mine,) = (agent.data_dir / "corelet/drivers/podman/runs").glob("*/run.json")
    pid = json.loads(mine.read_text())["process"]["pid"]
    agent.kill()  # So that what follows rests on the saved place.
    agent.start()
    owner = agent.run(job(named("exec"), task("t", IDLE, driver="exec", body=CORE)))
    rest = ALL - mask_of(first_pid(owner))
    assert mask_of(pid) == rest
    status = corelet(agent, *command).stdout
    assert parse_cpus(status.partition("Cpus_allowed_list:")[2].split()[0]) == rest
    assert corelet(agent, "cores", "-verify").returncode == 0

    agent.process.send_signal(signal.SIGSTOP)
    (cgroup_of(pid, "cpuset") / "cpuset.cpus").write_text(",".join(map(str, ALL)))
    assert mask_of(pid) == ALL
    agent.process.send_signal(signal.SIGCONT)
    verified = corelet(agent, "cores", "-verify")
    assert verified.returncode == 2 or "Repaired" in json.dumps(events(agent, shared))
    wait_until(lambda: mask_of(pid) == rest, "the audit")
    wait_until(lambda: "Repaired a change" in json.dumps(events(agent, shared)), "its event")

    agent.call("DELETE", f"/v1/job/{owner['JobID']}")
    wait_until(lambda: mask_of(pid) == ALL, "the released cpu")


@pytest.mark.full
def test_a_new_plugin_takes_a_running_task_over(agent, podman):
    alloc = run(agent, "taken", f"trap 'echo hup' HUP; echo ready; {UNTIL_GATE}; exit 7")
    wait_until(lambda: agent.logs(alloc["ID"], "t"))
    kill_plugin(podman)
    wait_until(lambda: corelet(agent, "alloc", "exec", alloc["ID"], "true").returncode == 0)
    agent.call("POST", f"/v1/client/allocation/{alloc['ID']}/signal", {"Signal": "SIGHUP"})
    wait_until(lambda: "hup" in agent.logs(alloc["ID"], "t"), "the signal")
    open_gate(agent, alloc)
    assert the_end(agent, alloc)["Details"]["exit_code"] == "7"


@pytest.mark.full
def test_a_container_that_an_earlier_run_left_costs_no_attempt(agent, podman):
    before = task("before", "until [ -e local/gate ]; do sleep 0.05; done", body=PRESTART)
    name = agent.submit(job(named("left"), before + "\n" + podman_task("t", IDLE), group=ONCE))
    alloc = agent.wait_alloc(name)
    podman.run("create", "--network=host", f"--name=t-{alloc['ID']}", IMAGE, "true")
    (agent.data_dir / "alloc" / alloc["ID"] / "before/local/gate").touch()
    wait_until(lambda: len(events(agent, alloc)) > 2, "a try at its start")
    assert [one["Type"] for one in events(agent, alloc)] == ["Received", "Task Setup", "Started"]


@pytest.mark.full
def test_a_container_that_podman_cannot_inspect_is_restarted_by_the_policy():
    restart = 'restart {\nattempts = 1\ndelay = "200ms"\n}'
    with open_podman() as podman, failing_the_first_inspection(podman) as path:
        config = podman.config().replace(str(podman.socket), str(path))
        with open_agent(config=config) as agent:
            agent.wait_driver("podman")
            alloc = run(agent, "unseen", IDLE, body=restart)
            failure, *later = events(agent, alloc)[2:]
            assert "The task may have run" in failure["DisplayMessage"]
            assert [one["Type"] for one in later] == ["Restarting", "Started"]
            assert len(podman.containers()) == 1


@pytest.mark.full
def test_an_exit_with_neither_agent_nor_plugin_is_unknown_and_never_zero(agent, podman):
    alloc = run(agent, "unwatched", f"{UNTIL_GATE}; exit 42")
    pid = first_pid(alloc)
    agent.kill()
    kill_plugin(podman)
    open_gate(agent, alloc)
    wait_until(lambda: has_ended(pid), "the task to end")
    agent.start()
    end = the_end(agent, alloc)
    assert "unknown" in end["DisplayMessage"].lower() and end["Details"].get("exit_code") != "0"
    agent.wait_alloc(alloc["JobID"], "failed")


@pytest.mark.full
def test_output_survives_the_death_of_the_keeper_and_an_update_in_place(agent):
    script = f"seq 20000; {UNTIL_GATE}; seq 20001 40000; {IDLE}"
    hcl = job(named("kept"), podman_task("t", script), type="service", group="# meta")
    alloc = agent.run(hcl)
    pid = first_pid(alloc)
    agent.submit(hcl.replace("# meta", 'update { min_healthy_time = "1s" }'))
    wait_until(lambda: agent.allocs(alloc["JobID"])[0]["JobVersion"] == 1, "the update")
    open_gate(agent, alloc)
    os.kill(agent.helpers("keeper")[0], signal.SIGKILL)
    wait_until(lambda: agent.logs(alloc["ID"], "t").endswith("\n40000\n"), "the last line")
    assert agent.logs(alloc["ID"], "t").split() == [str(n) for n in range(1, 40001)]
    assert first_pid(alloc) == pid


@pytest.mark.full
def test_statistics_and_exec(agent):
    alloc = run(agent, "busy", "while :; do :; done")
    usage = agent.get(f"/v1/client/allocation/{alloc['ID']}/stats")["ResourceUsage"]
    assert usage["CpuStats"]["Percent"] > 0 and usage["MemoryStats"]["Usage"] > 0
    done = corelet(agent, "alloc", "exec", alloc["ID"], "sh", "-c", "echo o; echo e >&2; exit 9")
    assert (done.returncode, done.stdout, done.stderr) == (9, "o\n", "e\n")


@pytest.mark.full
def test_a_groups_network_with_its_dns_and_a_host_volume(podman, tmp_path):
    (tmp_path / "given").write_text("from the host\n")
    volume = f'client {{ host_volume "v" {{ path = "{tmp_path}" }} }}'
    group = """
        network {
          mode = "none"
          dns { servers = ["192.0.2.53"] }
        }
        volume "v" {
          type = "host"
          source = "v"
        }"""
    mount = 'volume_mount {\nvolume = "v"\ndestination = "/v"\nread_only = true\n}'
    script = f"cat /v/given /etc/resolv.conf; touch /v/new; echo done; {IDLE}"
    tasks = podman_task("t", script, body=mount, config=""), task("beside", IDLE, driver="exec")
    with open_agent(config=podman.config() + volume) as agent:
        agent.wait_driver("podman")
        alloc = agent.run(job(named("net"), *tasks, group=group))
        wait_until(lambda: _pids_of(alloc["JobID"], "t") and "Started" in str(events(agent, alloc)))
        wait_until(lambda: "done" in agent.logs(alloc["ID"], "t"), "its output")
        output = agent.logs(alloc["ID"], "t")
        assert "from the host" in output and "nameserver 192.0.2.53" in output
        assert not (tmp_path / "new").exists()
        pids = [
            wait_until(lambda n=name: _pids_of(alloc["JobID"], n))[0] for name in ("t", "beside")
        ]
        first, second, host = (os.readlink(f"/proc/{pid}/ns/net") for pid in (*pids, "self"))
        assert first == second != host
        agent.purge()


@pytest.mark.full
def test_a_task_that_runs_out_of_memory_is_reported_so(agent):
    script = "sleep 1; x=$(head -c 200000000 /dev/zero | tr '\\0' a)"
    alloc = run(agent, "oom", script, body="resources { memory = 32 }", status="failed")
    details = the_end(agent, alloc)["Details"]
    assert (details["exit_code"], details["oom_killed"]) == ("137", "true")


@pytest.mark.full
def test_a_container_whose_record_is_lost_is_stopped_through_its_plugin(agent, podman):
    pid = first_pid(run(agent, "orphan", IDLE, body=CORE))
    agent.stop()
    assert podman.plugin_pids(), "a plugin with tasks outlives its agent"
    for path in agent.data_dir.glob("corelet/state.db*"):
        path.unlink()
    agent.start()
    wait_until(lambda: has_ended(pid) and not podman.containers(), "the orphan to be removed")
    (folder,) = agent.data_dir.glob("alloc/*")  # An orphan's files are kept.
    wait_until(lambda: str(folder) not in Path("/proc/mounts").read_text(), "its mounts to go")
    shutil.rmtree(folder)


@pytest.mark.full
def test_a_port_is_mapped_and_a_service_gets_the_containers_address():
    group = 'network {\nport "web" { to = 80 }\n}'
    service = (
        'service {\nname = "web"\nprovider = "nomad"\nport = "web"\naddress_mode = "driver"\n}'
    )
    options = {"config": 'ports = ["web"]\nnetwork_mode = "bridge"', "body": service}
    script = f"echo hello > /local/index.html; httpd -h /local; {IDLE}"
    with open_podman(has_own_network=True) as podman, open_agent(config=podman.config()) as agent:
        agent.wait_driver("podman")
        alloc = run(agent, "web", script, group=group, **options)
        (port,) = alloc["AllocatedResources"]["Shared"]["Ports"]
        (registered,) = wait_until(lambda: agent.get("/v1/service/web"), "the service")
        assert registered["Address"].startswith("10.88.") and registered["Port"] == 80
        fetch = [*podman.entering, "busybox", "wget", "-qO-", f"http://127.0.0.1:{port['Value']}"]
        wait_until(lambda: subprocess.run(fetch, capture_output=True).stdout == b"hello\n")
        agent.purge()


@pytest.mark.full
def test_a_live_resize_reaches_the_adopted_cgroup_also_under_a_new_agent(agent):
    def resize(cores, memory_mb):
        body = f"resources {{\ncores = {cores}\nmemory = {memory_mb}\n}}\n"
        body += 'meta { corelet_resize = "live" }'
        return agent.submit(job(named("sized"), podman_task("t", IDLE, body=body), type="service"))

    def size():
        memory = cgroup_of(pid, "memory")
        (limit,) = [*memory.glob("memory.limit_in_bytes"), *memory.glob("memory.max")]
        return len(mask_of(pid)), int(limit.read_text()) >> 20

    pid = first_pid(agent.wait_alloc(resize(1, 64)))
    assert size() == (1, 64)
    resize(2, 256)
    wait_until(lambda: size() == (2, 256), "the growth")
    agent.kill()
    agent.start()
    resize(1, 32)
    wait_until(lambda: size() == (1, 32), "the shrinking")
